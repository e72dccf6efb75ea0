/* Reads JSON and the text of arrays into flat lists of nodes, from which Lua builds tables, and quotes JSON strings. */
#include "values.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lex.h"
#include "utf8.h"

/* Lua's tostring and cjson print 14 digits. A double keeps any 15, and some of up to 17. */
enum { PRINTED_DIGITS = 14, KEPT_DIGITS = 15, MOST_DIGITS = 17, LONGEST_NUMBER = 400 };

/* Resolving escapes never lengthens a text, so `values->text` is as large as the input and needs no checks. */
typedef struct {
  ms_values *values;
  const char *begin, *at, *end;
  int32_t written;
  int32_t open; /* the index of the innermost unfinished array or object, or -1 */
  bool lacks_memory;
} parser;

static bool begin(parser *p, ms_values *values, const char *text, size_t size) {
  *p = (parser){.values = values, .begin = text, .at = text, .end = text + size, .open = -1};
  values->count = 0;
  p->lacks_memory = size >= INT32_MAX || !ms_scratch_reserve(&values->text_memory, size + 1);
  values->text = values->text_memory.data;
  return !p->lacks_memory;
}

static bool conclude(parser *p, bool ok) {
  p->values->failed_at = p->lacks_memory ? -1 : (int32_t)(p->at - p->begin);
  return ok && p->at == p->end;
}

static char peek(const parser *p) {
  return (char)(p->at < p->end ? *p->at : '\0');
}

static bool accept(parser *p, char wanted) {
  if (p->at == p->end || *p->at != wanted) return false;
  p->at++;
  return true;
}

static bool accept_word(parser *p, const char *word) {
  size_t size = strlen(word);
  if ((size_t)(p->end - p->at) < size || memcmp(p->at, word, size) != 0) return false;
  p->at += size;
  return true;
}

/* The node is valid until the next one is added. */
static ms_value_node *add_node(parser *p) {
  ms_values *values = p->values;
  p->lacks_memory = !ms_scratch_reserve(&values->node_memory, ((size_t)values->count + 1) * sizeof(ms_value_node));
  if (p->lacks_memory) return NULL;
  values->nodes = values->node_memory.data;
  ms_value_node *node = &values->nodes[values->count++];
  *node = (ms_value_node){.depth = 1, .parent = p->open, .position = 1};
  if (p->open >= 0) {
    ms_value_node *parent = &values->nodes[p->open];
    parent->size++;
    node->depth = parent->depth + 1;
    node->position = parent->kind == MS_VALUE_ARRAY ? parent->size : 0;
  }
  return node;
}

static void open_node(parser *p, ms_value_node *node, ms_value_kind kind) {
  node->kind = (int32_t)kind;
  p->open = p->values->count - 1;
}

static void close_node(parser *p) {
  p->open = p->values->nodes[p->open].parent;
}

/* Gives the node the input from `start` to here as its text, and a NUL after it until more is written. */
static const char *keep_text(parser *p, ms_value_node *node, const char *start) {
  char *kept = p->values->text + p->written;
  node->start = p->written;
  node->size = (int32_t)(p->at - start);
  memcpy(kept, start, (size_t)node->size);
  kept[node->size] = '\0';
  p->written += node->size;
  return kept;
}

static bool is_digit(char byte) {
  return byte >= '0' && byte <= '9';
}

static bool skip_digits(parser *p) {
  const char *start = p->at;
  while (is_digit(peek(p))) p->at++;
  return p->at > start;
}

static bool read_short_integer(const char *at, const char *end, double *number) {
  bool negative = at < end && *at == '-';
  at += negative;
  if (at == end || end - at > PRINTED_DIGITS) return false;
  int64_t magnitude = 0;
  for (; at < end; at++) {
    if (!is_digit(*at)) return false;
    magnitude = magnitude * 10 + (*at - '0');
  }
  *number = negative ? -(double)magnitude : (double)magnitude;
  return true;
}

/* Copies a number's digits without the zeros at either end: "-0.0120e5" gives "12". */
static int significant_digits(const char *number, char *digits) {
  int count = 0;
  for (; *number && *number != 'e' && *number != 'E'; number++) {
    if (is_digit(*number) && (count > 0 || *number != '0')) digits[count++] = *number;
  }
  while (count > 0 && digits[count - 1] == '0') count--;
  digits[count] = '\0';
  return count;
}

/* Whether the shortest text of the double, which is what we would write back, is the same number as `text`. */
static bool read_exactly(const char *text, int32_t size, double *number) {
  if (size > LONGEST_NUMBER) return false;
  char given[LONGEST_NUMBER + 1], printed[32], shortest[32];
  int count = significant_digits(text, given);
  *number = strtod(text, NULL);
  if (count == 0) return true;
  if (count > MOST_DIGITS || !isnormal(*number) || fabs(*number) >= 1e14) return false;
  if (count <= KEPT_DIGITS) return true;
  for (int digits = KEPT_DIGITS; digits <= MOST_DIGITS; digits++) {
    (void)snprintf(printed, sizeof printed, "%.*e", digits - 1, *number);
    if (strtod(printed, NULL) == *number) break;
  }
  significant_digits(printed, shortest);
  return strcmp(given, shortest) == 0;
}

static bool read_json_number(parser *p, ms_value_node *node) {
  const char *start = p->at;
  accept(p, '-');
  if (!accept(p, '0') && !skip_digits(p)) return false;
  if (accept(p, '.') && !skip_digits(p)) return false;
  if (accept(p, 'e') || accept(p, 'E')) {
    if (!accept(p, '+')) accept(p, '-');
    if (!skip_digits(p)) return false;
  }
  node->kind = MS_VALUE_NUMBER;
  if (read_short_integer(start, p->at, &node->number)) return true;
  const char *text = keep_text(p, node, start);
  if (!read_exactly(text, node->size, &node->number)) node->kind = MS_VALUE_LONG_NUMBER;
  return true;
}

static bool read_code_unit(parser *p, uint32_t *code) {
  *code = 0;
  for (int i = 0; i < 4; i++, p->at++) {
    char letter = (char)(peek(p) | 0x20);
    if (!is_digit(peek(p)) && (letter < 'a' || letter > 'f')) return false;
    *code = *code << 4 | (uint32_t)(is_digit(letter) ? letter - '0' : letter - 'a' + 10);
  }
  return true;
}

/* Reads what follows a backslash. Half of a surrogate pair is no character, and fails. */
static bool read_json_escape(parser *p, uint32_t *code) {
  static const char LETTERS[] = "\"\\/bfnrt", MEANINGS[] = "\"\\/\b\f\n\r\t";
  for (size_t i = 0; LETTERS[i]; i++) {
    *code = (uint8_t)MEANINGS[i];
    if (accept(p, LETTERS[i])) return true;
  }
  if (!accept(p, 'u') || !read_code_unit(p, code)) return false;
  if (*code < 0xD800 || *code > 0xDFFF) return true;
  uint32_t low;
  if (*code > 0xDBFF || !accept_word(p, "\\u") || !read_code_unit(p, &low)) return false;
  *code = 0x10000 + ((*code & 0x3FF) << 10) + (low & 0x3FF);
  return low >= 0xDC00 && low <= 0xDFFF;
}

static bool read_json_string(parser *p, int32_t *start, int32_t *size) {
  if (!accept(p, '"')) return false;
  char *first = p->values->text + p->written, *out = first;
  for (;;) {
    const char *at = p->at, *end = p->end;
    while (at < end && (uint8_t)*at >= ' ' && *at != '"' && *at != '\\') *out++ = *at++;
    p->at = at;
    if (accept(p, '"')) break;
    uint32_t code;
    if (!accept(p, '\\') || !read_json_escape(p, &code)) return false;
    out += ms_utf8_write(code, out);
  }
  *start = p->written;
  *size = (int32_t)(out - first);
  p->written += *size;
  return true;
}

static void skip_space(parser *p) {
  while (p->at < p->end && (*p->at == ' ' || *p->at == '\n' || *p->at == '\t' || *p->at == '\r')) p->at++;
}

static bool read_json_scalar(parser *p, ms_value_node *node) {
  switch (peek(p)) {
  case '"': node->kind = MS_VALUE_STRING; return read_json_string(p, &node->start, &node->size);
  case 't': node->kind = MS_VALUE_TRUE; return accept_word(p, "true");
  case 'f': node->kind = MS_VALUE_FALSE; return accept_word(p, "false");
  case 'n': node->kind = MS_VALUE_NULL; return accept_word(p, "null");
  default: return read_json_number(p, node);
  }
}

static bool accept_json_end(parser *p) {
  skip_space(p);
  return p->open >= 0 && accept(p, p->values->nodes[p->open].kind == MS_VALUE_ARRAY ? ']' : '}');
}

static bool read_json_key(parser *p, ms_value_node *node) {
  skip_space(p);
  if (!read_json_string(p, &node->key, &node->key_size)) return false;
  skip_space(p);
  return accept(p, ':');
}

/* It loops instead of recursing, so no depth of nesting can exhaust the stack. */
static bool read_json(parser *p) {
  for (;;) {
    ms_value_node *node = add_node(p);
    if (!node || (node->position == 0 && !read_json_key(p, node))) return false;
    skip_space(p);
    if (accept(p, '[') || accept(p, '{')) {
      open_node(p, node, p->at[-1] == '[' ? MS_VALUE_ARRAY : MS_VALUE_OBJECT);
      if (!accept_json_end(p)) continue;
      close_node(p);
    } else if (!read_json_scalar(p, node)) {
      return false;
    }
    while (accept_json_end(p)) close_node(p);
    if (p->open < 0) return true;
    if (!accept(p, ',')) return false;
  }
}

bool ms_values_read_json(ms_values *values, const char *text, size_t size) {
  parser p;
  return conclude(&p, begin(&p, values, text, size) && read_json(&p));
}

static bool read_quoted_element(parser *p, ms_value_node *node) {
  node->start = p->written;
  while (!accept(p, '"')) {
    accept(p, '\\');
    if (p->at == p->end) return false;
    p->values->text[p->written++] = *p->at++;
  }
  node->size = p->written - node->start;
  return true;
}

static bool read_element(parser *p, ms_value_node *node, char delimiter, bool has_integers) {
  node->kind = MS_VALUE_STRING;
  if (accept(p, '"')) return read_quoted_element(p, node);
  const char *start = p->at;
  while (p->at < p->end && *p->at != delimiter && *p->at != '}') p->at++;
  if (has_integers && read_short_integer(start, p->at, &node->number)) {
    node->kind = MS_VALUE_NUMBER;
  } else if (p->at - start == 4 && memcmp(start, "NULL", 4) == 0) {
    node->kind = MS_VALUE_NULL;
  } else {
    keep_text(p, node, start);
  }
  return p->at > start;
}

static bool read_array(parser *p, char delimiter, bool has_integers) {
  /* Bounds are printed when an array does not start at 1: [0:1]={7,8}. */
  if (accept(p, '[')) {
    while (p->at < p->end && !accept(p, '=')) p->at++;
  }
  if (peek(p) != '{') return false;
  for (;;) {
    ms_value_node *node = add_node(p);
    if (!node) return false;
    if (accept(p, '{')) {
      open_node(p, node, MS_VALUE_ARRAY);
      if (peek(p) != '}') continue;
    } else if (!read_element(p, node, delimiter, has_integers)) {
      return false;
    }
    while (p->open >= 0 && accept(p, '}')) close_node(p);
    if (p->open < 0) return true;
    if (!accept(p, delimiter)) return false;
  }
}

bool ms_values_read_array(ms_values *values, const char *text, size_t size, char delimiter, bool has_integers) {
  parser p;
  return conclude(&p, begin(&p, values, text, size) && read_array(&p, delimiter, has_integers));
}

void ms_values_free(ms_values *values) {
  ms_scratch_free(&values->node_memory);
  ms_scratch_free(&values->text_memory);
  *values = (ms_values){0};
}

/* The lexer's check stops at a NUL too, which JSON can hold. */
static bool is_utf8(const char *text, size_t size) {
  for (size_t at = 0; at < size; at++) {
    at += ms_lex_valid_prefix(text + at, size - at);
    if (at < size && text[at] != '\0') return false;
  }
  return true;
}

static size_t escape(uint8_t byte, uint8_t *out) {
  static const char HEX[] = "0123456789abcdef";
  out[0] = '\\';
  out[1] = byte == '\n' ? 'n' : byte == '\r' ? 'r' : byte == '\t' ? 't' : byte;
  if (out[1] >= ' ') return 2;
  const uint8_t code[] = {'u', '0', '0', (uint8_t)HEX[byte >> 4], (uint8_t)HEX[byte & 15]};
  memcpy(out + 1, code, sizeof code);
  return 1 + sizeof code;
}

size_t ms_values_quote_json(const char *text, size_t size, uint8_t *out) {
  if (!out && !is_utf8(text, size)) return 0;
  uint8_t unused[6];
  size_t written = 1;
  for (size_t i = 0; i < size; i++) {
    uint8_t byte = (uint8_t)text[i];
    if (byte < ' ' || byte == '"' || byte == '\\') {
      written += escape(byte, out ? out + written : unused);
    } else {
      if (out) out[written] = byte;
      written++;
    }
  }
  if (out) out[0] = out[written] = '"';
  return written + 1;
}
