/* Integers, floats and numeric, between text and binary. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "binary_scalar.h"

static bool integer_send(ms_reader *in, ms_writer *out, size_t width) {
  bool is_negative = ms_accept(in, "-");
  uint64_t size = ms_read_digits(in, ((uint64_t)1 << (8 * width - 1)) - !is_negative);
  uint64_t value = is_negative ? 0 - size : size;
  if (width == 8) {
    ms_write_64(out, value);
  } else {
    ms_write_integer(out, (uint32_t)value, width);
  }
  return true;
}

bool ms_int2_send(ms_reader *in, ms_writer *out) {
  return integer_send(in, out, 2);
}

bool ms_int4_send(ms_reader *in, ms_writer *out) {
  return integer_send(in, out, 4);
}

bool ms_int8_send(ms_reader *in, ms_writer *out) {
  return integer_send(in, out, 8);
}

bool ms_oid_send(ms_reader *in, ms_writer *out) {
  ms_write_integer(out, (uint32_t)ms_read_digits(in, UINT32_MAX), 4);
  return true;
}

bool ms_int2_print(ms_reader *in, ms_writer *out) {
  return ms_write_format(out, "%d", (int16_t)ms_read_integer(in, 2));
}

bool ms_int4_print(ms_reader *in, ms_writer *out) {
  return ms_write_format(out, "%" PRId32, (int32_t)ms_read_integer(in, 4));
}

bool ms_int8_print(ms_reader *in, ms_writer *out) {
  return ms_write_format(out, "%" PRId64, (int64_t)ms_read_64(in));
}

bool ms_oid_print(ms_reader *in, ms_writer *out) {
  return ms_write_format(out, "%" PRIu32, ms_read_integer(in, 4));
}

/* A real is read by strtof, since rounding first to a double could give its neighbour. */
static bool float_send(ms_reader *in, ms_writer *out, bool is_real) {
  char text[32] = {0}, *end = text;
  if (in->size == 0 || in->size >= sizeof text) return false;
  memcpy(text, in->data, in->size);
  if (is_real) {
    float value = strtof(text, &end);
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    ms_write_integer(out, bits, 4);
  } else {
    double value = strtod(text, &end);
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    ms_write_64(out, bits);
  }
  return ms_read_skip(in, (size_t)(end - text));
}

bool ms_float4_send(ms_reader *in, ms_writer *out) {
  return float_send(in, out, true);
}

bool ms_float8_send(ms_reader *in, ms_writer *out) {
  return float_send(in, out, false);
}

/* With 9 and 17 digits, a real and a double read back exactly. */
static bool float_print(ms_writer *out, double value, int digits) {
  if (isnan(value)) return ms_write_format(out, "NaN");
  if (isinf(value)) return ms_write_format(out, "%sInfinity", value < 0 ? "-" : "");
  return ms_write_format(out, "%.*g", digits, value);
}

bool ms_float4_print(ms_reader *in, ms_writer *out) {
  uint32_t bits = ms_read_integer(in, 4);
  float value;
  memcpy(&value, &bits, sizeof value);
  return float_print(out, value, 9);
}

bool ms_float8_print(ms_reader *in, ms_writer *out) {
  uint64_t bits = ms_read_64(in);
  double value;
  memcpy(&value, &bits, sizeof value);
  return float_print(out, value, 17);
}

/* A numeric is four 16-bit fields (count, weight, sign, scale) and then `count` digits of base 10000.
 * The first digit is multiplied by 10000^weight. The scale is the number of decimals shown. */
enum { POSITIVE = 0, NEGATIVE = 0x4000, NOT_A_NUMBER = 0xC000, INFINITE = 0xD000, MINUS_INFINITE = 0xF000 };
enum { MAX_SCALE = 0x3FFF, MAX_WHOLE_DIGITS = 131072, SCALE_OF_INFINITY = 32 };

static bool write_numeric_head(ms_writer *out, int count, int weight, int sign, int scale) {
  const int fields[] = {count, weight, sign, scale};
  for (size_t i = 0; i < 4; i++) ms_write_integer(out, (uint32_t)fields[i], 2);
  return true;
}

typedef struct {
  const uint8_t *whole, *fraction;
  int whole_count, scale;
} decimal;

/* The digit of base 10000 that has this weight. */
static uint32_t group_of(const decimal *number, int weight) {
  uint32_t group = 0;
  for (int power = 4 * weight + 3; power >= 4 * weight; power--) {
    group *= 10;
    if (power >= 0 && power < number->whole_count) group += number->whole[number->whole_count - 1 - power] - '0';
    if (power < 0 && -power <= number->scale) group += number->fraction[-power - 1] - '0';
  }
  return group;
}

static int skip_digits(ms_reader *in) {
  size_t start = in->at;
  while (ms_is_at_digit(in)) in->at++;
  return (int)(in->at - start);
}

bool ms_numeric_send(ms_reader *in, ms_writer *out) {
  if (ms_accept(in, "NaN")) return write_numeric_head(out, 0, 0, NOT_A_NUMBER, 0);
  bool is_negative = ms_accept(in, "-");
  if (ms_accept(in, "Infinity")) {
    return write_numeric_head(out, 0, 0, is_negative ? MINUS_INFINITE : INFINITE, SCALE_OF_INFINITY);
  }
  decimal number = {.whole = in->data + in->at};
  number.whole_count = skip_digits(in);
  bool has_fraction = ms_accept(in, ".");
  number.fraction = in->data + in->at;
  number.scale = has_fraction ? skip_digits(in) : 0;
  if (number.whole_count == 0 || number.whole_count > MAX_WHOLE_DIGITS || number.scale > MAX_SCALE) return false;
  int first = (number.whole_count - 1) / 4, last = -((number.scale + 3) / 4);
  while (first >= last && group_of(&number, first) == 0) first--;
  if (first < last) return write_numeric_head(out, 0, 0, POSITIVE, number.scale);
  while (group_of(&number, last) == 0) last++;
  write_numeric_head(out, first - last + 1, first, is_negative ? NEGATIVE : POSITIVE, number.scale);
  for (int weight = first; weight >= last; weight--) ms_write_integer(out, group_of(&number, weight), 2);
  return true;
}

bool ms_numeric_print(ms_reader *in, ms_writer *out) {
  int count = (int)ms_read_integer(in, 2), first = (int16_t)ms_read_integer(in, 2);
  int sign = (int)ms_read_integer(in, 2), scale = (int)ms_read_integer(in, 2);
  const uint8_t *digits = in->data + in->at;
  for (int i = 0; i < count; i++) {
    if (ms_read_integer(in, 2) > 9999) return false;
  }
  if (in->failed || scale > MAX_SCALE) return false;
  if (sign == NOT_A_NUMBER) return ms_write_format(out, "NaN");
  if (sign == INFINITE || sign == MINUS_INFINITE)
    return ms_write_format(out, "%sInfinity", sign == INFINITE ? "" : "-");
  if (sign != POSITIVE && sign != NEGATIVE) return false;
  if (sign == NEGATIVE) ms_write_format(out, "-");
  int top = first > 0 ? first : 0;
  /* Like a server, this drops the digits beyond the scale. */
  for (int weight = top; weight >= 0 || -4 * weight - 4 < scale; weight--) {
    ptrdiff_t index = first - weight;
    int group = index >= 0 && index < count ? digits[2 * index] << 8 | digits[2 * index + 1] : 0, shown = 4;
    for (; weight < 0 && -4 * weight - 4 + shown > scale; shown--) group /= 10;
    ms_write_format(out, "%s%0*d", weight == -1 ? "." : "", weight == top ? 1 : shown, group);
  }
  return true;
}
