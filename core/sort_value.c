/* Reads the text that PostgreSQL prints for a value into a form that sorts as the value does. */
#include "sort_value.h"

#include <string.h>

/* Above any decimal exponent, so that a number's rank has the number's sign. */
static const int64_t EXPONENT_BIAS = INT64_C(1) << 40;

typedef struct {
  const char *at, *end;
  bool failed;
} scanner;

static bool at_digit(const scanner *scan) {
  return scan->at < scan->end && *scan->at >= '0' && *scan->at <= '9';
}

static bool accept(scanner *scan, const char *word) {
  size_t length = strlen(word);
  if ((size_t)(scan->end - scan->at) < length || memcmp(scan->at, word, length) != 0) return false;
  scan->at += length;
  return true;
}

static uint64_t digits(scanner *scan, int most) {
  uint64_t number = 0;
  if (!at_digit(scan)) scan->failed = true;
  for (; most > 0 && at_digit(scan); most--) number = number * 10 + (uint64_t)(*scan->at++ - '0');
  return number;
}

static int64_t field_after(scanner *scan, const char *separator) {
  if (!accept(scan, separator)) scan->failed = true;
  return (int64_t)digits(scan, 2);
}

static void read_integer(scanner *scan, ms_sort_value *value) {
  bool negative = accept(scan, "-");
  uint64_t magnitude = digits(scan, 19);
  if (magnitude > (uint64_t)INT64_MAX + negative) scan->failed = true;
  value->major = (int64_t)(negative ? 0 - magnitude : magnitude);
}

static int64_t read_exponent(scanner *scan) {
  if (accept(scan, "e+")) return (int64_t)digits(scan, 3);
  return accept(scan, "e-") ? -(int64_t)digits(scan, 3) : 0;
}

/* `major` ranks the sign and the magnitude; `text` runs from the first to the last digit that is not 0. */
static void read_decimal(scanner *scan, ms_sort_value *value) {
  int64_t sign = accept(scan, "-") ? -1 : 1;
  if (!at_digit(scan)) {
    if (accept(scan, "NaN")) {
      value->major = INT64_MAX;
    } else {
      scan->failed = !accept(scan, "Infinity");
      value->major = sign * (INT64_MAX - 1);
    }
    return;
  }
  const char *point = NULL, *first = NULL, *last = NULL;
  for (; scan->at < scan->end; scan->at++) {
    if (*scan->at == '.' && !point) {
      point = scan->at;
    } else if (!at_digit(scan)) {
      break;
    } else if (*scan->at != '0') {
      last = scan->at;
      if (!first) first = last;
    }
  }
  if (!point) point = scan->at;
  int64_t exponent = read_exponent(scan);
  if (!first) return;
  value->major = sign * (EXPONENT_BIAS + exponent + (point - first) + (first > point));
  value->text = first;
  value->length = (int32_t)(last + 1 - first);
}

/* From an arbitrary day. Years begin in March, so that a leap day comes last. */
static int64_t day_number(int64_t year, int64_t month, int64_t day) {
  enum { WHOLE_CYCLES = 400 * 25000 }; /* keeps the divisions positive */
  year += WHOLE_CYCLES - (month <= 2);
  int64_t months_since_march = (month + 9) % 12;
  return 365 * year + year / 4 - year / 100 + year / 400 + (153 * months_since_march + 2) / 5 + day;
}

static int64_t read_clock(scanner *scan) {
  int64_t seconds = (int64_t)digits(scan, 3) * 3600;
  if (accept(scan, ":")) seconds += (int64_t)digits(scan, 2) * 60;
  if (accept(scan, ":")) seconds += (int64_t)digits(scan, 2);
  return seconds;
}

static int32_t read_microseconds(scanner *scan) {
  const char *start = scan->at;
  uint64_t fraction = digits(scan, 6);
  for (ptrdiff_t places = scan->at - start; places < 6; places++) fraction *= 10;
  return (int32_t)fraction;
}

/* `major` counts seconds in UTC, and `minor` microseconds. */
static void read_moment(scanner *scan, ms_sort_value *value) {
  if (!at_digit(scan)) {
    value->major = accept(scan, "-") ? INT64_MIN : INT64_MAX;
    scan->failed = !accept(scan, "infinity");
    return;
  }
  int64_t year = (int64_t)digits(scan, 7);
  int64_t month = field_after(scan, "-");
  int64_t day = field_after(scan, "-");
  int64_t seconds = 0;
  bool before_christ = accept(scan, " BC");
  if (!before_christ && accept(scan, " ")) {
    seconds = read_clock(scan);
    if (accept(scan, ".")) value->minor = read_microseconds(scan);
    if (accept(scan, "+")) seconds -= read_clock(scan);
    if (accept(scan, "-")) seconds += read_clock(scan);
    before_christ = accept(scan, " BC");
  }
  value->major = day_number(before_christ ? 1 - year : year, month, day) * 86400 + seconds;
}

bool ms_sort_read(ms_sort_kind kind, const char *text, int32_t length, ms_sort_value *value) {
  *value = (ms_sort_value){.text = text, .is_null = length < 0};
  if (length < 0) return true;
  scanner scan = {.at = text, .end = text + length};
  switch (kind) {
  case MS_SORT_BYTES: value->length = length; return true;
  case MS_SORT_INTEGER: read_integer(&scan, value); break;
  case MS_SORT_DECIMAL: read_decimal(&scan, value); break;
  case MS_SORT_MOMENT: read_moment(&scan, value); break;
  }
  return !scan.failed && scan.at == scan.end;
}

static int compare_digits(const ms_sort_value *left, const ms_sort_value *right) {
  int32_t i = 0, j = 0;
  for (; i < left->length && j < right->length; i++, j++) {
    i += left->text[i] == '.';
    j += right->text[j] == '.';
    if (left->text[i] != right->text[j]) return left->text[i] - right->text[j];
  }
  return (i < left->length) - (j < right->length);
}

int ms_sort_compare(ms_sort_kind kind, const ms_sort_value *left, const ms_sort_value *right) {
  if (left->major != right->major) return left->major < right->major ? -1 : 1;
  if (kind == MS_SORT_DECIMAL) return left->major < 0 ? compare_digits(right, left) : compare_digits(left, right);
  if (kind != MS_SORT_BYTES) return left->minor - right->minor;
  int order = memcmp(left->text, right->text, (size_t)(left->length < right->length ? left->length : right->length));
  return order != 0 ? order : left->length - right->length;
}
