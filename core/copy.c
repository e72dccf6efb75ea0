/* The data of COPY: writes rows in its text format, and takes it out of its messages. */
#include "copy.h"

#include "bytes.h"
#include "rows.h"

enum { ROW_HEADER = 7 };

/* What follows the backslash, for each byte that needs one. */
static const uint8_t ESCAPES[256] = {['\\'] = '\\', ['\t'] = 't', ['\n'] = 'n', ['\r'] = 'r'};

static size_t write_field(uint8_t *out, const uint8_t *text, int32_t length) {
  size_t size = 0;
  if (length < 0) {
    out[size++] = '\\';
    out[size++] = 'N';
  }
  for (int32_t i = 0; i < length; i++) {
    uint8_t escape = ESCAPES[text[i]];
    if (escape) out[size++] = '\\';
    out[size++] = escape ? escape : text[i];
  }
  return size;
}

size_t ms_copy_text(const char *bytes, size_t size, int32_t width, int32_t *longest, uint8_t *out) {
  ms_reader reader = ms_reader_of(bytes, size);
  size_t written = 0;
  while (reader.at < size) {
    if (!ms_rows_fields(bytes, size, reader.at, width, NULL)) return 0;
    ms_read_skip(&reader, ROW_HEADER);
    for (int32_t i = 0; i < width; i++) {
      int32_t length = (int32_t)ms_read_integer(&reader, 4);
      if (i > 0) out[written++] = '\t';
      written += write_field(out + written, reader.data + reader.at, length);
      if (length > 0) ms_read_skip(&reader, (size_t)length);
      if (length > longest[i]) longest[i] = length;
    }
    out[written++] = '\n';
  }
  return written;
}

void ms_copy_unframe(const uint8_t *data, size_t size, uint8_t *out, uint32_t capacity, ms_copy_run *run) {
  ms_reader reader = ms_reader_of(data, size);
  ms_writer writer = ms_writer_of(out, capacity);
  *run = (ms_copy_run){0};
  while (ms_read_integer(&reader, 1) == 'd') {
    uint32_t length = ms_read_integer(&reader, 4);
    const uint8_t *body = data + reader.at;
    if (length < 4 || !ms_read_skip(&reader, length - 4)) return;
    ms_write_bytes(&writer, body, length - 4);
    if (writer.failed) return;
    *run = (ms_copy_run){.taken = (uint32_t)reader.at, .written = (uint32_t)writer.size};
  }
}
