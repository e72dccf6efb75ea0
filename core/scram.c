/* Password authentication: both sides of SCRAM-SHA-256 (RFC 5802, 7677), and the client's side of PostgreSQL's MD5. */
#include "scram.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <stdlib.h>
#include <string.h>
#include <stringprep.h>

#include "lex.h"

/* Deriving the key blocks the process, so the server cannot ask for any amount of it. */
enum { MAX_ITERATIONS = 10000000 };
enum { KEY_SIZE = 32, NONCE_BYTES = 18, MAX_SALT_TEXT = 1024, MD5_BYTES = 16, MD5_HEX = 32, MD5_SALT = 4 };

bool ms_scram_nonce(char *out) {
  uint8_t random[NONCE_BYTES];
  return RAND_bytes(random, sizeof random) == 1 && EVP_EncodeBlock((uint8_t *)out, random, sizeof random) > 0;
}

static bool sign(const uint8_t *key, const char *text, uint8_t *out) {
  return HMAC(EVP_sha256(), key, KEY_SIZE, (const uint8_t *)text, strlen(text), out, NULL) != NULL;
}

/* SASLprep in PostgreSQL's order: it looks for prohibited characters before it normalises, and the RFC after.
 * libidn has Unicode 3.2's tables, so it normalises five ideographs that were corrected later (U+2F868, U+2F874,
 * U+2F91F, U+2F95F, U+2F9BF) differently from the server. A password with one of them must be given in NFKC form. */
static bool saslprep(char *text, size_t capacity) {
  enum { MAX_STEPS = 32 };
  Stringprep_profile steps[MAX_STEPS + 2] = {0};
  size_t count = 0;
  for (const Stringprep_profile *step = stringprep_saslprep; step->operation && count < MAX_STEPS; step++) {
    if (step->operation != STRINGPREP_NFKC) steps[count++] = *step;
  }
  steps[count].operation = STRINGPREP_NFKC;
  return stringprep(text, capacity, STRINGPREP_NO_UNASSIGNED, steps) == STRINGPREP_OK;
}

/* PostgreSQL hashes the bytes as they are if they are not UTF-8, or if SASLprep rejects them or leaves nothing. */
static bool hash_password(const char *password, const uint8_t *salt, int salt_size, int iterations, uint8_t *out) {
  enum { MAX_GROWTH = 11 }; /* of UTF-8 under NFKC */
  size_t length = strlen(password), capacity = length * MAX_GROWTH + 1;
  char *prepared = malloc(capacity);
  if (!prepared) return false;
  memcpy(prepared, password, length + 1);
  bool is_usable = ms_lex_valid_prefix(password, length) == length && saslprep(prepared, capacity) && *prepared;
  const char *text = is_usable ? prepared : password;
  bool ok = PKCS5_PBKDF2_HMAC(text, (int)strlen(text), salt, salt_size, iterations, EVP_sha256(), KEY_SIZE, out) == 1;
  OPENSSL_cleanse(prepared, capacity);
  free(prepared);
  return ok;
}

static bool derive_key(const char *password, const char *salt_text, int iterations, uint8_t *out) {
  uint8_t salt[MAX_SALT_TEXT];
  size_t length = strlen(salt_text);
  if (length < 4 || length > MAX_SALT_TEXT) return false;
  /* OpenSSL decodes the padding as zero bytes. */
  int padding = (salt_text[length - 1] == '=') + (salt_text[length - 2] == '=');
  int size = EVP_DecodeBlock(salt, (const uint8_t *)salt_text, (int)length) - padding;
  return size > 0 && hash_password(password, salt, size, iterations, out);
}

typedef struct {
  uint8_t salted[KEY_SIZE], client[KEY_SIZE], stored[KEY_SIZE], server[KEY_SIZE];
  uint8_t proof[KEY_SIZE], signature[KEY_SIZE];
} secrets;

static bool derive_keys(const char *password, const char *salt, double iterations, secrets *secret) {
  return iterations >= 1 && iterations <= MAX_ITERATIONS &&
         derive_key(password, salt, (int)iterations, secret->salted) &&
         sign(secret->salted, "Client Key", secret->client) && sign(secret->salted, "Server Key", secret->server) &&
         EVP_Digest(secret->client, KEY_SIZE, secret->stored, NULL, EVP_sha256(), NULL) == 1;
}

bool ms_scram_prove(const char *password, const char *salt, double iterations, const char *transcript,
                    ms_scram_keys *keys) {
  secrets secret = {0};
  bool ok = derive_keys(password, salt, iterations, &secret) && sign(secret.stored, transcript, secret.proof) &&
            sign(secret.server, transcript, secret.signature);
  if (ok) {
    for (size_t i = 0; i < KEY_SIZE; i++) secret.proof[i] ^= secret.client[i];
    EVP_EncodeBlock((uint8_t *)keys->client_proof, secret.proof, KEY_SIZE);
    EVP_EncodeBlock((uint8_t *)keys->server_signature, secret.signature, KEY_SIZE);
  }
  OPENSSL_cleanse(&secret, sizeof secret);
  return ok;
}

bool ms_scram_verify(const ms_scram_keys *keys, const char *signature, size_t size) {
  return size == MS_SCRAM_DIGEST_SIZE - 1 && CRYPTO_memcmp(keys->server_signature, signature, size) == 0;
}

bool ms_scram_derive(const char *password, const char *salt, double iterations, ms_scram_verifier *verifier) {
  secrets secret = {0};
  bool ok = derive_keys(password, salt, iterations, &secret);
  if (ok) {
    EVP_EncodeBlock((uint8_t *)verifier->stored_key, secret.stored, KEY_SIZE);
    EVP_EncodeBlock((uint8_t *)verifier->server_key, secret.server, KEY_SIZE);
  }
  OPENSSL_cleanse(&secret, sizeof secret);
  return ok;
}

static bool decode_key(const char *text, uint8_t *out) {
  enum { LENGTH = MS_SCRAM_DIGEST_SIZE - 1 };
  uint8_t padded[KEY_SIZE + 1];
  if (strlen(text) != LENGTH || text[LENGTH - 1] != '=') return false;
  bool ok = EVP_DecodeBlock(padded, (const uint8_t *)text, LENGTH) == (int)sizeof padded;
  if (ok) memcpy(out, padded, KEY_SIZE);
  OPENSSL_cleanse(padded, sizeof padded);
  return ok;
}

bool ms_scram_check(const char *stored_key, const char *server_key, const char *transcript, const char *proof,
                    char *signature) {
  secrets secret = {0};
  uint8_t claimed[KEY_SIZE];
  bool ok = decode_key(stored_key, secret.stored) && decode_key(server_key, secret.server) &&
            decode_key(proof, secret.proof) && sign(secret.stored, transcript, secret.client);
  for (size_t i = 0; ok && i < KEY_SIZE; i++) secret.client[i] ^= secret.proof[i];
  ok = ok && EVP_Digest(secret.client, KEY_SIZE, claimed, NULL, EVP_sha256(), NULL) == 1 &&
       CRYPTO_memcmp(claimed, secret.stored, KEY_SIZE) == 0 && sign(secret.server, transcript, secret.signature);
  if (ok) EVP_EncodeBlock((uint8_t *)signature, secret.signature, KEY_SIZE);
  OPENSSL_cleanse(&secret, sizeof secret);
  return ok;
}

static bool md5_hex(const char *head, size_t head_size, const char *tail, size_t tail_size, char *out) {
  static const char digits[] = "0123456789abcdef";
  uint8_t digest[MD5_BYTES];
  EVP_MD_CTX *context = EVP_MD_CTX_new();
  bool ok = context && EVP_DigestInit_ex(context, EVP_md5(), NULL) == 1 &&
            EVP_DigestUpdate(context, head, head_size) == 1 && EVP_DigestUpdate(context, tail, tail_size) == 1 &&
            EVP_DigestFinal_ex(context, digest, NULL) == 1;
  EVP_MD_CTX_free(context);
  for (size_t i = 0; ok && i < MD5_BYTES; i++) {
    out[2 * i] = digits[digest[i] >> 4];
    out[2 * i + 1] = digits[digest[i] & 15];
  }
  return ok;
}

bool ms_scram_md5(const char *user, const char *password, const char *salt, char *out) {
  static const char prefix[] = "md5";
  char stored[MD5_HEX];
  memcpy(out, prefix, sizeof prefix);
  out[MS_SCRAM_MD5_SIZE - 1] = '\0';
  bool ok = md5_hex(password, strlen(password), user, strlen(user), stored) &&
            md5_hex(stored, sizeof stored, salt, MD5_SALT, out + strlen(prefix));
  OPENSSL_cleanse(stored, sizeof stored);
  return ok;
}
