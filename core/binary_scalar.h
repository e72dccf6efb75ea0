/* The converters of single values, and what they share. Internal.
 * Each reads a value from `in` and appends it to `out`; the caller checks that nothing is left over.
 * False declines the value. */
#ifndef MS_BINARY_SCALAR_H
#define MS_BINARY_SCALAR_H

#include "bytes.h"

typedef bool ms_converter(ms_reader *in, ms_writer *out);

ms_converter ms_int2_send, ms_int4_send, ms_int8_send, ms_oid_send, ms_float4_send, ms_float8_send, ms_numeric_send;
ms_converter ms_int2_print, ms_int4_print, ms_int8_print, ms_oid_print, ms_float4_print, ms_float8_print,
    ms_numeric_print;
ms_converter ms_date_send, ms_time_send, ms_timetz_send, ms_timestamp_send, ms_timestamptz_send, ms_interval_send;
ms_converter ms_date_print, ms_time_print, ms_timetz_print, ms_timestamp_print, ms_timestamptz_print, ms_interval_print;

/* Appends at most 127 bytes, and returns true. */
__attribute__((format(printf, 2, 3))) bool ms_write_format(ms_writer *out, const char *format, ...);

/* The next byte, or -1 at the end. */
static inline int ms_peek(const ms_reader *in) {
  return in->at < in->size ? in->data[in->at] : -1;
}

/* Skips `word` if it comes next. */
static inline bool ms_accept(ms_reader *in, const char *word) {
  size_t length = strlen(word);
  if (length > in->size - in->at || memcmp(in->data + in->at, word, length) != 0) return false;
  in->at += length;
  return true;
}

static inline bool ms_is_at_digit(const ms_reader *in) {
  return ms_peek(in) >= '0' && ms_peek(in) <= '9';
}

/* Reads at least one digit, and fails above `most`. */
static inline uint64_t ms_read_digits(ms_reader *in, uint64_t most) {
  uint64_t value = 0;
  if (!ms_is_at_digit(in)) in->failed = true;
  while (ms_is_at_digit(in)) {
    if (__builtin_mul_overflow(value, 10, &value) || __builtin_add_overflow(value, in->data[in->at] - '0', &value) ||
        value > most) {
      in->failed = true;
      return 0;
    }
    in->at++;
  }
  return value;
}

static inline uint64_t ms_read_64(ms_reader *in) {
  uint64_t high = ms_read_integer(in, 4);
  return high << 32 | ms_read_integer(in, 4);
}

static inline void ms_write_64(ms_writer *out, uint64_t value) {
  ms_write_integer(out, (uint32_t)(value >> 32), 4);
  ms_write_integer(out, (uint32_t)value, 4);
}

#endif
