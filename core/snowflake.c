/* Snowflake ids, drawn from a counter that one user's processes on a host share through a mapped file. */
#include "snowflake.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "random.h"

enum { TIME_BITS = 41, WORKER_BITS = 10, SEQUENCE_BITS = 12, LAST_SEQUENCE = (1 << SEQUENCE_BITS) - 1 };
enum { USER_SUFFIX_SIZE = sizeof "-4294967295" };
enum { DECK = 8 }; /* this many starts in a row leave each remainder of id % DECK once */

static const char MAGIC[8] = {'m', 's', 'f', 'l', 'a', 'k', 'e', '2'};

typedef struct {
  char magic[sizeof MAGIC];
  _Atomic uint64_t newest; /* millisecond << SEQUENCE_BITS | sequence; only rises */
  _Atomic uint64_t starts; /* counts the milliseconds begun, from a random origin */
  _Atomic uint64_t token;  /* random, and so different in every file; 0 in a blank one */
} state_file;

_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "atomics that need a lock do not work between processes");

struct ms_snowflake {
  state_file *state; /* NULL until the first id */
  dev_t device;
  ino_t inode;
  uint64_t file_hash; /* of the two, so that a copy of the file is another counter */
  int64_t checked_at; /* the millisecond in which `path` was last seen to name `state` */
  int64_t epoch;
  uint64_t worker, spread;
  uint64_t lease_holder; /* the counter for which `worker` was leased */
  int64_t lease_end;     /* the last millisecond in which it may be used */
  size_t prefix_length;
  char path[]; /* the prefix, then the effective user's number */
};

static uint64_t mix(uint64_t value) {
  for (int round = 0; round < 3; round++) value = (value ^ value >> 32) * UINT64_C(0x9e3779b97f4a7c15);
  return value;
}

static uint64_t scramble(uint64_t value) {
  return mix(value) >> 32;
}

static bool write_magic(int file) {
  return pwrite(file, MAGIC, sizeof MAGIC, 0) == sizeof MAGIC;
}

/* Whoever can write to the file can make ids repeat. */
static bool is_private(const struct stat *status) {
  return status->st_uid == geteuid() && !(status->st_mode & (S_IWGRP | S_IWOTH));
}

/* Anyone may have put the name in a shared folder: never write to what could be a link to somebody's data. */
static bool is_state_file(int file, const struct stat *status) {
  char magic[sizeof MAGIC];
  if (!S_ISREG(status->st_mode) || !is_private(status)) return false;
  if (status->st_size == 0) return status->st_nlink <= 1;
  return pread(file, magic, sizeof magic, 0) == sizeof magic && memcmp(magic, MAGIC, sizeof magic) == 0;
}

static int map_file(ms_snowflake *generator, int file) {
  struct stat status;
  if (fstat(file, &status) != 0) return MS_SNOWFLAKE_SYSTEM_ERROR;
  if (!is_state_file(file, &status)) return MS_SNOWFLAKE_FOREIGN_FILE;
  /* Several processes may do this at once; neither step can undo another's progress. */
  if (status.st_size < (off_t)sizeof(state_file) && !(write_magic(file) && ftruncate(file, sizeof(state_file)) == 0))
    return MS_SNOWFLAKE_SYSTEM_ERROR;

  void *mapped = mmap(NULL, sizeof(state_file), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (mapped == MAP_FAILED) return MS_SNOWFLAKE_SYSTEM_ERROR;
  if (generator->state) munmap(generator->state, sizeof(state_file));
  generator->state = mapped;
  generator->device = status.st_dev;
  generator->inode = status.st_ino;
  generator->file_hash = mix(mix(status.st_dev) + status.st_ino);
  return 0;
}

static bool is_attached(const ms_snowflake *generator) {
  struct stat status;
  return generator->state && lstat(generator->path, &status) == 0 && status.st_dev == generator->device &&
         status.st_ino == generator->inode && status.st_size >= (off_t)sizeof(state_file) && is_private(&status);
}

static int attach(ms_snowflake *generator) {
  /* Named anew each time: an nginx worker inherits its master's generator, but is another user. */
  (void)snprintf(generator->path + generator->prefix_length, USER_SUFFIX_SIZE, "-%" PRIu32, (uint32_t)geteuid());
  int file = open(generator->path, O_RDWR | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC, 0600);
  if (file < 0) return errno == ELOOP || errno == EISDIR ? MS_SNOWFLAKE_FOREIGN_FILE : MS_SNOWFLAKE_SYSTEM_ERROR;
  int failure = map_file(generator, file);
  int reason = errno;
  close(file);
  errno = reason;
  return failure;
}

static bool ensure_token(state_file *state) {
  uint64_t blank = 0, random[2];
  if (atomic_load(&state->token) != 0) return true;
  if (!ms_random_fill(random, sizeof random)) return false;
  /* Hosts that live for only a few ids should not all begin with the same remainders. */
  if (atomic_compare_exchange_strong(&state->token, &blank, random[0] | 1))
    atomic_store(&state->starts, random[1] * DECK);
  return true;
}

/* Counting alone would be even too, but a table that gets every second id would see only half of the remainders.
 * So the low bits count from a new random place in each deck, and the bits above them are random. */
static uint64_t first_sequence(state_file *state, uint64_t spread) {
  uint64_t start = atomic_fetch_add(&state->starts, 1);
  return (scramble(start) * DECK + (start + scramble(start / DECK)) % DECK) & (spread - 1);
}

ms_snowflake *ms_snowflake_new(const char *prefix, int worker, int64_t epoch, int spread) {
  size_t length = strlen(prefix);
  ms_snowflake *generator = calloc(1, sizeof *generator + length + USER_SUFFIX_SIZE);
  if (!generator) return NULL;
  generator->checked_at = -1;
  generator->lease_end = -1;
  generator->epoch = epoch;
  generator->worker = (uint64_t)worker;
  generator->spread = (uint64_t)spread;
  generator->prefix_length = length;
  memcpy(generator->path, prefix, length + 1);
  return generator;
}

void ms_snowflake_free(ms_snowflake *generator) {
  if (generator->state) munmap(generator->state, sizeof(state_file));
  free(generator);
}

int64_t ms_snowflake_take(ms_snowflake *generator, int64_t now, bool needs_lease) {
  if (now < 0 || now < generator->epoch || (now - generator->epoch) >> TIME_BITS) return MS_SNOWFLAKE_OUT_OF_RANGE;

  /* A removed file is thus used at most until the end of the millisecond. */
  if (now != generator->checked_at) {
    int failure = is_attached(generator) ? 0 : attach(generator);
    if (failure) return failure;
    if (!ensure_token(generator->state)) return MS_SNOWFLAKE_SYSTEM_ERROR;
    generator->checked_at = now;
  }
  if (needs_lease && (now > generator->lease_end || ms_snowflake_holder(generator) != generator->lease_holder))
    return MS_SNOWFLAKE_NO_LEASE;

  state_file *state = generator->state;
  const uint64_t first = (uint64_t)now << SEQUENCE_BITS;
  uint64_t newest = atomic_load(&state->newest), mine;
  do {
    if (newest >= first + LAST_SEQUENCE) return MS_SNOWFLAKE_WAIT;
    /* Right after a millisecond was used up, few numbers can be spared for spreading. */
    mine = newest >= first ? newest + 1 : first + first_sequence(state, newest + 1 == first ? DECK : generator->spread);
  } while (!atomic_compare_exchange_weak(&state->newest, &newest, mine));

  uint64_t elapsed = (uint64_t)(now - generator->epoch);
  return (int64_t)((elapsed << WORKER_BITS | generator->worker) << SEQUENCE_BITS | (mine & LAST_SEQUENCE));
}

uint64_t ms_snowflake_holder(const ms_snowflake *generator) {
  return atomic_load(&generator->state->token) ^ generator->file_hash;
}

void ms_snowflake_use_lease(ms_snowflake *generator, uint64_t holder, int worker, int64_t first, int64_t last) {
  /* Earlier milliseconds belong to the worker id's previous holder. Mark them used, in case the clock goes back. */
  const uint64_t used = ((uint64_t)first << SEQUENCE_BITS) - 1;
  uint64_t newest = atomic_load(&generator->state->newest);
  while (newest < used && !atomic_compare_exchange_weak(&generator->state->newest, &newest, used)) continue;
  generator->lease_holder = holder;
  generator->lease_end = last;
  generator->worker = (uint64_t)worker;
}

const char *ms_snowflake_path(const ms_snowflake *generator) {
  return generator->path;
}

double ms_snowflake_latest(const ms_snowflake *generator) {
  return (double)(atomic_load(&generator->state->newest) >> SEQUENCE_BITS);
}

double ms_snowflake_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  int64_t milliseconds = (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
  return (double)milliseconds;
}

void ms_snowflake_sleep(double milliseconds) {
  int64_t nanoseconds = (int64_t)(milliseconds * 1e6);
  struct timespec pause = {.tv_sec = nanoseconds / 1000000000, .tv_nsec = nanoseconds % 1000000000};
  nanosleep(&pause, NULL);
}
