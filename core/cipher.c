#include "cipher.h"

#include "random.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

/* The error queue is shared with the host's TLS, which would trip over what we left there. */
static int failed(void) {
  ERR_clear_error();
  return -1;
}

int ms_cipher_digest(const char *name, const char *key, int key_length, const char *in, int length, uint8_t *out) {
  const EVP_MD *digest = EVP_get_digestbyname(name);
  unsigned written = 0;
  bool ok = digest && (key ? HMAC(digest, key, key_length, (const uint8_t *)in, (size_t)length, out, &written) != NULL
                           : EVP_Digest(in, (size_t)length, out, &written, digest, NULL));
  return ok ? (int)written : failed();
}

/* With a tag, the cipher is authenticated: encrypting writes the tag, and decrypting checks it. */
static int run(const EVP_CIPHER *cipher, const char *key, const void *iv, bool encrypts, const char *in, int length,
               uint8_t *out, void *tag) {
  EVP_CIPHER_CTX *context = cipher ? EVP_CIPHER_CTX_new() : NULL;
  int body = 0;
  int tail = 0;
  bool ok = context && EVP_CipherInit_ex(context, cipher, NULL, (const uint8_t *)key, iv, encrypts) &&
            EVP_CipherUpdate(context, out, &body, (const uint8_t *)in, length) &&
            (!tag || encrypts || EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_SET_TAG, MS_SEAL_TAG, tag)) &&
            EVP_CipherFinal_ex(context, out + body, &tail) &&
            (!tag || !encrypts || EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_GET_TAG, MS_SEAL_TAG, tag));
  EVP_CIPHER_CTX_free(context);
  return ok ? body + tail : failed();
}

int ms_cipher_block(const char *name, const char *key, const char *iv, bool encrypts, const char *in, int length,
                    uint8_t *out) {
  return run(EVP_get_cipherbyname(name), key, iv, encrypts, in, length, out, NULL);
}

int ms_cipher_seal(const char *key, const char *in, int length, uint8_t *out) {
  uint8_t *body = out + MS_SEAL_NONCE;
  if (!ms_random_fill(out, MS_SEAL_NONCE)) return -1;
  if (run(EVP_aes_256_gcm(), key, out, true, in, length, body, body + length) != length) return -1;
  return MS_SEAL_NONCE + length + MS_SEAL_TAG;
}

int ms_cipher_open(const char *key, const char *in, int length, uint8_t *out) {
  int body = length - MS_SEAL_NONCE - MS_SEAL_TAG;
  if (body < 0) return -1;
  return run(EVP_aes_256_gcm(), key, in, false, in + MS_SEAL_NONCE, body, out, (void *)(in + MS_SEAL_NONCE + body));
}

int ms_cipher_to_base64(const char *in, int length, uint8_t *out) {
  return EVP_EncodeBlock(out, (const uint8_t *)in, length);
}

int ms_cipher_from_base64(const char *in, int length, uint8_t *out) {
  EVP_ENCODE_CTX *context = EVP_ENCODE_CTX_new();
  int body = 0;
  int tail = 0;
  if (!context) return failed();
  EVP_DecodeInit(context);
  bool ok = EVP_DecodeUpdate(context, out, &body, (const uint8_t *)in, length) >= 0 &&
            EVP_DecodeFinal(context, out + body, &tail) > 0;
  EVP_ENCODE_CTX_free(context);
  return ok ? body + tail : failed();
}

int ms_cipher_to_hex(const char *in, int length, uint8_t *out) {
  size_t size = (size_t)length * 2 + 1;
  bool ok = OPENSSL_buf2hexstr_ex((char *)out, size, NULL, (const uint8_t *)in, (size_t)length, '\0');
  return ok ? length * 2 : failed();
}

int ms_cipher_from_hex(const char *in, int length, uint8_t *out) {
  size_t written = 0;
  return OPENSSL_hexstr2buf_ex(out, (size_t)length, &written, in, '\0') ? (int)written : failed();
}
