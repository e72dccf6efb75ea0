/* Reads sharding keys from text, accepting only forms that no session setting can change. */
#ifndef MS_KEY_H
#define MS_KEY_H

#include "api.h"

typedef struct {
  int64_t micros; /* the date and time as written, since 1970 */
  int32_t offset; /* seconds east of UTC */
  bool has_time;
  bool has_offset;
} ms_key_time;

enum { MS_KEY_UUID_LENGTH = 36 };

MS_API bool ms_key_read_integer(const char *text, size_t length, int64_t *out);

/* ISO 8601: a date, then optionally a time, then optionally an offset. */
MS_API bool ms_key_read_time(const char *text, size_t length, ms_key_time *out);

/* Writes MS_KEY_UUID_LENGTH bytes, in lower case with hyphens. */
MS_API bool ms_key_read_uuid(const char *text, size_t length, char *out);

/* Java's String.hashCode of UTF-8 text. */
MS_API int32_t ms_key_hash_string(const char *text, size_t length);

#endif
