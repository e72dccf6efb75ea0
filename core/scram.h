/* The client's side of password authentication: SCRAM-SHA-256 (RFC 5802, 7677) and PostgreSQL's MD5. */
#ifndef MS_SCRAM_H
#define MS_SCRAM_H

#include "api.h"

/* Sizes of NUL-terminated texts. */
enum { MS_SCRAM_NONCE_SIZE = 25, MS_SCRAM_DIGEST_SIZE = 45, MS_SCRAM_MD5_SIZE = 36 };

/* Both in base64. */
typedef struct {
  char client_proof[MS_SCRAM_DIGEST_SIZE];
  char server_signature[MS_SCRAM_DIGEST_SIZE];
} ms_scram_keys;

MS_API MS_CHECKED bool ms_scram_nonce(char *out);

/* Applies SASLprep to the password. `salt` is in base64; `transcript` is the RFC's AuthMessage. Fails on a bad salt or
 * iteration count. */
MS_API MS_CHECKED bool ms_scram_prove(const char *password, const char *salt, double iterations, const char *transcript,
                                      ms_scram_keys *keys);

/* Compares in constant time. */
MS_API MS_CHECKED bool ms_scram_verify(const ms_scram_keys *keys, const char *signature, size_t size);

/* `salt` is 4 bytes. */
MS_API MS_CHECKED bool ms_scram_md5(const char *user, const char *password, const char *salt, char *out);

#endif
