/* Hashes that place keys. PostgreSQL's is Bob Jenkins's lookup3, with a start, a seed and a tail of its own. */
#include "hash.h"

enum { BLOCK = 12, UUID_BYTES = 16 };

static uint32_t rotated(uint32_t word, int bits) {
  return word << bits | word >> (32 - bits);
}

static void mix(uint32_t state[3]) {
  static const int turns[] = {4, 6, 8, 16, 19, 4};
  for (int round = 0; round < 6; round++) {
    uint32_t *own = &state[round % 3], *previous = &state[(round + 2) % 3];
    *own = (*own - *previous) ^ rotated(*previous, turns[round]);
    *previous += state[(round + 1) % 3];
  }
}

static void finish(uint32_t state[3]) {
  static const int turns[] = {14, 11, 25, 16, 4, 14, 24};
  for (int round = 0; round < 7; round++) {
    uint32_t *own = &state[(round + 2) % 3], previous = state[(round + 1) % 3];
    *own = (*own ^ previous) - rotated(previous, turns[round]);
  }
}

uint64_t ms_hash_partition_bytes(const char *bytes, size_t length) {
  const uint32_t start = 0x9E3779B9U + (uint32_t)length + 3923095U;
  uint32_t state[3] = {start + 0x7A5B2236U, start + 0x7996DCFDU, start};
  const unsigned char *at = (const unsigned char *)bytes;
  mix(state);
  for (; length >= BLOCK; length -= BLOCK, at += BLOCK) {
    for (size_t i = 0; i < BLOCK; i++) state[i / 4] += (uint32_t)at[i] << (i % 4 * 8);
    mix(state);
  }
  for (size_t i = 0; i < length; i++) {
    size_t place = i < 8 ? i : i + 1; /* the tail skips the third word's lowest byte */
    state[place / 4] += (uint32_t)at[i] << (place % 4 * 8);
  }
  finish(state);
  return ((uint64_t)state[1] << 32 | state[2]) + 0x49A0F4DD15E5A8E3U;
}

uint64_t ms_hash_partition_integer(int64_t value) {
  /* Folded so that every width of integer hashes an equal value alike. */
  uint32_t high = (uint32_t)((uint64_t)value >> 32);
  uint32_t word = (uint32_t)value ^ (value < 0 ? ~high : high);
  unsigned char bytes[4];
  for (int i = 0; i < 4; i++) bytes[i] = (unsigned char)(word >> (i * 8));
  return ms_hash_partition_bytes((const char *)bytes, sizeof bytes);
}

uint64_t ms_hash_partition_uuid(const char *uuid, size_t length) {
  unsigned char bytes[UUID_BYTES] = {0};
  size_t digits = 0;
  for (size_t i = 0; i < length && digits < 2 * sizeof bytes; i++) {
    if (uuid[i] == '-') continue;
    int digit = uuid[i] >= 'a' ? uuid[i] - 'a' + 10 : uuid[i] - '0';
    bytes[digits / 2] = (unsigned char)(bytes[digits / 2] << 4 | (digit & 15));
    digits++;
  }
  return ms_hash_partition_bytes((const char *)bytes, sizeof bytes);
}

int32_t ms_hash_jump(uint64_t key, int32_t buckets) {
  int64_t bucket = -1;
  for (int64_t next = 0; next < buckets;) {
    bucket = next;
    key = key * 2862933555777941757U + 1;
    next = (int64_t)((double)(bucket + 1) * (2147483648.0 / (double)((key >> 33) + 1)));
  }
  return (int32_t)bucket;
}
