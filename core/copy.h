/* The data of COPY: writes rows in its text format, and takes it out of its messages. */
#ifndef MS_COPY_H
#define MS_COPY_H

#include "api.h"

/* Writes DataRow messages as lines of COPY's text format, and raises each of `longest` to the length of that column's
 * longest field. `out` has room for twice `size`. Returns the size written, or 0 unless `bytes` is whole rows of
 * `width` fields. */
MS_API MS_CHECKED size_t ms_copy_text(const char *bytes, size_t size, int32_t width, int32_t *longest, uint8_t *out);

typedef struct {
  uint32_t taken, written;
} ms_copy_run;

/* Joins the bodies of the whole CopyData messages that `data` starts with, as many as fit in `out`. */
MS_API void ms_copy_unframe(const uint8_t *data, size_t size, uint8_t *out, uint32_t capacity, ms_copy_run *run);

#endif
