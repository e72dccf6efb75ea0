/* What the fuzz targets share. Buffers are allocated at their exact size, so that ASan sees any overrun. */
#ifndef MS_FUZZ_H
#define MS_FUZZ_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "moonshard.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define REQUIRE(condition) ((condition) ? (void)0 : fail(#condition, __FILE__, __LINE__))

static inline _Noreturn void fail(const char *condition, const char *file, int line) {
  (void)fprintf(stderr, "%s:%d: %s does not hold\n", file, line, condition);
  abort();
}

static inline void *allocate(size_t size) {
  void *memory = calloc(size ? size : 1, 1);
  REQUIRE(memory);
  return memory;
}

/* A copy that ends in a NUL, as a Lua string does. */
static inline char *terminated(const void *data, size_t size) {
  char *text = allocate(size + 1);
  if (size) memcpy(text, data, size);
  return text;
}

#endif
