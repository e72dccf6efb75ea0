/* Takes the data of COPY out of its messages. */
#include "copy.h"

#include "bytes.h"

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
