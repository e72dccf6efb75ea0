/* Splits the input of COPY FROM into rows and fields, and deals the rows out. It follows PostgreSQL's copyfromparse.c.
 */
#include "split.h"

#include "bytes.h"
#include "key.h"

enum { ENDS_IN_NEWLINE = 1, ENDS_IN_RETURN, ENDS_IN_BOTH };
enum { BINARY_TRAILER = 0xFFFF, LONGEST_INTEGER = 64 };

static const char SIGNATURE[] = "PGCOPY\n\377\r\n"; /* its NUL is part of it */

/* The functions that take a row return the bytes that they used: 0 if it is not whole yet, or is faulty. */
static uint32_t fail(ms_split *split, ms_split_fault fault) {
  split->fault = fault;
  return 0;
}

static bool ends_line(uint8_t byte) {
  return byte == '\n' || byte == '\r';
}

/* In both of these, the result is the place of the line's end, or `size` if there is none. */
static uint32_t text_line_end(ms_split *split, const uint8_t *data, uint32_t size) {
  const uint8_t *end = split->line_end == ENDS_IN_NEWLINE ? memchr(data, '\n', size) : NULL;
  size_t length = end ? (size_t)(end - data) : 0;
  if (end && !memchr(data, '\\', length) && !memchr(data, '\r', length)) return (uint32_t)length;
  for (uint32_t at = 0; at < size; at++) {
    if (ends_line(data[at])) return at;
    if (data[at] != '\\' || at + 1 == size) continue;
    at++;
    if (data[at] == '.' && (at > 1 || (at + 1 < size && !ends_line(data[at + 1]))))
      return fail(split, MS_SPLIT_BAD_MARKER);
  }
  return size;
}

static bool is_csv_escape(const ms_split *split, const uint8_t *data, uint32_t at, uint32_t size) {
  return data[at] == split->escape && at + 1 < size && (data[at + 1] == split->escape || data[at + 1] == split->quote);
}

/* `at` is an opening quote. Returns the place of the closing one, or `size`. */
static uint32_t closing_quote(const ms_split *split, const uint8_t *data, uint32_t at, uint32_t size) {
  for (at++; at < size; at++) {
    if (is_csv_escape(split, data, at, size)) {
      at++;
    } else if (data[at] == split->quote) {
      break;
    }
  }
  return at;
}

static uint32_t csv_line_end(ms_split *split, const uint8_t *data, uint32_t size, bool is_last, uint32_t *breaks) {
  for (uint32_t at = 0; at < size; at++) {
    if (ends_line(data[at])) return at;
    if (data[at] != split->quote) continue;
    uint32_t closing = closing_quote(split, data, at, size);
    if (closing == size) return is_last ? fail(split, MS_SPLIT_OPEN_QUOTE) : size;
    for (; at < closing; at++) *breaks += data[at] == '\n';
  }
  return size;
}

static uint32_t take_line_end(ms_split *split, const uint8_t *data, uint32_t size, bool is_last) {
  uint8_t found = ENDS_IN_NEWLINE;
  if (data[0] == '\r') {
    if (size == 1 && !is_last) return 0;
    found = size > 1 && data[1] == '\n' && split->line_end != ENDS_IN_RETURN ? ENDS_IN_BOTH : ENDS_IN_RETURN;
  }
  if (split->line_end && split->line_end != found)
    return fail(split, found == ENDS_IN_NEWLINE ? MS_SPLIT_STRAY_NEWLINE : MS_SPLIT_STRAY_RETURN);
  split->line_end = found;
  return found == ENDS_IN_BOTH ? 2 : 1;
}

static uint32_t take_line(ms_split *split, const uint8_t *data, uint32_t size, bool is_last, ms_split_row *row) {
  row->length = split->format == MS_SPLIT_CSV ? csv_line_end(split, data, size, is_last, &row->breaks)
                                              : text_line_end(split, data, size);
  if (split->fault || (row->length == size && !is_last)) return 0;
  uint32_t ending = row->length < size ? take_line_end(split, data + row->length, size - row->length, is_last) : 0;
  if (row->length < size && !ending) return 0;
  split->has_ended = row->length == 2 && data[0] == '\\' && data[1] == '.';
  /* A last line may end in a backslash, which a server drops. Left in, it would escape the newline that we add. */
  if (split->format == MS_SPLIT_TEXT && !ending) {
    uint32_t backslashes = 0;
    while (backslashes < size && data[size - 1 - backslashes] == '\\') backslashes++;
    row->length -= backslashes % 2;
    return size;
  }
  return row->length + ending;
}

static uint32_t take_binary_header(ms_split *split, const uint8_t *data, uint32_t size, bool is_last) {
  ms_reader reader = ms_reader_of(data, size);
  ms_read_skip(&reader, sizeof SIGNATURE);
  uint32_t flags = ms_read_integer(&reader, 4), extension = ms_read_integer(&reader, 4);
  if (!reader.failed && (memcmp(data, SIGNATURE, sizeof SIGNATURE) != 0 || flags >> 16 || extension > INT32_MAX))
    return fail(split, MS_SPLIT_BAD_HEADER);
  if (!ms_read_skip(&reader, extension)) return is_last ? fail(split, MS_SPLIT_BAD_HEADER) : 0;
  split->has_begun = true;
  return (uint32_t)reader.at;
}

static uint32_t take_binary_row(ms_split *split, const uint8_t *data, uint32_t size, bool is_last, ms_split_row *row) {
  ms_reader reader = ms_reader_of(data, size);
  uint32_t count = ms_read_integer(&reader, 2);
  split->has_ended = count == BINARY_TRAILER;
  for (uint32_t i = 0; i < count && !split->has_ended && !reader.failed; i++) {
    int32_t length = (int32_t)ms_read_integer(&reader, 4);
    if (length < -1) return fail(split, MS_SPLIT_BAD_SIZE);
    if (length > 0) ms_read_skip(&reader, (size_t)length);
  }
  if (reader.failed) return is_last ? fail(split, MS_SPLIT_CUT_SHORT) : 0;
  return row->length = (uint32_t)reader.at;
}

uint32_t ms_split_scan(ms_split *split, const uint8_t *data, uint32_t size, bool is_last, ms_split_row *rows,
                       uint32_t capacity) {
  bool is_binary = split->format == MS_SPLIT_BINARY;
  uint32_t count = 0;
  split->taken = is_binary && !split->has_begun ? take_binary_header(split, data, size, is_last) : 0;
  if (is_binary && !split->has_begun) return 0;
  while (count < capacity && split->taken < size && !split->has_ended && !split->fault) {
    ms_split_row row = {.start = split->taken};
    uint32_t used = (is_binary ? take_binary_row : take_line)(split, data + row.start, size - row.start, is_last, &row);
    if (!used) break;
    split->taken += used;
    row.line = split->line += 1 + row.breaks;
    if (!split->has_ended) rows[count++] = row;
  }
  return count;
}

static uint32_t binary_fields(const uint8_t *data, uint32_t size, ms_split_field *fields, uint32_t capacity) {
  ms_reader reader = ms_reader_of(data, size);
  uint32_t count = 0;
  for (uint32_t all = ms_read_integer(&reader, 2); count < all && count < capacity; count++) {
    int32_t length = (int32_t)ms_read_integer(&reader, 4);
    fields[count] = (ms_split_field){.start = (uint32_t)reader.at, .length = length};
    if (length > 0) ms_read_skip(&reader, (size_t)length);
  }
  return count;
}

static uint32_t field_end(const ms_split *split, const uint8_t *data, uint32_t at, uint32_t size) {
  bool is_text = split->format == MS_SPLIT_TEXT;
  uint8_t delimiter = split->delimiter, special = is_text ? '\\' : split->quote;
  for (;; at++) {
    while (at < size && data[at] != delimiter && data[at] != special) at++;
    if (at >= size) return size;
    if (data[at] == delimiter) return at;
    at = is_text ? at + 1 : closing_quote(split, data, at, size);
  }
}

uint32_t ms_split_fields(const ms_split *split, const uint8_t *data, const ms_split_row *row, ms_split_field *fields,
                         uint32_t capacity) {
  data += row->start;
  if (split->format == MS_SPLIT_BINARY) return binary_fields(data, row->length, fields, capacity);
  uint32_t count = 0;
  for (uint32_t at = 0; count < capacity && at <= row->length; count++) {
    uint32_t end = field_end(split, data, at, row->length);
    fields[count] = (ms_split_field){.start = at, .length = (int32_t)(end - at)};
    at = end + 1;
  }
  return count;
}

static int digit_value(uint8_t byte) {
  if (byte >= '0' && byte <= '9') return byte - '0';
  byte |= 0x20;
  return byte >= 'a' && byte <= 'f' ? byte - 'a' + 10 : 16;
}

static uint8_t take_digits(const uint8_t *data, uint32_t *at, uint32_t size, int base, int most) {
  int value = 0;
  for (; most > 0 && *at < size && digit_value(data[*at]) < base; most--)
    value = value * base + digit_value(data[(*at)++]);
  return (uint8_t)value;
}

/* `at` is just past the backslash. */
static uint8_t take_escape(const uint8_t *data, uint32_t *at, uint32_t size) {
  static const uint8_t NAMED[256] = {
      ['b'] = '\b', ['f'] = '\f', ['n'] = '\n', ['r'] = '\r', ['t'] = '\t', ['v'] = '\v'};
  if (digit_value(data[*at]) < 8) return take_digits(data, at, size, 8, 3);
  uint8_t byte = data[(*at)++];
  if (byte == 'x' && *at < size && digit_value(data[*at]) < 16) return take_digits(data, at, size, 16, 2);
  return NAMED[byte] ? NAMED[byte] : byte;
}

static int32_t text_value(const uint8_t *data, uint32_t size, uint8_t *out) {
  int32_t length = 0;
  for (uint32_t at = 0; at < size;) {
    uint8_t byte = data[at++];
    out[length++] = byte == '\\' && at < size ? take_escape(data, &at, size) : byte;
  }
  return length;
}

static int32_t csv_value(const ms_split *split, const uint8_t *data, uint32_t size, uint8_t *out) {
  int32_t length = 0;
  bool is_quoted = false;
  for (uint32_t at = 0; at < size; at++) {
    if (is_quoted && is_csv_escape(split, data, at, size)) {
      out[length++] = data[++at];
    } else if (data[at] == split->quote) {
      is_quoted = !is_quoted;
    } else {
      out[length++] = data[at];
    }
  }
  return length;
}

int32_t ms_split_value(const ms_split *split, const uint8_t *data, const ms_split_row *row, const ms_split_field *field,
                       uint8_t *out) {
  if (field->length < 0) return -1;
  uint32_t size = (uint32_t)field->length;
  data += row->start + field->start;
  if (split->format == MS_SPLIT_BINARY) {
    memcpy(out, data, size);
    return field->length;
  }
  if (size == split->null_length && memcmp(data, split->null, size) == 0) return -1;
  return split->format == MS_SPLIT_CSV ? csv_value(split, data, size, out) : text_value(data, size, out);
}

static bool read_binary_integer(const uint8_t *bytes, int32_t length, int64_t *out) {
  if (length != 2 && length != 4 && length != 8) return false;
  uint64_t value = bytes[0] & 0x80 ? UINT64_MAX : 0;
  for (int32_t i = 0; i < length; i++) value = value << 8 | bytes[i];
  *out = (int64_t)value;
  return true;
}

void ms_split_integers(const ms_split *split, const uint8_t *data, const ms_split_row *rows, uint32_t count,
                       ms_split_field *fields, uint32_t column, int64_t *values, bool *is_integer) {
  uint8_t bytes[LONGEST_INTEGER] = {0};
  const ms_split_field *field = &fields[column - 1];
  for (uint32_t i = 0; i < count; i++) {
    bool fits = ms_split_fields(split, data, &rows[i], fields, column) == column && field->length <= LONGEST_INTEGER;
    int32_t length = fits ? ms_split_value(split, data, &rows[i], field, bytes) : -1;
    is_integer[i] = length > 0 && (split->format == MS_SPLIT_BINARY
                                       ? read_binary_integer(bytes, length, &values[i])
                                       : ms_key_read_integer((const char *)bytes, (size_t)length, &values[i]));
  }
}

void ms_split_contains(const ms_split *split, const uint8_t *data, const ms_split_row *rows, uint32_t count,
                       ms_split_field *fields, uint32_t column, const char *letters, bool *found) {
  bool is_wanted[256] = {false};
  for (; *letters; letters++) is_wanted[(uint8_t)*letters] = true;
  const ms_split_field *field = &fields[column - 1];
  for (uint32_t i = 0; i < count; i++) {
    int32_t length = ms_split_fields(split, data, &rows[i], fields, column) == column ? field->length : 0;
    found[i] = false;
    for (int32_t n = 0; n < length; n++) found[i] |= is_wanted[data[rows[i].start + field->start + (uint32_t)n]];
  }
}

void ms_split_drop_fields(const ms_split *split, const uint8_t *data, ms_split_row *rows, uint32_t count,
                          uint32_t columns) {
  for (ms_split_row *row = rows; row < rows + count; row++) {
    uint32_t at = 0;
    for (uint32_t n = 0; n < columns && at < row->length; n++) {
      at = field_end(split, data + row->start, at, row->length);
      at += at < row->length;
    }
    row->start += at;
    row->length -= at;
  }
}

void ms_split_deal(const ms_split *split, const uint8_t *data, const ms_split_row *rows, uint32_t count,
                   const int32_t *targets, ms_split_bucket *buckets) {
  uint32_t ending = split->format != MS_SPLIT_BINARY;
  for (uint32_t i = 0; i < count; i++) {
    const ms_split_row *row = &rows[i];
    ms_split_bucket *bucket = &buckets[targets[i]];
    if (bucket->data) {
      memcpy(bucket->data + bucket->size, data + row->start, row->length);
      if (ending) bucket->data[bucket->size + row->length] = '\n';
      for (uint32_t n = 0; n <= row->breaks; n++) bucket->lines[bucket->line_count + n] = row->line;
    }
    bucket->size += row->length + ending;
    bucket->line_count += 1 + row->breaks;
  }
}
