/* Turns DataRow messages into the items of one text[] literal for each column. */
#include "arrays.h"

#include "bytes.h"
#include "rows.h"

enum { ROW_HEADER = 7 };

static const char NULL_ITEM[5] = {',', 'N', 'U', 'L', 'L'};

static bool needs_escape(uint8_t byte) {
  return byte == '"' || byte == '\\';
}

/* A negative length is NULL. */
static const uint8_t *next_field(ms_reader *reader, int32_t *length) {
  *length = (int32_t)ms_read_integer(reader, 4);
  const uint8_t *text = reader->data + reader->at;
  if (*length > 0) ms_read_skip(reader, (size_t)*length);
  return text;
}

static size_t item_size(const uint8_t *text, int32_t length) {
  if (length < 0) return sizeof NULL_ITEM;
  size_t size = (size_t)length + 3;
  for (int32_t i = 0; i < length; i++) size += needs_escape(text[i]);
  return size;
}

static size_t write_item(uint8_t *out, const uint8_t *text, int32_t length) {
  if (length < 0) {
    memcpy(out, NULL_ITEM, sizeof NULL_ITEM);
    return sizeof NULL_ITEM;
  }
  size_t size = 0;
  out[size++] = ',';
  out[size++] = '"';
  for (int32_t i = 0; i < length; i++) {
    if (needs_escape(text[i])) out[size++] = '\\';
    out[size++] = text[i];
  }
  out[size++] = '"';
  return size;
}

bool ms_arrays_measure(const char *bytes, size_t size, int32_t width, ms_arrays_column *columns) {
  for (int32_t i = 0; i < width; i++) columns[i] = (ms_arrays_column){0};
  ms_reader reader = ms_reader_of(bytes, size);
  while (reader.at < size) {
    if (!ms_rows_fields(bytes, size, reader.at, width, NULL)) return false;
    ms_read_skip(&reader, ROW_HEADER);
    for (int32_t i = 0; i < width; i++) {
      int32_t length;
      const uint8_t *text = next_field(&reader, &length);
      columns[i].size += item_size(text, length);
      if (length > columns[i].longest) columns[i].longest = length;
    }
  }
  return true;
}

void ms_arrays_write(const char *bytes, size_t size, int32_t width, ms_arrays_column *columns) {
  for (int32_t i = 0; i < width; i++) columns[i].size = 0;
  ms_reader reader = ms_reader_of(bytes, size);
  while (ms_read_skip(&reader, ROW_HEADER)) {
    for (int32_t i = 0; i < width; i++) {
      int32_t length;
      const uint8_t *text = next_field(&reader, &length);
      columns[i].size += write_item(columns[i].data + columns[i].size, text, length);
    }
  }
}
