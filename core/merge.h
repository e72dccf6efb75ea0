/* Merges sorted runs of DataRow messages, comparing their text as PostgreSQL compares the values. */
#ifndef MS_MERGE_H
#define MS_MERGE_H

#include "api.h"
#include "sort_value.h"

typedef struct {
  int32_t column; /* from 0 */
  ms_sort_kind kind;
  bool descending, nulls_first;
} ms_merge_key;

/* An input's current batch; its head row lies at [at, stop). */
typedef struct {
  const char *bytes;
  uint32_t size, at, stop;
} ms_merge_input;

/* The caller owns the arrays, and keeps each batch alive until that input is fed again. */
typedef struct {
  const ms_merge_key *keys;
  ms_merge_input *inputs;
  ms_sort_value *values; /* `key_count` for each input's head row */
  int32_t *heap;         /* room for every input */
  int32_t columns, key_count, heap_size;
  int32_t starved;     /* after a fill: the input whose batch ran out, or -1 */
  uint32_t rows, size; /* what that fill wrote */
} ms_merge;

/* Both return false if a row or a key is not as PostgreSQL prints it. */

/* Gives a batch of at least one row to an input that is new or starved. One that has ended is not fed. */
MS_API MS_CHECKED bool ms_merge_feed(ms_merge *merge, int32_t input, const char *bytes, size_t size);
/* Writes rows in order, equal ones by input, until `out` is full or an input starves. */
MS_API MS_CHECKED bool ms_merge_fill(ms_merge *merge, uint8_t *out, size_t capacity);

#endif
