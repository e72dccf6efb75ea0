/* Chooses a value's converter, and handles strings, arrays and rows. Numbers and times have files of their own. */
#include "binary.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "binary_scalar.h"
#include "rows.h"

enum { MAX_DIMENSIONS = 6, UUID_BYTES = 16, JSONB_VERSION = 1, ROW_HEADER_SIZE = 7 };

bool ms_write_format(ms_writer *out, const char *format, ...) {
  char text[128];
  va_list arguments;
  va_start(arguments, format);
  int size = vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  if (size > 0 && (size_t)size < sizeof text) ms_write_bytes(out, text, (size_t)size);
  return true;
}

static bool copy(ms_reader *in, ms_writer *out) {
  ms_write_bytes(out, in->data + in->at, in->size - in->at);
  in->at = in->size;
  return true;
}

static bool bool_send(ms_reader *in, ms_writer *out) {
  bool is_true = ms_accept(in, "t");
  ms_write_integer(out, is_true, 1);
  return is_true || ms_accept(in, "f");
}

static bool bool_print(ms_reader *in, ms_writer *out) {
  return ms_write_format(out, "%s", ms_read_integer(in, 1) ? "true" : "false");
}

/* "char" prints zero as nothing, and other bytes outside ASCII as escapes. */
static bool char_send(ms_reader *in, ms_writer *out) {
  ms_write_integer(out, in->size ? ms_read_integer(in, 1) : 0, 1);
  return true;
}

static bool char_print(ms_reader *in, ms_writer *out) {
  return in->size == 1 && ms_peek(in) > 0 && ms_peek(in) < 128 && copy(in, out);
}

static bool jsonb_send(ms_reader *in, ms_writer *out) {
  ms_write_integer(out, JSONB_VERSION, 1);
  return copy(in, out);
}

static bool jsonb_print(ms_reader *in, ms_writer *out) {
  return ms_read_integer(in, 1) == JSONB_VERSION && copy(in, out);
}

static uint32_t read_hex_digit(ms_reader *in) {
  uint32_t digit = ms_read_integer(in, 1);
  if (digit >= '0' && digit <= '9') return digit - '0';
  if (digit < 'a' || digit > 'f') in->failed = true;
  return digit - 'a' + 10;
}

static void send_hex_byte(ms_reader *in, ms_writer *out) {
  uint32_t high = read_hex_digit(in);
  ms_write_integer(out, high << 4 | read_hex_digit(in), 1);
}

static void print_hex_byte(ms_reader *in, ms_writer *out) {
  static const char DIGITS[] = "0123456789abcdef";
  uint32_t byte = ms_read_integer(in, 1);
  ms_write_bytes(out, (const char[]){DIGITS[byte >> 4], DIGITS[byte & 15]}, 2);
}

/* Takes both forms of the setting bytea_output. */
static bool bytea_send(ms_reader *in, ms_writer *out) {
  bool is_hex = ms_accept(in, "\\x");
  while (in->at < in->size && !in->failed) {
    if (is_hex) {
      send_hex_byte(in, out);
      continue;
    }
    uint32_t byte = ms_read_integer(in, 1);
    if (byte == '\\' && !ms_accept(in, "\\")) {
      byte = 0;
      for (int i = 0; i < 3; i++) byte = byte << 3 | read_hex_digit(in);
    }
    ms_write_integer(out, byte, 1);
  }
  return true;
}

static bool bytea_print(ms_reader *in, ms_writer *out) {
  ms_write_bytes(out, "\\x", 2);
  while (in->at < in->size) print_hex_byte(in, out);
  return true;
}

static bool uuid_send(ms_reader *in, ms_writer *out) {
  for (int i = 0; i < UUID_BYTES; i++) {
    ms_accept(in, "-");
    send_hex_byte(in, out);
  }
  return true;
}

static bool uuid_print(ms_reader *in, ms_writer *out) {
  for (int i = 0; i < UUID_BYTES; i++) {
    if (i >= 4 && i <= 10 && i % 2 == 0) ms_write_bytes(out, "-", 1);
    print_hex_byte(in, out);
  }
  return true;
}

typedef struct {
  uint32_t type, array_type;
  ms_converter *send, *print;
} codec;

static const codec CODECS[] = {
    {23, 1007, ms_int4_send, ms_int4_print},
    {20, 1016, ms_int8_send, ms_int8_print},
    {25, 1009, copy, copy},   /* text */
    {1043, 1015, copy, copy}, /* varchar */
    {1184, 1185, ms_timestamptz_send, ms_timestamptz_print},
    {1114, 1115, ms_timestamp_send, ms_timestamp_print},
    {16, 1000, bool_send, bool_print},
    {1700, 1231, ms_numeric_send, ms_numeric_print},
    {2950, 2951, uuid_send, uuid_print},
    {3802, 3807, jsonb_send, jsonb_print},
    {701, 1022, ms_float8_send, ms_float8_print},
    {700, 1021, ms_float4_send, ms_float4_print},
    {21, 1005, ms_int2_send, ms_int2_print},
    {17, 1001, bytea_send, bytea_print},
    {1082, 1182, ms_date_send, ms_date_print},
    {1083, 1183, ms_time_send, ms_time_print},
    {1266, 1270, ms_timetz_send, ms_timetz_print},
    {1186, 1187, ms_interval_send, ms_interval_print},
    {26, 1028, ms_oid_send, ms_oid_print},
    {18, 1002, char_send, char_print},
    {1042, 1014, copy, copy}, /* bpchar */
    {19, 1003, copy, copy},   /* name */
    {114, 199, copy, copy},   /* json */
    {2278, 2278, copy, copy}, /* void, which has no array */
};

static const codec *codec_for(uint32_t type) {
  for (size_t i = 0; i < sizeof CODECS / sizeof *CODECS; i++) {
    if (CODECS[i].type == type || CODECS[i].array_type == type) return &CODECS[i];
  }
  return NULL;
}

bool ms_binary_knows(uint32_t type) {
  return codec_for(type) != NULL;
}

static bool convert(ms_converter *converter, const void *bytes, size_t size, ms_writer *out) {
  ms_reader in = ms_reader_of(bytes, size);
  return converter(&in, out) && ms_read_all(&in);
}

/* Overwrites the four bytes at `at`. */
static void patch(ms_writer *out, size_t at, size_t value) {
  if (out->failed) return;
  ms_writer field = ms_writer_of(out->data + at, 4);
  ms_write_integer(&field, (uint32_t)value, 4);
}

/* In binary, an array is its number of dimensions, whether it has a NULL, its elements' type, the length and the lower
 * bound of each dimension, and then each element after its size. */
typedef struct {
  const codec *element;
  int dimensions;
  int64_t lengths[MAX_DIMENSIONS], lower[MAX_DIMENSIONS];
  bool has_null;
  uint8_t *unescaped; /* has room for any element */
} array;

static bool element_send(array *shape, ms_reader *in, ms_writer *out) {
  size_t size = 0, start = out->size;
  bool is_quoted = ms_accept(in, "\"");
  while (is_quoted ? !ms_accept(in, "\"") : ms_peek(in) != ',' && ms_peek(in) != '}') {
    ms_accept(in, "\\");
    if (in->at == in->size) return false;
    shape->unescaped[size++] = in->data[in->at++];
  }
  ms_write_integer(out, UINT32_MAX, 4);
  if (!is_quoted && size == 4 && memcmp(shape->unescaped, "NULL", 4) == 0) {
    shape->has_null = true;
    return true;
  }
  if (!convert(shape->element->send, shape->unescaped, size, out)) return false;
  patch(out, start, out->size - start - 4);
  return true;
}

static bool dimension_send(array *shape, int depth, ms_reader *in, ms_writer *out) {
  if (depth == shape->dimensions) return element_send(shape, in, out);
  if (!ms_accept(in, "{")) return false;
  shape->lengths[depth] = 0;
  do {
    if (!dimension_send(shape, depth + 1, in, out)) return false;
    shape->lengths[depth]++;
  } while (ms_accept(in, ","));
  return ms_accept(in, "}");
}

/* Reads "[0:1][-2:5]=", which is there unless all lower bounds are 1. */
static void read_bounds(array *shape, ms_reader *in) {
  for (int i = 0; i < MAX_DIMENSIONS; i++) {
    shape->lower[i] = 1;
    if (!ms_accept(in, "[")) continue;
    int64_t sign = ms_accept(in, "-") ? -1 : 1;
    shape->lower[i] = sign * (int64_t)ms_read_digits(in, (uint64_t)INT32_MAX + 1);
    while (in->at < in->size && !ms_accept(in, "]")) in->at++;
  }
  ms_accept(in, "=");
}

static bool array_send(const codec *element, const void *text, size_t size, ms_writer *out) {
  ms_reader in = ms_reader_of(text, size);
  array shape = {.element = element};
  read_bounds(&shape, &in);
  bool is_empty = ms_accept(&in, "{}");
  for (ms_reader ahead = in; ms_accept(&ahead, "{");) shape.dimensions++;
  if (shape.dimensions > MAX_DIMENSIONS || is_empty != (shape.dimensions == 0)) return false;
  size_t start = out->size;
  ms_write_integer(out, (uint32_t)shape.dimensions, 4);
  ms_write_integer(out, 0, 4);
  ms_write_integer(out, element->type, 4);
  if (is_empty) return ms_read_all(&in);
  for (int i = 0; i < shape.dimensions; i++) ms_write_64(out, (uint32_t)shape.lower[i]);
  shape.unescaped = malloc(size + 1);
  bool is_read = shape.unescaped && dimension_send(&shape, 0, &in, out) && ms_read_all(&in);
  free(shape.unescaped);
  patch(out, start + 4, shape.has_null);
  for (int i = 0; i < shape.dimensions; i++) patch(out, start + 12 + 8 * (size_t)i, (size_t)shape.lengths[i]);
  return is_read;
}

/* Puts a backslash before each quote and backslash that was written since `start`. */
static void escape_since(ms_writer *out, size_t start) {
  size_t from = out->size;
  for (size_t i = start; i < from; i++) {
    if (out->data[i] == '"' || out->data[i] == '\\') ms_write_integer(out, 0, 1);
  }
  for (size_t to = out->size; !out->failed && to > from;) {
    uint8_t byte = out->data[--from];
    out->data[--to] = byte;
    if (byte == '"' || byte == '\\') out->data[--to] = '\\';
  }
}

static bool element_print(const array *shape, ms_reader *in, ms_writer *out) {
  uint32_t size = ms_read_integer(in, 4);
  if (size == UINT32_MAX) return ms_write_format(out, "NULL");
  if (!ms_read_skip(in, size)) return false;
  ms_write_bytes(out, "\"", 1);
  size_t start = out->size;
  if (!convert(shape->element->print, in->data + in->at - size, size, out)) return false;
  escape_since(out, start);
  ms_write_bytes(out, "\"", 1);
  return true;
}

static bool dimension_print(const array *shape, int depth, ms_reader *in, ms_writer *out) {
  if (depth == shape->dimensions) return element_print(shape, in, out);
  for (int64_t i = 0; i < shape->lengths[depth]; i++) {
    ms_write_bytes(out, i == 0 ? "{" : ",", 1);
    if (!dimension_print(shape, depth + 1, in, out)) return false;
  }
  ms_write_bytes(out, "}", 1);
  return true;
}

static bool array_print(const codec *element, const void *bytes, size_t size, ms_writer *out) {
  ms_reader in = ms_reader_of(bytes, size);
  uint32_t dimensions = ms_read_integer(&in, 4), flags = ms_read_integer(&in, 4);
  if (dimensions > MAX_DIMENSIONS || flags > 1 || ms_read_integer(&in, 4) != element->type) return false;
  array shape = {.element = element, .dimensions = (int)dimensions};
  bool is_empty = dimensions == 0, has_bounds = false;
  for (int i = 0; i < shape.dimensions; i++) {
    shape.lengths[i] = (int32_t)ms_read_integer(&in, 4);
    shape.lower[i] = (int32_t)ms_read_integer(&in, 4);
    if (shape.lengths[i] < 0) return false;
    is_empty = is_empty || shape.lengths[i] == 0;
    has_bounds = has_bounds || shape.lower[i] != 1;
  }
  if (is_empty) return ms_write_format(out, "{}") && ms_read_all(&in);
  for (int i = 0; has_bounds && i < shape.dimensions; i++) {
    ms_write_format(out, "[%lld:%lld]%s", (long long)shape.lower[i], (long long)(shape.lower[i] + shape.lengths[i] - 1),
                    i + 1 == shape.dimensions ? "=" : "");
  }
  return dimension_print(&shape, 0, &in, out) && ms_read_all(&in);
}

static bool value_send(uint32_t type, const void *text, size_t size, ms_writer *out) {
  const codec *found = codec_for(type);
  return found && (found->type == type ? convert(found->send, text, size, out) : array_send(found, text, size, out));
}

static ms_writer writer_of(uint8_t *out, size_t room) {
  return ms_writer_of(out, room < INT32_MAX ? room : INT32_MAX);
}

static int32_t outcome(bool is_converted, const ms_writer *out) {
  if (!is_converted) return MS_BINARY_DECLINED;
  return out->failed ? MS_BINARY_NO_ROOM : (int32_t)out->size;
}

int32_t ms_binary_from_text(uint32_t type, const char *text, size_t size, uint8_t *out, size_t room) {
  ms_writer writer = writer_of(out, room);
  return outcome(value_send(type, text, size, &writer), &writer);
}

int32_t ms_binary_to_text(uint32_t type, const char *bytes, size_t size, uint8_t *out, size_t room) {
  const codec *found = codec_for(type);
  if (!found) return MS_BINARY_DECLINED;
  ms_writer writer = writer_of(out, room);
  return outcome(found->type == type ? convert(found->print, bytes, size, &writer)
                                     : array_print(found, bytes, size, &writer),
                 &writer);
}

int32_t ms_binary_rows(const char *bytes, size_t size, int32_t width, const uint32_t *types, uint8_t *out, size_t room,
                       int32_t *column) {
  ms_reader in = ms_reader_of(bytes, size);
  ms_writer writer = writer_of(out, room);
  while (in.at < size && !writer.failed) {
    *column = -1;
    if (ms_rows_fields(bytes, size, in.at, width, NULL) == 0) return MS_BINARY_DECLINED;
    size_t row = writer.size;
    ms_write_bytes(&writer, bytes + in.at, ROW_HEADER_SIZE);
    ms_read_skip(&in, ROW_HEADER_SIZE);
    for (*column = 0; *column < width; ++*column) {
      uint32_t length = ms_read_integer(&in, 4);
      size_t field = writer.size;
      ms_write_integer(&writer, length, 4);
      if (length == UINT32_MAX) continue;
      if (types[*column] == 0) {
        ms_write_bytes(&writer, bytes + in.at, length);
      } else if (!value_send(types[*column], bytes + in.at, length, &writer)) {
        return MS_BINARY_DECLINED;
      }
      ms_read_skip(&in, length);
      patch(&writer, field, writer.size - field - 4);
    }
    patch(&writer, row + 1, writer.size - row - 1);
  }
  return outcome(true, &writer);
}
