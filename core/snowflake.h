/* Snowflake ids, drawn from a counter that one user's processes on a host share through a mapped file.
 * Times are milliseconds since 1970. The caller reads the clock and does all the waiting. */
#ifndef MS_SNOWFLAKE_H
#define MS_SNOWFLAKE_H

#include "api.h"

/* What ms_snowflake_take returns in place of an id. */
enum {
  MS_SNOWFLAKE_WAIT = -1,         /* that millisecond is used up, or a later one has begun */
  MS_SNOWFLAKE_NO_LEASE = -2,     /* no worker id is leased for that time: call ms_snowflake_use_lease */
  MS_SNOWFLAKE_OUT_OF_RANGE = -3, /* the time is before the epoch or 2^41 ms after it */
  MS_SNOWFLAKE_FOREIGN_FILE = -4, /* something else has the file's name; it was left alone */
  MS_SNOWFLAKE_SYSTEM_ERROR = -5  /* see errno */
};

typedef struct ms_snowflake ms_snowflake;

/* Does not touch the file, whose name is `prefix`, a dash and the user's number. `worker` holds until the first lease.
 * A millisecond's sequence starts below `spread`, a power of two from 8 to 4,096. Returns NULL if memory is short. */
MS_API MS_CHECKED ms_snowflake *ms_snowflake_new(const char *prefix, int worker, int64_t epoch, int spread);
MS_API void ms_snowflake_free(ms_snowflake *generator);

/* Returns an id of the millisecond `now`, or one of the codes above. Takes no lock.
 * Without `needs_lease` the id is only an example: another host may make the same one. */
MS_API MS_CHECKED int64_t ms_snowflake_take(ms_snowflake *generator, int64_t now, bool needs_lease);

/* After MS_SNOWFLAKE_NO_LEASE: a number that identifies the counter, the same for all processes that share it. */
MS_API uint64_t ms_snowflake_holder(const ms_snowflake *generator);

/* Uses `worker` from the millisecond `first` (above 0) to `last`, for as long as the counter is `holder`. */
MS_API void ms_snowflake_use_lease(ms_snowflake *generator, uint64_t holder, int worker, int64_t first, int64_t last);

/* The name of the file that was last opened or tried. */
MS_API const char *ms_snowflake_path(const ms_snowflake *generator);

/* After MS_SNOWFLAKE_WAIT: the millisecond of the newest id that any process has taken. */
MS_API double ms_snowflake_latest(const ms_snowflake *generator);

/* The system's clock, in whole milliseconds, and a way to wait for it. */
MS_API double ms_snowflake_now(void);
MS_API void ms_snowflake_sleep(double milliseconds);

#endif
