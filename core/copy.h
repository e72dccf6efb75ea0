/* Takes the data of COPY out of its messages. */
#ifndef MS_COPY_H
#define MS_COPY_H

#include "api.h"

typedef struct {
  uint32_t taken, written;
} ms_copy_run;

/* Joins the bodies of the whole CopyData messages that `data` starts with, as many as fit in `out`. */
MS_API void ms_copy_unframe(const uint8_t *data, size_t size, uint8_t *out, uint32_t capacity, ms_copy_run *run);

#endif
