/* Snowflake ids, drawn from a counter that the processes of one host share through a mapped file. */
#include "snowflake.h"

#include <errno.h>
#include <fcntl.h>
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
enum { DECK = 8 }; /* this many starts in a row leave each remainder of id % DECK once */

static const char MAGIC[8] = {'m', 's', 'f', 'l', 'a', 'k', 'e', '1'};

typedef struct {
  char magic[sizeof MAGIC];
  _Atomic uint64_t newest; /* millisecond << SEQUENCE_BITS | sequence; only rises; 0 in a blank file */
  _Atomic uint64_t starts; /* counts the milliseconds begun, from a random origin */
} state_file;

_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "atomics that need a lock do not work between processes");

struct ms_snowflake {
  state_file *state; /* NULL until the first id */
  dev_t device;
  ino_t inode;
  int64_t checked_at; /* the millisecond in which `path` was last seen to name `state` */
  int64_t epoch;
  uint64_t worker, spread;
  char path[];
};

static bool write_magic(int file) {
  return pwrite(file, MAGIC, sizeof MAGIC, 0) == sizeof MAGIC;
}

/* The file gets its name only once every user can write to it: nginx's master and workers are different users. */
static bool create_file(const char *path) {
  char draft[PATH_MAX];
  if (snprintf(draft, sizeof draft, "%s.XXXXXX", path) >= (int)sizeof draft) {
    errno = ENAMETOOLONG;
    return false;
  }
  int file = mkostemp(draft, O_CLOEXEC);
  if (file < 0) return false;
  bool exists = write_magic(file) && fchmod(file, 0666) == 0 && (link(draft, path) == 0 || errno == EEXIST);
  int reason = errno;
  unlink(draft);
  close(file);
  errno = reason;
  return exists;
}

/* Anyone may have put the name in a shared folder: never write to what could be a link to somebody's data. */
static bool is_state_file(int file, const struct stat *status) {
  char magic[sizeof MAGIC];
  if (!S_ISREG(status->st_mode)) return false;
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
  return 0;
}

static bool is_attached(const ms_snowflake *generator) {
  struct stat status;
  return generator->state && lstat(generator->path, &status) == 0 && status.st_dev == generator->device &&
         status.st_ino == generator->inode && status.st_size >= (off_t)sizeof(state_file);
}

static int attach(ms_snowflake *generator) {
  /* Without O_CREAT, which fs.protected_regular refuses for another user's file in a sticky folder. */
  const int flags = O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
  int file = open(generator->path, flags);
  while (file < 0 && errno == ENOENT && create_file(generator->path)) file = open(generator->path, flags);
  if (file < 0) return errno == ELOOP || errno == EISDIR ? MS_SNOWFLAKE_FOREIGN_FILE : MS_SNOWFLAKE_SYSTEM_ERROR;
  int failure = map_file(generator, file);
  int reason = errno;
  close(file);
  errno = reason;
  return failure;
}

static uint64_t scramble(uint64_t value) {
  for (int round = 0; round < 3; round++) value = (value ^ value >> 32) * UINT64_C(0x9e3779b97f4a7c15);
  return value >> 32;
}

/* Counting alone would be even too, but a table that gets every second id would see only half of the remainders.
 * So the low bits count from a new random place in each deck, and the bits above them are random. */
static uint64_t first_sequence(state_file *state, uint64_t spread) {
  uint64_t start = atomic_fetch_add(&state->starts, 1);
  return (scramble(start) * DECK + (start + scramble(start / DECK)) % DECK) & (spread - 1);
}

ms_snowflake *ms_snowflake_new(const char *path, int worker, int64_t epoch, int spread) {
  size_t path_size = strlen(path) + 1;
  ms_snowflake *generator = calloc(1, sizeof *generator + path_size);
  if (!generator) return NULL;
  generator->checked_at = -1;
  generator->epoch = epoch;
  generator->worker = (uint64_t)worker;
  generator->spread = (uint64_t)spread;
  memcpy(generator->path, path, path_size);
  return generator;
}

void ms_snowflake_free(ms_snowflake *generator) {
  if (generator->state) munmap(generator->state, sizeof(state_file));
  free(generator);
}

int64_t ms_snowflake_take(ms_snowflake *generator, int64_t now) {
  if (now < 0 || now < generator->epoch || (now - generator->epoch) >> TIME_BITS) return MS_SNOWFLAKE_OUT_OF_RANGE;

  /* A removed file is thus used at most until the end of the millisecond, which its successor gives up. */
  if (now != generator->checked_at) {
    int failure = is_attached(generator) ? 0 : attach(generator);
    if (failure) return failure;
    generator->checked_at = now;
  }

  state_file *state = generator->state;
  const uint64_t first = (uint64_t)now << SEQUENCE_BITS;
  uint64_t newest = atomic_load(&state->newest), mine;
  do {
    if (newest == 0) return MS_SNOWFLAKE_BLANK;
    if (newest >= first + LAST_SEQUENCE) return MS_SNOWFLAKE_WAIT;
    /* Right after a millisecond was used up, few numbers can be spared for spreading. */
    mine = newest >= first ? newest + 1 : first + first_sequence(state, newest + 1 == first ? DECK : generator->spread);
  } while (!atomic_compare_exchange_weak(&state->newest, &newest, mine));

  uint64_t elapsed = (uint64_t)(now - generator->epoch);
  return (int64_t)((elapsed << WORKER_BITS | generator->worker) << SEQUENCE_BITS | (mine & LAST_SEQUENCE));
}

void ms_snowflake_start(ms_snowflake *generator, int64_t now) {
  uint64_t blank = 0, origin;
  if (!atomic_compare_exchange_strong(&generator->state->newest, &blank,
                                      (uint64_t)now << SEQUENCE_BITS | LAST_SEQUENCE))
    return;
  /* Hosts that live for only a few ids should not all begin with the same remainders. */
  if (ms_random_fill(&origin, sizeof origin)) atomic_store(&generator->state->starts, origin * DECK);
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
