/* Reads the text that PostgreSQL prints for a value into a form that sorts as the value does. */
#ifndef MS_SORT_VALUE_H
#define MS_SORT_VALUE_H

#include "api.h"

typedef enum {
  MS_SORT_BYTES,   /* text whose bytes sort as its values do */
  MS_SORT_INTEGER, /* up to 64 bits */
  MS_SORT_DECIMAL, /* numeric, and floats printed exactly, which keeps their order */
  MS_SORT_MOMENT,  /* date, timestamp and timestamptz in ISO style */
} ms_sort_kind;

/* Ordered by `major`, then `minor`, then `text`, which points into the row. */
typedef struct {
  int64_t major;
  const char *text;
  int32_t minor, length;
  bool is_null;
} ms_sort_value;

#ifndef MS_CDEF
/* A negative length is NULL. False if the text is not of that kind. */
MS_CHECKED bool ms_sort_read(ms_sort_kind kind, const char *text, int32_t length, ms_sort_value *value);
/* Below, at or above 0. Neither value is NULL. */
int ms_sort_compare(ms_sort_kind kind, const ms_sort_value *left, const ms_sort_value *right);
#endif

#endif
