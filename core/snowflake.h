/* Snowflake ids, drawn from a counter that the processes of one host share through a mapped file.
 * Times are milliseconds since 1970. The caller reads the clock and does all the waiting. */
#ifndef MS_SNOWFLAKE_H
#define MS_SNOWFLAKE_H

#include "api.h"

/* What ms_snowflake_take returns in place of an id. */
enum {
  MS_SNOWFLAKE_WAIT = -1,         /* that millisecond is used up, or a later one has begun */
  MS_SNOWFLAKE_BLANK = -2,        /* the file has no history: call ms_snowflake_start */
  MS_SNOWFLAKE_OUT_OF_RANGE = -3, /* the time is before the epoch or 2^41 ms after it */
  MS_SNOWFLAKE_FOREIGN_FILE = -4, /* something else has the file's name; it was left alone */
  MS_SNOWFLAKE_SYSTEM_ERROR = -5  /* see errno */
};

typedef struct ms_snowflake ms_snowflake;

/* Does not touch the file. A millisecond's sequence starts below `spread`, a power of two from 8 to 4,096.
 * Returns NULL if memory is short. */
MS_API MS_CHECKED ms_snowflake *ms_snowflake_new(const char *path, int worker, int64_t epoch, int spread);
MS_API void ms_snowflake_free(ms_snowflake *generator);

/* Returns an id of the millisecond `now`, or one of the codes above. Takes no lock. */
MS_API MS_CHECKED int64_t ms_snowflake_take(ms_snowflake *generator, int64_t now);

/* After MS_SNOWFLAKE_BLANK, with a new reading of the clock: gives up `now`, which a lost file may have used. */
MS_API void ms_snowflake_start(ms_snowflake *generator, int64_t now);

/* After MS_SNOWFLAKE_WAIT: the millisecond of the newest id that any process has taken. */
MS_API double ms_snowflake_latest(const ms_snowflake *generator);

/* The system's clock, in whole milliseconds, and a way to wait for it. */
MS_API double ms_snowflake_now(void);
MS_API void ms_snowflake_sleep(double milliseconds);

#endif
