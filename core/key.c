/* Reads sharding keys from text, accepting only forms that no session setting can change. */
#include "key.h"

enum {
  LAST_YEAR = 294246, /* microseconds since 1970 leave int64 in the year after */
  LAST_OFFSET_HOUR = 15,
  LONGEST_TIME = 64, /* PostgreSQL rejects what overflows its own buffer */
  MICROS = 1000000,
};

typedef struct {
  const char *at;
  const char *end;
} reader;

static bool is_space(char c) {
  return c == ' ' || (c >= '\t' && c <= '\r');
}

static reader trimmed(const char *text, size_t length) {
  reader in = {text, text + length};
  while (in.at < in.end && is_space(*in.at)) in.at++;
  while (in.at < in.end && is_space(in.end[-1])) in.end--;
  return in;
}

static bool take(reader *in, char c) {
  if (in->at == in->end || *in->at != c) return false;
  in->at++;
  return true;
}

static bool at_digit(const reader *in) {
  return in->at < in->end && *in->at >= '0' && *in->at <= '9';
}

static bool take_number(reader *in, int min_digits, int max_digits, int max_value, int *out) {
  int digits = 0;
  for (*out = 0; digits < max_digits && at_digit(in); digits++) *out = *out * 10 + (*in->at++ - '0');
  return digits >= min_digits && *out <= max_value;
}

bool ms_key_read_integer(const char *text, size_t length, int64_t *out) {
  reader in = trimmed(text, length);
  bool negative = take(&in, '-');
  if (!negative) take(&in, '+');
  if (!at_digit(&in)) return false;
  int64_t value = 0; /* built up negative, the side that holds INT64_MIN */
  while (at_digit(&in)) {
    if (__builtin_mul_overflow(value, 10, &value) || __builtin_sub_overflow(value, *in.at++ - '0', &value))
      return false;
  }
  if (in.at != in.end || (!negative && value == INT64_MIN)) return false;
  *out = negative ? value : -value;
  return true;
}

/* A year of four digits or more comes first under every DateStyle. */
static bool take_date(reader *in, int64_t *days) {
  static const int days_before[] = {0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365};
  static const int days_before_1970 = 719162;
  int year, month, day;
  if (!take_number(in, 4, 6, LAST_YEAR, &year) || !take(in, '-') || !take_number(in, 1, 2, 12, &month) ||
      !take(in, '-') || !take_number(in, 1, 2, 31, &day) || year == 0 || month == 0 || day == 0)
    return false;
  bool leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
  if (day > days_before[month] - days_before[month - 1] + (leap && month == 2)) return false;
  int past = year - 1;
  *days = past * 365 + past / 4 - past / 100 + past / 400 + days_before[month - 1] + (leap && month > 2) + day - 1 -
          days_before_1970;
  return true;
}

static bool take_time(reader *in, int64_t *micros) {
  int hour, minute, second = 0, fraction = 0;
  if (!take_number(in, 2, 2, 23, &hour) || !take(in, ':') || !take_number(in, 2, 2, 59, &minute)) return false;
  if (take(in, ':')) {
    if (!take_number(in, 2, 2, 59, &second)) return false;
    if (take(in, '.')) {
      if (!at_digit(in)) return false;
      for (int weight = MICROS / 10; at_digit(in); weight /= 10) {
        int digit = *in->at++ - '0';
        if (weight == 0 && digit != 0) return false; /* PostgreSQL would round it through a double */
        fraction += digit * weight;
      }
    }
  }
  *micros = (int64_t)((hour * 60 + minute) * 60 + second) * MICROS + fraction;
  return true;
}

static bool take_offset(reader *in, int32_t *offset) {
  take(in, ' ');
  if (take(in, 'Z')) return true;
  if (take(in, 'U')) return take(in, 'T') && take(in, 'C');
  bool west = take(in, '-');
  int hour, minute = 0, second = 0;
  if ((!west && !take(in, '+')) || !take_number(in, 2, 2, LAST_OFFSET_HOUR, &hour)) return false;
  if (take(in, ':')) {
    if (!take_number(in, 2, 2, 59, &minute)) return false;
    if (take(in, ':') && !take_number(in, 2, 2, 59, &second)) return false;
  } else if (at_digit(in) && !take_number(in, 2, 2, 59, &minute)) {
    return false;
  }
  *offset = ((hour * 60 + minute) * 60 + second) * (west ? -1 : 1);
  return true;
}

bool ms_key_read_time(const char *text, size_t length, ms_key_time *out) {
  reader in = trimmed(text, length);
  int64_t days, of_day = 0;
  if (length > LONGEST_TIME || !take_date(&in, &days)) return false;
  out->offset = 0;
  out->has_time = take(&in, ' ') || take(&in, 'T');
  if (out->has_time && !take_time(&in, &of_day)) return false;
  out->has_offset = out->has_time && in.at != in.end;
  if (out->has_offset && !take_offset(&in, &out->offset)) return false;
  out->micros = days * 86400 * MICROS + of_day;
  return in.at == in.end;
}

bool ms_key_read_uuid(const char *text, size_t length, char *out) {
  reader in = {text, text + length};
  bool braced = take(&in, '{');
  for (int digit = 0; digit < 32; digit++) {
    if (digit > 0 && digit % 4 == 0) {
      take(&in, '-');
      if (digit >= 8 && digit <= 20) *out++ = '-';
    }
    if (in.at == in.end) return false;
    char lower = (char)(*in.at | 0x20);
    if (!at_digit(&in) && (lower < 'a' || lower > 'f')) return false;
    *out++ = lower;
    in.at++;
  }
  return (!braced || take(&in, '}')) && in.at == in.end;
}

int32_t ms_key_hash_string(const char *text, size_t length) {
  const unsigned char *at = (const unsigned char *)text, *end = at + length;
  uint32_t hash = 0;
  while (at < end) {
    uint32_t point = *at++;
    if (point >= 0xC0) {
      int following = 1 + (point >= 0xE0) + (point >= 0xF0);
      point &= 0x3FU >> following;
      for (; following > 0 && at < end; following--) point = point << 6 | (*at++ & 0x3FU);
    }
    if (point > 0xFFFF) { /* Java sees a surrogate pair */
      hash = hash * 31 + 0xD800 + ((point - 0x10000) >> 10);
      point = 0xDC00 + (point & 0x3FF);
    }
    hash = hash * 31 + point;
  }
  return (int32_t)hash;
}
