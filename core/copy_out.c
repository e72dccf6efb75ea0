/* Writes the rows of a query as COPY TO does: in text and CSV with their options, and in binary. */
#include "copy_out.h"

#include "bytes.h"
#include "rows.h"

enum { ROW_HEADER = 7 };

/* What follows the backslash in the text format, for each byte that needs one. */
static const uint8_t ESCAPES[256] = {
    ['\\'] = '\\', ['\b'] = 'b', ['\f'] = 'f', ['\n'] = 'n', ['\r'] = 'r', ['\t'] = 't', ['\v'] = 'v'};

static uint8_t *write_text(const ms_copy_out_format *format, const uint8_t *text, size_t length, uint8_t *out) {
  for (size_t i = 0; i < length; i++) {
    uint8_t escape = ESCAPES[text[i]];
    if (escape || text[i] == format->delimiter) *out++ = '\\';
    *out++ = escape ? escape : text[i];
  }
  return out;
}

/* Without quotes, the value would read back as NULL, as the end of the data, or as several values. */
static bool needs_quotes(const ms_copy_out_format *format, const uint8_t *text, size_t length) {
  if (length == format->null_size && memcmp(text, format->null_text, length) == 0) return true;
  if (format->width == 1 && length == 2 && memcmp(text, "\\.", 2) == 0) return true;
  for (size_t i = 0; i < length; i++) {
    if (text[i] == format->delimiter || text[i] == format->quote || text[i] == '\n' || text[i] == '\r') return true;
  }
  return false;
}

static uint8_t *write_csv(const ms_copy_out_format *format, bool forced, const uint8_t *text, size_t length,
                          uint8_t *out) {
  if (!forced && !needs_quotes(format, text, length)) {
    memcpy(out, text, length);
    return out + length;
  }
  *out++ = format->quote;
  for (size_t i = 0; i < length; i++) {
    if (text[i] == format->quote || text[i] == format->escape) *out++ = format->escape;
    *out++ = text[i];
  }
  *out++ = format->quote;
  return out;
}

size_t ms_copy_out_lines(const ms_copy_out_format *format, const char *bytes, size_t size, uint8_t *out) {
  ms_reader reader = ms_reader_of(bytes, size);
  uint8_t *at = out;
  while (reader.at < size) {
    if (!ms_rows_fields(bytes, size, reader.at, format->width, NULL)) return 0;
    ms_read_skip(&reader, ROW_HEADER);
    for (int32_t i = 0; i < format->width; i++) {
      int32_t length = (int32_t)ms_read_integer(&reader, 4);
      if (i > 0) *at++ = format->delimiter;
      if (length < 0) {
        memcpy(at, format->null_text, format->null_size);
        at += format->null_size;
        continue;
      }
      if (format->longest && length > format->longest[i]) format->longest[i] = length;
      const uint8_t *text = reader.data + reader.at;
      at = format->is_csv ? write_csv(format, format->forced[i], text, (size_t)length, at)
                          : write_text(format, text, (size_t)length, at);
      ms_read_skip(&reader, (size_t)length);
    }
    *at++ = '\n';
  }
  return (size_t)(at - out);
}

static unsigned digit_value(char digit) {
  return (unsigned)(digit <= '9' ? digit - '0' : digit - 'a' + 10);
}

void ms_copy_out_unhex(const char *hex, size_t size, uint8_t *out) {
  for (size_t i = 0; i + 1 < size; i += 2) *out++ = (uint8_t)(digit_value(hex[i]) << 4 | digit_value(hex[i + 1]));
}

/* A record differs from a tuple in two ways: its count has four bytes, and each field starts with its type. */
size_t ms_copy_out_tuples(const uint8_t *records, size_t size, uint8_t *out) {
  ms_reader reader = ms_reader_of(records, size);
  ms_writer writer = ms_writer_of(out, size);
  while (reader.at < size && !reader.failed) {
    uint32_t fields = ms_read_integer(&reader, 4);
    ms_write_integer(&writer, fields, 2);
    for (uint32_t i = 0; i < fields && ms_read_skip(&reader, 4); i++) {
      uint32_t length = ms_read_integer(&reader, 4);
      const uint8_t *value = records + reader.at;
      ms_write_integer(&writer, length, 4);
      if (length != UINT32_MAX && ms_read_skip(&reader, length)) ms_write_bytes(&writer, value, length);
    }
  }
  return reader.failed || writer.failed ? 0 : writer.size;
}
