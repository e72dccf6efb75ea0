/* Scans a text into its key and slots.
 *
 * A marker in the key is a NUL, which no text holds, then a class, then bytes whose number the class fixes. */
#include "shape.h"

#include <string.h>

#include "lex.h"
#include "statements.h"

/* What the key keeps of a slot: enough to fix the literal's type, even after a minus sign. */
typedef enum {
  CLASS_NONE,
  CLASS_INT4,
  CLASS_INT4_IF_NEGATED,
  CLASS_INT8,
  CLASS_INT8_IF_NEGATED,
  CLASS_NUMERIC,
  CLASS_STRING,
  CLASS_PARAM,
  CLASS_NULL,
  CLASS_TRUE,
  CLASS_FALSE,
  CLASS_DEFAULT,
  CLASS_NUMBERED_PARAM, /* then the number, in 4 bytes */
  CLASS_COMMENT,
  CLASS_LIST /* then the arity, in 4 bytes, and each column's set of classes, in 2 */
} slot_class;

enum {
  LIST_HEADER = 6,
  SAFE_DIGITS = 18, /* these cannot overflow */
  KEY_GROWTH = 3,   /* at worst: a numbered $1, and IN(1) */
  LONG_TEXT = 16384
};

typedef struct {
  ms_shape *shape;
  ms_lexer lexer;
  char *key;       /* where the key continues */
  uint32_t copied; /* the key stands for the text up to here */
  bool saw_param, no_memory;
} scanner;

/* Room for element `index`, or NULL. */
static inline void *element(scanner *s, ms_scratch *memory, int32_t index, size_t size) {
  if (ms_scratch_reserve(memory, ((size_t)index + 1) * size)) return (char *)memory->data + (size_t)index * size;
  s->no_memory = true;
  return NULL;
}

static inline void add_span(scanner *s, ms_scratch *memory, int32_t *count, uint32_t start, uint32_t stop) {
  ms_span *span = element(s, memory, *count, sizeof *span);
  if (!span) return;
  *span = (ms_span){(int32_t)start, (int32_t)stop};
  ++*count;
}

static inline void copy_to_key(scanner *s, uint32_t stop) {
  memcpy(s->key, s->lexer.text + s->copied, stop - s->copied);
  s->key += stop - s->copied;
  s->copied = stop;
}

static inline void add_slot(scanner *s, ms_slot slot, slot_class class) {
  ms_slot *place = element(s, &s->shape->slot_memory, s->shape->slot_count + 1, sizeof slot);
  if (!place) return;
  *place = slot;
  s->shape->slot_count++;
  copy_to_key(s, (uint32_t)slot.start);
  s->copied = (uint32_t)slot.stop;
  *s->key++ = '\0';
  *s->key++ = (char)class;
}

static void add_to_marker(scanner *s, int32_t number) {
  memcpy(s->key, &number, sizeof number);
  s->key += sizeof number;
}

/* Any value that is beyond 2^63 comes back beyond 2^63. Short runs of plain digits are read inline. */
static inline uint64_t magnitude(const char *digits, const char *stop) {
  if (stop - digits > SAFE_DIGITS) return ms_lex_integer(digits, stop);
  uint64_t value = 0;
  for (const char *p = digits; p < stop; p++) {
    if (*p > '9') return ms_lex_integer(digits, stop);
    value = value * 10 + (uint64_t)(*p - '0');
  }
  return value;
}

static inline slot_class read_integer(uint64_t size, bool negative, ms_cell *cell) {
  if (size > (uint64_t)INT64_MAX + negative) {
    cell->kind = MS_SHAPE_DECIMAL;
    return size == (uint64_t)INT64_MAX + 1 ? CLASS_INT8_IF_NEGATED : CLASS_NUMERIC;
  }
  cell->kind = MS_SHAPE_INTEGER;
  cell->value = (int64_t)(negative ? 0 - size : size);
  if (size <= (uint64_t)INT32_MAX + negative) return CLASS_INT4;
  return size == (uint64_t)INT32_MAX + 1 ? CLASS_INT4_IF_NEGATED : CLASS_INT8;
}

static slot_class read_keyword(const char *text, ms_token token, ms_cell *cell) {
  static const char *const words[] = {"null", "true", "false", "default"};
  for (int i = 0; i < 4; i++) {
    if (!ms_token_is(text, token, words[i])) continue;
    cell->kind = MS_SHAPE_NULL + i;
    return (slot_class)(CLASS_NULL + i);
  }
  return CLASS_NONE;
}

/* Adds the token, and the minus sign before it if `negative`, as a cell. CLASS_NONE if it is no literal. */
static inline slot_class add_cell(scanner *s, ms_token token, bool negative) {
  const char *text = s->lexer.text;
  ms_cell *cell = element(s, &s->shape->cell_memory, s->shape->cell_count, sizeof *cell);
  if (!cell) return CLASS_NONE;
  s->shape->cell_count++;
  *cell = (ms_cell){.start = (int32_t)token.start - negative, .stop = (int32_t)token.stop};
  switch (token.kind) {
  case MS_TOKEN_INTEGER: return read_integer(magnitude(text + token.start, text + token.stop), negative, cell);
  case MS_TOKEN_DECIMAL: cell->kind = MS_SHAPE_DECIMAL; return CLASS_NUMERIC;
  case MS_TOKEN_STRING: cell->kind = MS_SHAPE_STRING; return CLASS_STRING;
  case MS_TOKEN_PARAM:
    cell->kind = MS_SHAPE_PARAM;
    cell->value = (int64_t)magnitude(text + token.start + 1, text + token.stop);
    s->saw_param = true;
    return s->shape->params_repeat ? CLASS_NUMBERED_PARAM : CLASS_PARAM;
  default: return read_keyword(text, token, cell);
  }
}

static inline void mask_literal(scanner *s, ms_token token) {
  int32_t index = s->shape->cell_count;
  slot_class class = add_cell(s, token, false);
  if (class == CLASS_NONE) return;
  const ms_cell *cell = (ms_cell *)s->shape->cell_memory.data + index;
  add_slot(s, (ms_slot){.start = cell->start, .stop = cell->stop, .kind = cell->kind, .first_cell = index}, class);
  if (class == CLASS_NUMBERED_PARAM) add_to_marker(s, (int32_t)cell->value);
}

static void mask_comment(scanner *s, ms_token token) {
  s->shape->has_line_comment |= s->lexer.text[token.start] == '-';
  ms_slot slot = {.start = (int32_t)token.start, .stop = (int32_t)token.stop, .kind = MS_SHAPE_COMMENT};
  add_slot(s, slot, CLASS_COMMENT);
}

/* A list being read. Its columns' sets of classes build up in the key, where its marker would put them. */
typedef struct {
  ms_lexer lexer;
  ms_slot slot;
  char *classes;
} list_reader;

static inline void add_class(list_reader *list, int32_t column, slot_class class) {
  uint8_t *set = (uint8_t *)list->classes + 2 * (size_t)column;
  if (list->slot.count == 0) set[0] = set[1] = 0;
  set[class / 8] |= (uint8_t)(1U << (class % 8));
}

static bool read_list_cell(scanner *s, list_reader *list, ms_token token, int32_t column) {
  const char *text = s->lexer.text;
  bool negative = token.kind == MS_TOKEN_OPERATOR && text[token.start] == '-';
  if (negative) {
    uint32_t sign = token.start;
    token = ms_lex_next(&list->lexer);
    if (token.start != sign + 1 || (token.kind != MS_TOKEN_INTEGER && token.kind != MS_TOKEN_DECIMAL)) return false;
  }
  slot_class class = add_cell(s, token, negative);
  if (class == CLASS_NONE || class == CLASS_NUMBERED_PARAM) return false;
  /* Here the sign is part of the cell, so nothing will negate it. */
  if (class == CLASS_INT4_IF_NEGATED) class = CLASS_INT8;
  if (class == CLASS_INT8_IF_NEGATED) class = CLASS_NUMERIC;
  add_class(list, column, class);
  return true;
}

/* Reads the item that starts with `first`. Returns its arity, or -1 if it does not belong in the list. */
static int32_t read_list_item(scanner *s, list_reader *list, ms_token first) {
  if (first.kind != MS_TOKEN_OPEN) return read_list_cell(s, list, first, 0) ? 0 : -1;
  for (int32_t column = 0; list->slot.count == 0 || column < list->slot.arity; column++) {
    if (!read_list_cell(s, list, ms_lex_next(&list->lexer), column)) break;
    ms_token_kind after = ms_lex_next(&list->lexer).kind;
    if (after == MS_TOKEN_CLOSE) return column + 1;
    if (after != MS_TOKEN_COMMA) break;
  }
  return -1;
}

/* The bulk of most long lists: short integers, each with its comma right after it. Stops before anything else. */
static void read_plain_integers(scanner *s, list_reader *list) {
  ms_shape *shape = s->shape;
  const char *text = s->lexer.text;
  for (;;) {
    uint32_t start = list->lexer.at + (text[list->lexer.at] == ' ');
    uint32_t stop = start;
    uint64_t value = 0;
    for (; ms_char_is(text[stop], MS_CHAR_DIGIT); stop++) value = value * 10 + (uint64_t)(text[stop] - '0');
    if (stop == start || stop - start > SAFE_DIGITS || text[stop] != ',') return;
    ms_cell *cell = element(s, &shape->cell_memory, shape->cell_count, sizeof *cell);
    if (!cell) return;
    *cell =
        (ms_cell){.start = (int32_t)start, .stop = (int32_t)stop, .kind = MS_SHAPE_INTEGER, .value = (int64_t)value};
    shape->cell_count++;
    add_class(list, 0, value <= INT32_MAX ? CLASS_INT4 : CLASS_INT8);
    add_span(s, &shape->item_memory, &shape->item_count, start, stop);
    list->slot.count++;
    list->lexer.at = stop + 1;
  }
}

/* `closer` is MS_TOKEN_END for the rows after VALUES, which end wherever no comma follows. */
static bool read_list(scanner *s, list_reader *list, ms_token first, ms_token_kind closer) {
  for (ms_token token = first;; token = ms_lex_next(&list->lexer)) {
    int32_t arity = read_list_item(s, list, token);
    if (list->slot.count == 0) list->slot.arity = arity;
    if (arity < 0 || arity != list->slot.arity || (arity && closer == MS_TOKEN_CLOSE_BRACKET)) return false;
    add_span(s, &s->shape->item_memory, &s->shape->item_count, token.start, list->lexer.at);
    list->slot.count++;
    list->slot.stop = (int32_t)list->lexer.at;
    ms_token_kind after = ms_lex_next(&list->lexer).kind;
    if (after == MS_TOKEN_COMMA) {
      if (!arity) read_plain_integers(s, list);
      continue;
    }
    if (closer != MS_TOKEN_END) return after == closer;
    while (after == MS_TOKEN_COMMENT) after = ms_lex_next(&list->lexer).kind;
    return after != MS_TOKEN_COMMA;
  }
}

/* An attempt reads only literals and punctuation, so no other starts within it: no text is lexed more than twice. */
static bool collapse_list(scanner *s, ms_token opener, ms_token_kind closer) {
  ms_shape *shape = s->shape;
  list_reader list = {.lexer = s->lexer};
  ms_token first = closer == MS_TOKEN_END ? opener : ms_lex_next(&list.lexer);
  list.slot = (ms_slot){.start = (int32_t)first.start,
                        .kind = MS_SHAPE_LIST,
                        .first_cell = shape->cell_count,
                        .first_item = shape->item_count};
  list.classes = s->key + (first.start - s->copied) + LIST_HEADER;
  if (!read_list(s, &list, first, closer)) {
    shape->cell_count = list.slot.first_cell;
    shape->item_count = list.slot.first_item;
    return false;
  }
  add_slot(s, list.slot, CLASS_LIST);
  add_to_marker(s, list.slot.arity);
  s->key += 2 * (size_t)(list.slot.arity ? list.slot.arity : 1);
  s->lexer.at = (uint32_t)list.slot.stop;
  return true;
}

/* What the tokens so far say about the next. */
typedef struct {
  ms_statements statements;
  ms_token previous;
  bool qualified;         /* `previous` follows a dot, so it is a name whatever it spells */
  bool in_float;          /* `previous` is the parenthesis of FLOAT( */
  bool statement_started; /* by more than a comment */
} context;

static inline void open_bracket(scanner *s, context *c, ms_token token) {
  const char *text = s->lexer.text;
  bool round = token.kind == MS_TOKEN_OPEN;
  if (c->statements.head == MS_HEAD_QUERY && !c->qualified && text[0] != MS_SHAPE_OPEN_LISTS) {
    if (round && ms_token_is(text, c->previous, "values") && collapse_list(s, token, MS_TOKEN_END)) return;
    if (round ? ms_token_is(text, c->previous, "in") : ms_token_is(text, c->previous, "array")) {
      collapse_list(s, token, round ? MS_TOKEN_CLOSE : MS_TOKEN_CLOSE_BRACKET);
    }
  }
  c->statements.parentheses += round;
}

/* N'..' is of another type, and UESCAPE's string changes what the name or string before it spells. */
static inline bool string_is_structure(const char *text, ms_token previous, ms_token token) {
  return (previous.stop == token.start && ms_token_is(text, previous, "n")) || ms_token_is(text, previous, "uescape");
}

static inline void read_token(scanner *s, context *c, ms_token token) {
  const char *text = s->lexer.text;
  ms_statements_read(&c->statements, text, c->previous, token);
  if (token.kind != MS_TOKEN_WORD) {
    bool in_float = c->in_float && c->previous.kind == MS_TOKEN_OPEN;
    switch (token.kind) {
    case MS_TOKEN_INTEGER:
    case MS_TOKEN_DECIMAL:
    case MS_TOKEN_PARAM:
    case MS_TOKEN_STRING:
      if (token.kind == MS_TOKEN_INTEGER && in_float) break;
      if (token.kind == MS_TOKEN_STRING && string_is_structure(text, c->previous, token)) break;
      mask_literal(s, token);
      break;
    case MS_TOKEN_OPEN:
    case MS_TOKEN_OPEN_BRACKET:
      c->in_float = ms_token_is(text, c->previous, "float");
      open_bracket(s, c, token);
      break;
    case MS_TOKEN_CLOSE: c->statements.parentheses -= c->statements.parentheses > 0; break;
    default: break;
    }
  }
  c->qualified = c->previous.kind == MS_TOKEN_DOT;
  c->previous = token;
  c->statement_started = true;
}

static ms_text_status scan_tokens(scanner *s) {
  ms_shape *shape = s->shape;
  context c = {0};
  uint32_t start = 0;
  for (;;) {
    uint32_t stop = s->lexer.at;
    ms_token token = ms_lex_next(&s->lexer);
    if (token.kind == MS_TOKEN_COMMENT) {
      mask_comment(s, token);
    } else if (token.kind == MS_TOKEN_UNTERMINATED) {
      shape->fault = (ms_span){(int32_t)token.start, (int32_t)token.stop};
      return MS_TEXT_UNTERMINATED;
    } else if (token.kind == MS_TOKEN_END) {
      break;
    } else if (token.kind != MS_TOKEN_SEMICOLON) {
      read_token(s, &c, token);
    } else if (ms_statements_separate(&c.statements)) {
      if (c.statement_started) add_span(s, &shape->statement_memory, &shape->statements, start, stop);
      c = (context){0};
      start = token.stop;
    }
  }
  copy_to_key(s, (uint32_t)shape->length);
  if (c.statement_started) add_span(s, &shape->statement_memory, &shape->statements, start, s->copied);
  return s->no_memory ? MS_TEXT_NO_MEMORY : MS_TEXT_OK;
}

static void trim_statements(ms_shape *shape) {
  ms_span *spans = shape->statement_memory.data;
  for (int32_t i = 0; i < shape->statements; i++) {
    while (ms_char_is(shape->text[spans[i].start], MS_CHAR_SPACE)) spans[i].start++;
    while (ms_char_is(shape->text[spans[i].stop - 1], MS_CHAR_SPACE)) spans[i].stop--;
  }
}

/* Sets `max_param` and `params_repeat`. */
static ms_text_status survey_params(ms_shape *shape) {
  uint64_t seen[MS_TEXT_MAX_PARAM / 64 + 1];
  int64_t cleared = 0;
  for (const ms_cell *cell = shape->cells; cell < shape->cells + shape->cell_count; cell++) {
    if (cell->kind != MS_SHAPE_PARAM) continue;
    int64_t n = cell->value;
    if (n < 1 || n > MS_TEXT_MAX_PARAM) {
      shape->fault = (ms_span){cell->start, cell->stop};
      return MS_TEXT_BAD_PARAM;
    }
    while (cleared <= n / 64) seen[cleared++] = 0;
    uint64_t bit = (uint64_t)1 << (n % 64);
    shape->params_repeat |= (seen[n / 64] & bit) != 0;
    seen[n / 64] |= bit;
    if (n > shape->max_param) shape->max_param = (int32_t)n;
  }
  return MS_TEXT_OK;
}

static void clear_counts(ms_shape *shape) {
  shape->key_length = shape->slot_count = shape->item_count = shape->cell_count = 0;
  shape->statements = shape->max_param = 0;
  shape->has_line_comment = false;
}

static ms_text_status scan_once(ms_shape *shape) {
  scanner s = {.shape = shape, .lexer = {.text = shape->text}, .key = shape->key_memory.data};
  ms_text_status status = scan_tokens(&s);
  shape->key = shape->key_memory.data;
  shape->key_length = (int32_t)(s.key - shape->key);
  shape->slots = shape->slot_memory.data;
  shape->items = shape->item_memory.data;
  shape->cells = shape->cell_memory.data;
  shape->statement_spans = shape->statement_memory.data;
  if (status != MS_TEXT_OK) return status;
  trim_statements(shape);
  return s.saw_param ? survey_params(shape) : MS_TEXT_OK;
}

static int32_t hash_of(const char *key, size_t length) {
  const uint64_t odd = 0x9E3779B97F4A7C15U;
  uint64_t hash = length;
  size_t at = 0;
  for (uint64_t word; at + sizeof word <= length; at += sizeof word) {
    memcpy(&word, key + at, sizeof word);
    hash = (hash ^ word ^ (hash >> 32U)) * odd;
  }
  for (; at < length; at++) hash = (hash ^ (uint8_t)key[at]) * odd;
  return (int32_t)(((hash ^ (hash >> 32U)) * odd >> 32U) % MS_SHAPE_HASHES) + 1;
}

ms_text_status ms_shape_scan(ms_shape *shape, const char *text, size_t length) {
  if (shape->key_memory.capacity > (size_t)LONG_TEXT * KEY_GROWTH * 4 && length <= LONG_TEXT) ms_shape_free(shape);
  clear_counts(shape);
  shape->text = text;
  shape->length = 0;
  shape->params_repeat = false;
  if (length > MS_TEXT_MAX_LENGTH) return MS_TEXT_TOO_LONG;
  size_t valid = ms_lex_valid_prefix(text, length);
  if (valid < length) {
    shape->fault = (ms_span){(int32_t)valid, (int32_t)valid + 1};
    return MS_TEXT_BAD_ENCODING;
  }
  if (!ms_scratch_reserve(&shape->key_memory, length * KEY_GROWTH + LIST_HEADER) ||
      !ms_scratch_reserve(&shape->slot_memory, sizeof(ms_slot))) {
    return MS_TEXT_NO_MEMORY;
  }
  *(ms_slot *)shape->slot_memory.data = (ms_slot){0};
  shape->length = (int32_t)length;
  ms_text_status status = scan_once(shape);
  if (status == MS_TEXT_OK && shape->params_repeat) {
    clear_counts(shape);
    status = scan_once(shape);
  }
  if (status == MS_TEXT_OK) shape->key_hash = hash_of(shape->key, (size_t)shape->key_length);
  return status;
}

bool ms_shape_has_key(const ms_shape *shape, const char *key, size_t length) {
  return length == (size_t)shape->key_length && memcmp(key, shape->key, length) == 0;
}

void ms_shape_free(ms_shape *shape) {
  ms_scratch_free(&shape->key_memory);
  ms_scratch_free(&shape->slot_memory);
  ms_scratch_free(&shape->item_memory);
  ms_scratch_free(&shape->cell_memory);
  ms_scratch_free(&shape->statement_memory);
  ms_scratch_free(&shape->string_memory);
  *shape = (ms_shape){0};
}
