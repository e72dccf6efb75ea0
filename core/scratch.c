/* Grows and frees scratch memory. */
#include "scratch.h"

#include <stdlib.h>

enum { SMALLEST = 512 };

bool ms_scratch_grow(ms_scratch *scratch, size_t size) {
  size_t capacity = scratch->capacity < SMALLEST ? SMALLEST : scratch->capacity * 2;
  if (capacity < size) capacity = size;
  void *data = realloc(scratch->data, capacity);
  if (!data) return false;
  *scratch = (ms_scratch){data, capacity};
  return true;
}

void ms_scratch_free(ms_scratch *scratch) {
  free(scratch->data);
  *scratch = (ms_scratch){0};
}
