/* PostgreSQL's protocol 3.0: writes requests and frames replies, with no I/O. */
#include "wire.h"

#include <string.h>

#include "bytes.h"
#include "rows.h"

enum { HEADER_SIZE = 5, MAX_SHORT_MESSAGE = 30000 };

static ms_writer begin_message(uint8_t *out, size_t capacity, int type) {
  ms_writer writer = ms_writer_of(out, capacity);
  if (type != 0) ms_write_integer(&writer, (uint32_t)type, 1);
  ms_write_integer(&writer, 0, 4);
  return writer;
}

static size_t end_message(const ms_writer *writer, int type) {
  if (writer->failed || writer->size > MS_WIRE_MAX_MESSAGE) return 0;
  size_t length_at = type != 0 ? 1 : 0;
  ms_writer length = ms_writer_of(writer->data + length_at, 4);
  ms_write_integer(&length, (uint32_t)(writer->size - length_at), 4);
  return writer->size;
}

static void write_name(ms_writer *writer, const char *name) {
  ms_write_bytes(writer, name, strlen(name) + 1);
}

size_t ms_wire_frame(uint8_t *out, size_t capacity, int type, const char *body, size_t size) {
  ms_writer writer = begin_message(out, capacity, type);
  ms_write_bytes(&writer, body, size);
  return end_message(&writer, type);
}

size_t ms_wire_parse(uint8_t *out, size_t capacity, const char *statement, const char *sql, size_t sql_size,
                     const uint32_t *types, size_t type_count) {
  if (type_count > MS_WIRE_MAX_PARAMS || memchr(sql, 0, sql_size)) return 0;
  ms_writer writer = begin_message(out, capacity, 'P');
  write_name(&writer, statement);
  ms_write_bytes(&writer, sql, sql_size);
  ms_write_integer(&writer, 0, 1);
  ms_write_integer(&writer, (uint32_t)type_count, 2);
  for (size_t i = 0; i < type_count; i++) ms_write_integer(&writer, types[i], 4);
  return end_message(&writer, 'P');
}

size_t ms_wire_bind(uint8_t *out, size_t capacity, const char *portal, const char *statement,
                    const ms_wire_value *values, size_t count) {
  if (count > MS_WIRE_MAX_PARAMS) return 0;
  ms_writer writer = begin_message(out, capacity, 'B');
  write_name(&writer, portal);
  write_name(&writer, statement);
  ms_write_integer(&writer, 0, 2); /* no format codes: all parameters are text */
  ms_write_integer(&writer, (uint32_t)count, 2);
  for (size_t i = 0; i < count; i++) {
    int32_t length = values[i].length;
    ms_write_integer(&writer, length < 0 ? UINT32_MAX : (uint32_t)length, 4);
    if (length > 0) ms_write_bytes(&writer, values[i].text, (size_t)length);
  }
  ms_write_integer(&writer, 0, 2); /* and so are all results */
  return end_message(&writer, 'B');
}

size_t ms_wire_describe(uint8_t *out, size_t capacity, int kind, const char *name) {
  ms_writer writer = begin_message(out, capacity, 'D');
  ms_write_integer(&writer, (uint32_t)kind, 1);
  write_name(&writer, name);
  return end_message(&writer, 'D');
}

size_t ms_wire_execute(uint8_t *out, size_t capacity, const char *portal, uint32_t row_limit) {
  ms_writer writer = begin_message(out, capacity, 'E');
  write_name(&writer, portal);
  ms_write_integer(&writer, row_limit, 4);
  return end_message(&writer, 'E');
}

/* Tight bounds expose a peer that is not PostgreSQL at once, not after waiting for a gigabyte. */
static bool is_plausible(uint32_t type, uint32_t length) {
  if (length < 4 || type == 0) return false;
  if (strchr("DTtENASd", (int)type)) return length <= INT32_MAX / 2;
  if (strchr("123nsIc", (int)type)) return length == 4;
  if (type == 'Z') return length == 5;
  return strchr("CRKGHWv", (int)type) && length <= MAX_SHORT_MESSAGE;
}

ms_wire_status ms_wire_next(const uint8_t *data, size_t size, int32_t columns, ms_wire_message *message) {
  *message = (ms_wire_message){0};
  while (size - message->size >= HEADER_SIZE && message->size <= MS_WIRE_MAX_MESSAGE) {
    ms_reader reader = ms_reader_of(data + message->size, size - message->size);
    uint32_t type = ms_read_integer(&reader, 1);
    uint32_t length = ms_read_integer(&reader, 4);
    if (message->rows > 0 && type != 'D') break;
    if (!is_plausible(type, length)) return MS_WIRE_MALFORMED;
    if (!ms_read_skip(&reader, length - 4)) break;
    message->type = (int32_t)type;
    message->size += length + 1;
    if (type != 'D') break;
    if (ms_rows_fields((const char *)reader.data, reader.at, 0, columns, NULL) == 0) return MS_WIRE_MALFORMED;
    message->rows++;
  }
  return message->size > 0 ? MS_WIRE_COMPLETE : MS_WIRE_PARTIAL;
}

bool ms_wire_plain_reply(const uint8_t *data, size_t size, int32_t columns, ms_wire_reply *reply) {
  ms_wire_message message;
  uint32_t at = 0;
  if (size > MS_WIRE_MAX_MESSAGE) return false;
  do {
    if (ms_wire_next(data + at, size - at, -1, &message) != MS_WIRE_COMPLETE) return false;
    at += message.size;
  } while (message.type == 't' || message.type == 'T');
  if (message.type != '2' || ms_wire_next(data + at, size - at, columns, &message) != MS_WIRE_COMPLETE) return false;
  *reply = (ms_wire_reply){.rows_start = at};
  if (message.rows > 0) {
    reply->rows_size = message.size;
    reply->rows = message.rows;
    at += message.size;
    if (ms_wire_next(data + at, size - at, -1, &message) != MS_WIRE_COMPLETE) return false;
  }
  if (message.type != 'C' || message.size == HEADER_SIZE || data[at + message.size - 1] != 0) return false;
  reply->tag_size = message.size - HEADER_SIZE - 1;
  return true;
}

uint32_t ms_wire_skip_replies(const uint8_t *data, size_t size, uint32_t count) {
  if (size > MS_WIRE_MAX_MESSAGE) return 0;
  ms_reader reader = ms_reader_of((const char *)data, size);
  while (count > 0) {
    if (size - reader.at < HEADER_SIZE) return 0;
    uint32_t type = ms_read_integer(&reader, 1);
    uint32_t length = ms_read_integer(&reader, 4);
    if (type == 0 || !strchr("123tTnDC", (int)type) || length < 4 || length - 4 > size - reader.at) return 0;
    ms_read_skip(&reader, length - 4);
    if (type == 'C') count--;
  }
  return (uint32_t)reader.at;
}

int32_t ms_wire_columns(const char *body, size_t size, ms_wire_column *out, size_t capacity) {
  ms_reader reader = ms_reader_of(body, size);
  uint32_t count = ms_read_integer(&reader, 2);
  if (count > capacity) return -1;
  for (uint32_t i = 0; i < count; i++) {
    out[i].name_start = (uint32_t)reader.at;
    out[i].name_length = (uint32_t)ms_read_string(&reader);
    ms_read_skip(&reader, 6); /* the table and the column's number in it */
    out[i].type = ms_read_integer(&reader, 4);
    ms_read_skip(&reader, 2); /* the type's size */
    out[i].typmod = (int32_t)ms_read_integer(&reader, 4);
    if (ms_read_integer(&reader, 2) != 0) return -1;
  }
  return ms_read_all(&reader) ? (int32_t)count : -1;
}

int32_t ms_wire_param_types(const char *body, size_t size, uint32_t *out, size_t capacity) {
  ms_reader reader = ms_reader_of(body, size);
  uint32_t count = ms_read_integer(&reader, 2);
  if (count > capacity) return -1;
  for (uint32_t i = 0; i < count; i++) out[i] = ms_read_integer(&reader, 4);
  return ms_read_all(&reader) ? (int32_t)count : -1;
}

double ms_wire_tag_count(const char *tag, size_t size) {
  size_t start = size;
  while (start > 0 && tag[start - 1] >= '0' && tag[start - 1] <= '9') start--;
  if (start == size) return -1;
  double count = 0;
  for (size_t i = start; i < size; i++) count = count * 10 + (tag[i] - '0');
  return count;
}
