/* Turns DataRow messages into the items of one text[] literal for each column. */
#ifndef MS_ARRAYS_H
#define MS_ARRAYS_H

#include "api.h"

typedef struct {
  uint8_t *data;
  size_t size;
  int32_t longest;
} ms_arrays_column;

/* Sets each column's size to what its items take, and finds its longest field.
 * False unless `bytes` is whole rows of `width` fields. */
MS_API MS_CHECKED bool ms_arrays_measure(const char *bytes, size_t size, int32_t width, ms_arrays_column *columns);

/* Writes the items, each after a comma, at each column's data. The rows must have passed ms_arrays_measure, and
 * the data have room for what it found. */
MS_API void ms_arrays_write(const char *bytes, size_t size, int32_t width, ms_arrays_column *columns);

#endif
