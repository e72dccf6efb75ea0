/* Bounds-checked big-endian reading and writing. Internal. */
#ifndef MS_BYTES_H
#define MS_BYTES_H

#include <string.h>

#include "api.h"

/* Reading past the end sets `failed` for good and yields zeros, so one check at the end is enough. */
typedef struct {
  const uint8_t *data;
  size_t size, at;
  bool failed;
} ms_reader;

static inline ms_reader ms_reader_of(const void *data, size_t size) {
  return (ms_reader){.data = data, .size = size};
}

static inline bool ms_read_skip(ms_reader *reader, size_t count) {
  if (reader->failed || count > reader->size - reader->at) {
    reader->failed = true;
    return false;
  }
  reader->at += count;
  return true;
}

static inline uint32_t ms_read_integer(ms_reader *reader, size_t width) {
  if (!ms_read_skip(reader, width)) return 0;
  uint32_t value = 0;
  for (size_t i = reader->at - width; i < reader->at; i++) value = value << 8 | reader->data[i];
  return value;
}

/* Skips a NUL-terminated string and returns its length. */
static inline size_t ms_read_string(ms_reader *reader) {
  size_t length = strnlen((const char *)reader->data + reader->at, reader->size - reader->at);
  return ms_read_skip(reader, length + 1) ? length : 0;
}

MS_CHECKED static inline bool ms_read_all(const ms_reader *reader) {
  return !reader->failed && reader->at == reader->size;
}

/* Writing past the capacity sets `failed` for good and writes nothing. */
typedef struct {
  uint8_t *data;
  size_t capacity, size;
  bool failed;
} ms_writer;

static inline ms_writer ms_writer_of(void *data, size_t capacity) {
  return (ms_writer){.data = data, .capacity = capacity};
}

static inline void ms_write_bytes(ms_writer *writer, const void *bytes, size_t count) {
  if (writer->failed || count > writer->capacity - writer->size) {
    writer->failed = true;
    return;
  }
  memcpy(writer->data + writer->size, bytes, count);
  writer->size += count;
}

static inline void ms_write_integer(ms_writer *writer, uint32_t value, size_t width) {
  const uint8_t bytes[4] = {(uint8_t)(value >> 24), (uint8_t)(value >> 16), (uint8_t)(value >> 8), (uint8_t)value};
  ms_write_bytes(writer, bytes + sizeof bytes - width, width);
}

#endif
