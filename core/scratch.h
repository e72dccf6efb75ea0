/* Memory that is reused from call to call and grows on demand. */
#ifndef MS_SCRATCH_H
#define MS_SCRATCH_H

#include "api.h"

typedef struct {
  void *data;
  size_t capacity;
} ms_scratch;

#ifndef MS_CDEF
MS_CHECKED bool ms_scratch_grow(ms_scratch *scratch, size_t size);
void ms_scratch_free(ms_scratch *scratch);

/* Makes room for `size` bytes and keeps the contents. False when memory has run out. */
MS_CHECKED static inline bool ms_scratch_reserve(ms_scratch *scratch, size_t size) {
  return size <= scratch->capacity || ms_scratch_grow(scratch, size);
}
#endif

#endif
