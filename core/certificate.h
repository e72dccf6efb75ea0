/* Converts a client certificate and its key from the forms that libpq and the JDBC driver read into plain PEM. */
#ifndef MS_CERTIFICATE_H
#define MS_CERTIFICATE_H

#include "api.h"

enum { MS_CERTIFICATE_NO_KEY = -1, MS_CERTIFICATE_NONE = -2, MS_CERTIFICATE_MISMATCH = -3, MS_CERTIFICATE_SIZE = -4 };

/* `chain` is PEM or DER. `key` is PEM, DER or PKCS #12, which has a chain of its own. `password` ends in a NUL.
 * Writes the key, unencrypted, and then the chain. Returns their length, or one of the codes above. */
MS_API MS_CHECKED int ms_certificate_to_pem(const char *chain, int chain_length, const char *key, int key_length,
                                            const char *password, char *out, int capacity);

#endif
