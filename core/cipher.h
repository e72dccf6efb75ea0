/* Digests, ciphers and text encodings for encrypted columns, all from libcrypto. */
#ifndef MS_CIPHER_H
#define MS_CIPHER_H

#include "api.h"

enum { MS_DIGEST_MAX = 64, MS_CIPHER_BLOCK = 16, MS_SEAL_NONCE = 12, MS_SEAL_TAG = 16, MS_SEAL_KEY = 32 };

/* Each returns the length that it wrote to `out`, or -1. */

/* With a key, the HMAC. `out` holds MS_DIGEST_MAX bytes. */
MS_API MS_CHECKED int ms_cipher_digest(const char *name, const char *key, int key_length, const char *in, int length,
                                       uint8_t *out);

/* A padded block cipher with a 16-byte key; `iv` is NULL or 16 bytes. `out` holds a block more than `in`. */
MS_API MS_CHECKED int ms_cipher_block(const char *name, const char *key, const char *iv, bool encrypts, const char *in,
                                      int length, uint8_t *out);

/* AES-256-GCM under a fresh random nonce: writes nonce, ciphertext, tag. */
MS_API MS_CHECKED int ms_cipher_seal(const char *key, const char *in, int length, uint8_t *out);
MS_API MS_CHECKED int ms_cipher_open(const char *key, const char *in, int length, uint8_t *out);

/* `out` holds twice the length of `in` and a block. `in` ends in a NUL. */
MS_API MS_CHECKED int ms_cipher_to_base64(const char *in, int length, uint8_t *out);
MS_API MS_CHECKED int ms_cipher_from_base64(const char *in, int length, uint8_t *out);
MS_API MS_CHECKED int ms_cipher_to_hex(const char *in, int length, uint8_t *out);
MS_API MS_CHECKED int ms_cipher_from_hex(const char *in, int length, uint8_t *out);

#endif
