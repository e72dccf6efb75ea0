/* Password authentication: both sides of SCRAM-SHA-256 (RFC 5802, 7677), and the client's side of PostgreSQL's MD5. */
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

/* What a server keeps of a password, both in base64, as in PostgreSQL's pg_authid. */
typedef struct {
  char stored_key[MS_SCRAM_DIGEST_SIZE];
  char server_key[MS_SCRAM_DIGEST_SIZE];
} ms_scram_verifier;

/* Its arguments are as for ms_scram_prove. */
MS_API MS_CHECKED bool ms_scram_derive(const char *password, const char *salt, double iterations,
                                       ms_scram_verifier *verifier);

/* Checks a client's proof in constant time. If it holds, `signature` gets the server's, in base64. */
MS_API MS_CHECKED bool ms_scram_check(const char *stored_key, const char *server_key, const char *transcript,
                                      const char *proof, char *signature);

/* `salt` is 4 bytes. */
MS_API MS_CHECKED bool ms_scram_md5(const char *user, const char *password, const char *salt, char *out);

#endif
