/* Writes the rows of a query as COPY TO does: in text and CSV with their options, and in binary. */
#ifndef MS_COPY_OUT_H
#define MS_COPY_OUT_H

#include "api.h"

typedef struct {
  const char *null_text;
  size_t null_size;
  const uint8_t *forced; /* for each column, whether CSV always quotes it */
  int32_t *longest;      /* if given, raised for each column to the length of its longest field */
  int32_t width;
  bool is_csv;
  uint8_t delimiter, quote, escape;
} ms_copy_out_format;

/* Writes DataRow messages as lines. `out` has room for twice `size`, and `null_size` for each field.
 * Returns the size written, or 0 unless `bytes` is whole rows of `width` fields. */
MS_API MS_CHECKED size_t ms_copy_out_lines(const ms_copy_out_format *format, const char *bytes, size_t size,
                                           uint8_t *out);

/* Decodes lower-case hex digits. `out` has room for half of `size`. */
MS_API void ms_copy_out_unhex(const char *hex, size_t size, uint8_t *out);

/* Turns consecutive results of record_send into tuples of the binary format. `out` has room for `size` bytes.
 * Returns the size written, or 0 if a record is malformed. */
MS_API MS_CHECKED size_t ms_copy_out_tuples(const uint8_t *records, size_t size, uint8_t *out);

#endif
