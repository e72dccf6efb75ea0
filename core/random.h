/* Random bytes from the kernel, and UUIDs made of them. */
#ifndef MS_RANDOM_H
#define MS_RANDOM_H

#include "api.h"

enum { MS_UUID_MAX_LENGTH = 36 };

/* Returns false, with errno set, if the kernel refuses. Nothing is buffered, so a fork cannot repeat bytes. */
MS_CHECKED bool ms_random_fill(void *bytes, size_t length);

/* Writes a UUID of version 4 or 7 (RFC 9562) in lower-case hex. Returns its length, or 0 with errno set. */
MS_API MS_CHECKED int ms_random_uuid(char text[MS_UUID_MAX_LENGTH], int version, bool dashes);

#endif
