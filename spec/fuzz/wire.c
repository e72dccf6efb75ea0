/* Fuzzes all that reads a server's bytes: framing, descriptions, rows, array literals and the ordered merge.
 * The first byte chooses the width and the sort; the rest is read as messages, and then as lines of fields. */
#include "bytes.h"
#include "fuzz.h"

enum { HEADER = 5, MAX_WIDTH = 4, INPUTS = 3, CAPACITY = 8 };

static void read_fields(const char *rows, size_t size, int32_t width) {
  ms_rows_field fields[MAX_WIDTH];
  for (size_t at = 0; at < size;) {
    at = ms_rows_fields(rows, size, at, width, fields);
    REQUIRE(at > 0);
    for (int32_t i = 0; i < width; i++) ms_rows_short_integer(rows, fields, i);
  }
  uint8_t *projected = allocate(size);
  REQUIRE(ms_rows_project(rows, size, width, width, projected) == size && memcmp(projected, rows, size) == 0);
  REQUIRE(ms_rows_project(rows, size, width, width / 2, projected) > 0);
  free(projected);
}

static void write_arrays(const char *rows, size_t size, int32_t width) {
  ms_arrays_column columns[MAX_WIDTH];
  size_t measured[MAX_WIDTH];
  REQUIRE(ms_arrays_measure(rows, size, width, columns));
  for (int32_t i = 0; i < width; i++) columns[i].data = allocate(measured[i] = columns[i].size);
  ms_arrays_write(rows, size, width, columns);
  for (int32_t i = 0; i < width; i++) {
    REQUIRE(columns[i].size == measured[i]);
    free(columns[i].data);
  }
}

static void write_copy_text(const char *rows, size_t size, int32_t width) {
  int32_t longest[MAX_WIDTH] = {0};
  ms_copy_out_format format = {
      .null_text = "\\N", .null_size = 2, .longest = longest, .width = width, .delimiter = '\t'};
  uint8_t *out = allocate(2 * size);
  REQUIRE(ms_copy_out_lines(&format, rows, size, out) > 0);
  free(out);
}

static void merge_copies(const char *rows, size_t size, int32_t width, uint8_t choice) {
  ms_merge_key key = {.kind = choice >> 2 & 3, .descending = choice & 16, .nulls_first = choice & 32};
  ms_merge_input inputs[INPUTS];
  ms_sort_value values[INPUTS];
  int32_t heap[INPUTS];
  ms_merge merge = {.keys = &key, .inputs = inputs, .values = values, .heap = heap, .columns = width, .key_count = 1};
  uint8_t *out = allocate(size);
  size_t written = 0;
  bool readable = true;
  for (int32_t i = 0; readable && i < INPUTS; i++) readable = ms_merge_feed(&merge, i, rows, size);
  while (readable && merge.heap_size > 0) {
    readable = ms_merge_fill(&merge, out, size);
    written += merge.size;
  }
  REQUIRE(!readable || written == size * INPUTS);
  free(out);
}

static void read_messages(const uint8_t *data, size_t size, uint8_t choice) {
  int32_t width = choice % MAX_WIDTH;
  ms_wire_reply reply;
  if (ms_wire_skip_replies(data, size, 2) > size) __builtin_trap();
  if (ms_wire_plain_reply(data, size, width, &reply)) {
    REQUIRE(reply.rows_start + reply.rows_size + HEADER + reply.tag_size < size);
  }
  uint8_t joined[CAPACITY];
  ms_copy_run run;
  ms_copy_unframe(data, size, joined, CAPACITY, &run);
  REQUIRE(run.taken <= size && run.written <= CAPACITY);
  ms_wire_message message;
  for (size_t at = 0; ms_wire_next(data + at, size - at, width, &message) == MS_WIRE_COMPLETE; at += message.size) {
    REQUIRE(message.size >= HEADER && message.size <= size - at);
    char *bytes = memcpy(allocate(message.size), data + at, message.size);
    ms_wire_column columns[CAPACITY];
    uint32_t types[CAPACITY];
    int32_t count = ms_wire_columns(bytes + HEADER, message.size - HEADER, columns, CAPACITY);
    for (int32_t i = 0; i < count; i++) REQUIRE(columns[i].name_start + columns[i].name_length < message.size - HEADER);
    REQUIRE(ms_wire_param_types(bytes + HEADER, message.size - HEADER, types, CAPACITY) <= CAPACITY);
    ms_wire_tag_count(bytes + HEADER, message.size - HEADER);
    if (message.rows > 0) {
      read_fields(bytes, message.size, width);
      write_arrays(bytes, message.size, width);
      write_copy_text(bytes, message.size, width);
      merge_copies(bytes, message.size, width, choice);
    }
    free(bytes);
  }
}

/* Mutation seldom keeps two nested lengths right, so values reach the sort's readers as rows made here. */
static void read_lines_as_rows(const uint8_t *data, size_t size, uint8_t choice) {
  enum { ROW_OVERHEAD = 11 };
  size_t capacity = (size + 1) * (ROW_OVERHEAD + 1);
  ms_writer writer = ms_writer_of(allocate(capacity), capacity);
  for (size_t at = 0, length; at < size; at += length + 1) {
    const uint8_t *line_end = memchr(data + at, '\n', size - at);
    length = line_end ? (size_t)(line_end - data) - at : size - at;
    ms_write_integer(&writer, 'D', 1);
    ms_write_integer(&writer, (uint32_t)length + ROW_OVERHEAD - 1, 4);
    ms_write_integer(&writer, 1, 2);
    ms_write_integer(&writer, length ? (uint32_t)length : UINT32_MAX, 4);
    ms_write_bytes(&writer, data + at, length);
  }
  read_messages(writer.data, writer.size, choice - choice % MAX_WIDTH + 1);
  free(writer.data);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (size == 0) return 0;
  read_messages(data + 1, size - 1, data[0]);
  read_lines_as_rows(data + 1, size - 1, data[0]);
  return 0;
}
