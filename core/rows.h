/* Finds the fields of DataRow messages, which stay as the server sent them. */
#ifndef MS_ROWS_H
#define MS_ROWS_H

#include "api.h"

/* A negative length is NULL. */
typedef struct {
  int32_t start, length;
} ms_rows_field;

/* Reads the DataRow at `offset` into `fields` (NULL only checks it), with starts counted from `bytes`.
 * Returns the next row's offset, or 0 unless this is a well-formed row of exactly `columns` fields. */
MS_API MS_CHECKED uint32_t ms_rows_fields(const char *bytes, size_t size, size_t offset, int32_t columns,
                                          ms_rows_field *fields);

/* Copies rows of `columns` fields to `out`, which has room for `size` bytes, with only their first `kept`.
 * Returns the size written, or 0 if a row is malformed. */
MS_API MS_CHECKED uint32_t ms_rows_project(const char *bytes, size_t size, int32_t columns, int32_t kept, uint8_t *out);

/* A field as an integer of at most 14 digits, which Lua prints exactly; NaN if it is anything else. */
MS_API double ms_rows_short_integer(const char *bytes, const ms_rows_field *fields, int32_t column);

#endif
