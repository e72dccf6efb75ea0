/* Finds the fields of DataRow messages, which stay as the server sent them. */
#include "rows.h"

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
