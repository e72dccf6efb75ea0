/* Dates, times and intervals, between binary and the text of DateStyle ISO and IntervalStyle postgres.
 * In binary, a date counts days and a timestamp microseconds, both from the start of 2000. */
#include <inttypes.h>
#include <stdlib.h>

#include "binary_scalar.h"

static const int64_t SECOND = 1000000, MINUTE = 60000000, HOUR = 3600000000, DAY = 86400000000;

/* The calendar repeats every 400 years. Years are counted from 1 March here, which puts the leap day last. */
enum { DAYS_IN_CYCLE = 146097, DAYS_BEFORE_MARCH_2000 = 60, LAST_YEAR = 5874897, LONGEST_OFFSET = 16 * 3600 - 1 };

/* The year before 1 is 0, which is written as 1 BC. */
typedef struct {
  int64_t year, month, day;
} date;

static int64_t floor_divide(int64_t number, int64_t divisor) {
  return number / divisor - (number % divisor < 0);
}

static int64_t days_of(date given) {
  int64_t years = given.year - 2000 - (given.month <= 2), month = (given.month + 9) % 12;
  int64_t leap_days = floor_divide(years, 4) - floor_divide(years, 100) + floor_divide(years, 400);
  return DAYS_BEFORE_MARCH_2000 + 365 * years + leap_days + (153 * month + 2) / 5 + given.day - 1;
}

static date date_of(int64_t days) {
  int64_t year = 2000 + floor_divide(days * 400, DAYS_IN_CYCLE) + 1;
  while (days_of((date){year, 3, 1}) > days) year--;
  int64_t in_year = days - days_of((date){year, 3, 1}), month = (5 * in_year + 2) / 153;
  return (date){year + (month >= 10), (month + 2) % 12 + 1, in_year - (153 * month + 2) / 5 + 1};
}

static int64_t read_after(ms_reader *in, const char *separator, uint64_t most) {
  if (!ms_accept(in, separator)) in->failed = true;
  return (int64_t)ms_read_digits(in, most);
}

static date read_date(ms_reader *in) {
  date found = {.year = (int64_t)ms_read_digits(in, LAST_YEAR)};
  /* Other styles start with a day or a month. */
  if (in->at < 4) in->failed = true;
  found.month = read_after(in, "-", 12);
  found.day = read_after(in, "-", 31);
  return found;
}

static int64_t days_in_era(ms_reader *in, date found) {
  if (ms_accept(in, " BC")) found.year = 1 - found.year;
  return days_of(found);
}

/* What follows the hours: ":05:06.7". */
static int64_t read_minutes(ms_reader *in) {
  int64_t micros = read_after(in, ":", 59) * MINUTE;
  micros += read_after(in, ":", 59) * SECOND;
  if (!ms_accept(in, ".")) return micros;
  for (int64_t unit = SECOND / 10; unit > 0 && ms_is_at_digit(in); unit /= 10) {
    micros += unit * (in->data[in->at++] - '0');
  }
  return micros;
}

static int64_t read_time(ms_reader *in, const char *separator) {
  int64_t hours = read_after(in, separator, 24);
  return hours * HOUR + read_minutes(in);
}

/* In seconds east of Greenwich. */
static int64_t read_offset(ms_reader *in) {
  bool is_west = ms_peek(in) == '-';
  int64_t seconds = read_after(in, is_west ? "-" : "+", 167) * 3600;
  for (int unit = 60; unit > 0 && ms_peek(in) == ':'; unit /= 60) seconds += read_after(in, ":", 59) * unit;
  return is_west ? -seconds : seconds;
}

/* 1 for infinity, -1 for -infinity, else 0. */
static int read_infinity(ms_reader *in) {
  if (ms_accept(in, "infinity")) return 1;
  return ms_accept(in, "-infinity") ? -1 : 0;
}

bool ms_date_send(ms_reader *in, ms_writer *out) {
  int infinity = read_infinity(in);
  int64_t days = infinity > 0 ? INT32_MAX : INT32_MIN;
  if (!infinity) days = days_in_era(in, read_date(in));
  ms_write_integer(out, (uint32_t)days, 4);
  return true;
}

bool ms_time_send(ms_reader *in, ms_writer *out) {
  ms_write_64(out, (uint64_t)read_time(in, ""));
  return true;
}

bool ms_timetz_send(ms_reader *in, ms_writer *out) {
  ms_time_send(in, out);
  ms_write_integer(out, (uint32_t)-read_offset(in), 4);
  return true;
}

static bool timestamp_send(ms_reader *in, ms_writer *out, bool has_zone) {
  int infinity = read_infinity(in);
  int64_t micros = infinity > 0 ? INT64_MAX : INT64_MIN;
  if (!infinity) {
    date day = read_date(in);
    int64_t time = read_time(in, " ");
    if (has_zone) time -= read_offset(in) * SECOND;
    if (__builtin_mul_overflow(days_in_era(in, day), DAY, &micros)) return false;
    if (__builtin_add_overflow(micros, time, &micros)) return false;
  }
  ms_write_64(out, (uint64_t)micros);
  return true;
}

bool ms_timestamp_send(ms_reader *in, ms_writer *out) {
  return timestamp_send(in, out, false);
}

bool ms_timestamptz_send(ms_reader *in, ms_writer *out) {
  return timestamp_send(in, out, true);
}

/* "1 year 2 mons -3 days +04:05:06.7" */
bool ms_interval_send(ms_reader *in, ms_writer *out) {
  int64_t months = 0, days = 0, micros = 0;
  int fields = 0;
  do {
    int64_t sign = ms_accept(in, "-") ? -1 : 1;
    ms_accept(in, "+");
    int64_t count = (int64_t)ms_read_digits(in, (uint64_t)(INT64_MAX / HOUR - 1));
    if (ms_peek(in) == ':') {
      micros = sign * (count * HOUR + read_minutes(in));
      break;
    }
    if (ms_accept(in, " year")) {
      months += sign * count * 12;
    } else if (ms_accept(in, " mon")) {
      months += sign * count;
    } else if (ms_accept(in, " day")) {
      days = sign * count;
    } else {
      return false;
    }
    ms_accept(in, "s");
  } while (++fields < 4 && ms_accept(in, " "));
  ms_write_64(out, (uint64_t)micros);
  ms_write_integer(out, (uint32_t)days, 4);
  ms_write_integer(out, (uint32_t)months, 4);
  return true;
}

static void print_date(ms_writer *out, date day) {
  ms_write_format(out, "%04" PRId64 "-%02" PRId64 "-%02" PRId64, day.year > 0 ? day.year : 1 - day.year, day.month,
                  day.day);
}

static bool print_time(ms_writer *out, const char *before, int64_t micros) {
  ms_write_format(out, "%s%02" PRId64 ":%02" PRId64 ":%02" PRId64, before, micros / HOUR, micros / MINUTE % 60,
                  micros / SECOND % 60);
  return micros % SECOND == 0 || ms_write_format(out, ".%06" PRId64, micros % SECOND);
}

static bool print_infinity(ms_writer *out, int64_t value) {
  return ms_write_format(out, "%sinfinity", value < 0 ? "-" : "");
}

bool ms_date_print(ms_reader *in, ms_writer *out) {
  int32_t days = (int32_t)ms_read_integer(in, 4);
  if (days == INT32_MAX || days == INT32_MIN) return print_infinity(out, days);
  date day = date_of(days);
  print_date(out, day);
  return day.year > 0 || ms_write_format(out, " BC");
}

bool ms_time_print(ms_reader *in, ms_writer *out) {
  int64_t micros = (int64_t)ms_read_64(in);
  return micros >= 0 && micros <= DAY && print_time(out, "", micros);
}

bool ms_timetz_print(ms_reader *in, ms_writer *out) {
  if (!ms_time_print(in, out)) return false;
  int64_t west = (int32_t)ms_read_integer(in, 4);
  return llabs(west) <= LONGEST_OFFSET && print_time(out, west > 0 ? "-" : "+", llabs(west) * SECOND);
}

static bool timestamp_print(ms_reader *in, ms_writer *out, const char *zone) {
  int64_t micros = (int64_t)ms_read_64(in);
  if (micros == INT64_MAX || micros == INT64_MIN) return print_infinity(out, micros);
  date day = date_of(floor_divide(micros, DAY));
  print_date(out, day);
  print_time(out, " ", (micros % DAY + DAY) % DAY);
  return ms_write_format(out, "%s%s", zone, day.year > 0 ? "" : " BC");
}

bool ms_timestamp_print(ms_reader *in, ms_writer *out) {
  return timestamp_print(in, out, "");
}

bool ms_timestamptz_print(ms_reader *in, ms_writer *out) {
  return timestamp_print(in, out, "+00");
}

/* Every field has a sign: under IntervalStyle sql_standard, a lone leading minus would apply to all of them. */
bool ms_interval_print(ms_reader *in, ms_writer *out) {
  int64_t micros = (int64_t)ms_read_64(in);
  int32_t days = (int32_t)ms_read_integer(in, 4), months = (int32_t)ms_read_integer(in, 4);
  /* Since PostgreSQL 17 these may mean infinity. */
  if (micros == INT64_MAX || micros == INT64_MIN) return false;
  ms_write_format(out, "%+" PRId32 " mons %+" PRId32 " days ", months, days);
  return print_time(out, micros < 0 ? "-" : "+", llabs(micros));
}
