/* Random bytes from the kernel, and UUIDs made of them. */
#include "random.h"

#include <errno.h>
#include <sys/random.h>
#include <time.h>

enum { UUID_BYTES = 16, TICK_BITS = 12, NANOSECONDS_PER_MILLISECOND = 1000000 };

bool ms_random_fill(void *bytes, size_t length) {
  for (size_t filled = 0; filled < length;) {
    ssize_t count = getrandom((char *)bytes + filled, length - filled, 0);
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) filled += (size_t)count;
  }
  return true;
}

/* The time in 4,096ths of a millisecond, and above the previous answer whatever the clock does. */
static uint64_t next_tick(void) {
  static _Thread_local uint64_t previous;
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  uint64_t tick =
      ((uint64_t)now.tv_sec * 1000 << TICK_BITS) + ((uint64_t)now.tv_nsec << TICK_BITS) / NANOSECONDS_PER_MILLISECOND;
  previous = tick > previous ? tick : previous + 1;
  return previous;
}

/* 48 bits of milliseconds, room for the version, then the 12-bit fraction. */
static void stamp_time(uint8_t bytes[UUID_BYTES]) {
  uint64_t tick = next_tick();
  uint64_t head = tick >> TICK_BITS << 16 | (tick & ((1U << TICK_BITS) - 1));
  for (int i = 0; i < 8; i++) bytes[i] = (uint8_t)(head >> (56 - 8 * i));
}

int ms_random_uuid(char text[MS_UUID_MAX_LENGTH], int version, bool dashes) {
  static const char digits[] = "0123456789abcdef";
  uint8_t bytes[UUID_BYTES];
  if (!ms_random_fill(bytes, sizeof bytes)) return 0;
  if (version == 7) stamp_time(bytes);
  bytes[6] = (uint8_t)(version << 4 | (bytes[6] & 0x0f));
  bytes[8] = (uint8_t)(0x80 | (bytes[8] & 0x3f)); /* the variant */

  int length = 0;
  for (int i = 0; i < UUID_BYTES; i++) {
    if (dashes && (i == 4 || i == 6 || i == 8 || i == 10)) text[length++] = '-';
    text[length++] = digits[bytes[i] >> 4];
    text[length++] = digits[bytes[i] & 0x0f];
  }
  return length;
}
