/* Finds the fields of DataRow messages, which stay as the server sent them. */
#include "rows.h"

#include <math.h>

#include "bytes.h"

uint32_t ms_rows_fields(const char *bytes, size_t size, size_t offset, int32_t columns, ms_rows_field *fields) {
  if (size > INT32_MAX) return 0;
  ms_reader reader = ms_reader_of(bytes, size);
  ms_read_skip(&reader, offset);
  if (ms_read_integer(&reader, 1) != 'D') return 0;
  size_t stop = offset + 1 + ms_read_integer(&reader, 4);
  if ((int32_t)ms_read_integer(&reader, 2) != columns) return 0;
  for (int32_t i = 0; i < columns; i++) {
    int32_t length = (int32_t)ms_read_integer(&reader, 4);
    if (length < -1) return 0;
    if (fields) fields[i] = (ms_rows_field){.start = (int32_t)reader.at, .length = length};
    if (length > 0) ms_read_skip(&reader, (size_t)length);
  }
  return !reader.failed && reader.at == stop ? (uint32_t)stop : 0;
}

uint32_t ms_rows_project(const char *bytes, size_t size, int32_t columns, int32_t kept, uint8_t *out) {
  enum { ROW_HEADER_SIZE = 7 };
  if (kept < 0 || kept > columns) return 0;
  ms_writer writer = ms_writer_of(out, size);
  for (size_t at = 0, stop; at < size; at = stop) {
    stop = ms_rows_fields(bytes, size, at, columns, NULL);
    if (stop == 0) return 0;
    ms_reader fields = ms_reader_of(bytes + at + ROW_HEADER_SIZE, stop - at - ROW_HEADER_SIZE);
    for (int32_t i = 0; i < kept; i++) {
      int32_t length = (int32_t)ms_read_integer(&fields, 4);
      if (length > 0) ms_read_skip(&fields, (size_t)length);
    }
    ms_write_integer(&writer, 'D', 1);
    ms_write_integer(&writer, (uint32_t)(ROW_HEADER_SIZE - 1 + fields.at), 4);
    ms_write_integer(&writer, (uint32_t)kept, 2);
    ms_write_bytes(&writer, fields.data, fields.at);
  }
  return (uint32_t)writer.size;
}

double ms_rows_short_integer(const char *bytes, const ms_rows_field *fields, int32_t column) {
  enum { MAX_DIGITS = 14 };
  if (fields[column].length <= 0) return NAN;
  const char *at = bytes + fields[column].start, *end = at + fields[column].length;
  bool negative = *at == '-';
  at += negative;
  if (at == end || end - at > MAX_DIGITS) return NAN;
  int64_t magnitude = 0;
  for (; at < end; at++) {
    if (*at < '0' || *at > '9') return NAN;
    magnitude = magnitude * 10 + (*at - '0');
  }
  return (double)(negative ? -magnitude : magnitude);
}
