/* Builds a statement from pieces of a scanned text and new text, keeping their tokens apart. */
#ifndef MS_SPLICE_H
#define MS_SPLICE_H

#include "api.h"
#include "shape.h"

/* Zero it before the first use. A failure is kept in `status`, to be checked once at the end. */
typedef struct {
  const ms_shape *shape;
  char *sql;
  int32_t length;
  const int32_t *order; /* order[i] is the old number of $(i + 1) */
  int32_t param_count;
  ms_text_status status;
  int32_t copied_to; /* where the last piece ended in the text, or -1 if it was new */
  bool renumber, in_line_comment;
  ms_scratch sql_memory, order_memory, number_memory;
} ms_splice;

MS_API void ms_splice_begin(ms_splice *splice, const ms_shape *shape, bool renumber);
MS_API void ms_splice_copy(ms_splice *splice, int32_t from, int32_t to);
MS_API void ms_splice_text(ms_splice *splice, const char *text, size_t length);
MS_API void ms_splice_param(ms_splice *splice, int32_t number);

/* Copies one item of a LIST slot, after ", " if `separate`. */
MS_API void ms_splice_item(ms_splice *splice, int32_t slot, int32_t item, bool separate);

/* Builds the whole text with one span replaced. */
MS_API void ms_splice_replace(ms_splice *splice, const ms_shape *shape, int32_t from, int32_t to, const char *text,
                              size_t length);

MS_API void ms_splice_free(ms_splice *splice);

#endif
