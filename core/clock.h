/* The clock for deadlines and durations. */
#ifndef MS_CLOCK_H
#define MS_CLOCK_H

#include "api.h"

/* Seconds of CLOCK_MONOTONIC. */
MS_API double ms_clock_monotonic(void);

#endif
