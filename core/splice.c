/* Joins pieces of SQL and renumbers their parameters. */
#include "splice.h"

#include <string.h>

#include "lex.h"

enum { KEPT_BYTES = 1 << 18, MAX_LENGTH = 1 << 30, MAX_NUMBER = 1 << 24 };

/* Whether the text before `stop` ends in digits, as in 1 or 1_000, that are not the end of a name or parameter. */
static bool ends_in_number(const char *start, const char *stop) {
  const char *p = stop;
  while (p > start && (ms_char_is(p[-1], MS_CHAR_DIGIT) || p[-1] == '_')) p--;
  return p < stop && *p != '_' && (p == start || !ms_char_is(p[-1], MS_CHAR_NAME));
}

/* Whether the text before `stop` ends in a word of one letter, out of `letters`. */
static bool ends_in_prefix(const char *start, const char *stop, const char *letters) {
  if (stop == start || !strchr(letters, stop[-1] | 0x20)) return false;
  return stop - 1 == start || !ms_char_is(stop[-2], MS_CHAR_NAME);
}

/* Whether `next` could extend the token that ends the text before `stop`, or make a comment with it. */
static inline bool would_fuse(const char *start, const char *stop, char next) {
  char last = stop[-1];
  if (last == ' ' || next == ' ') return false;
  if (ms_char_is(last, MS_CHAR_NAME)) {
    if (next == '.') return ends_in_number(start, stop);
    if (next == '\'') return ends_in_prefix(start, stop, "benx");
    if (next == '&') return ends_in_prefix(start, stop, "u");
    return ms_char_is(next, MS_CHAR_NAME);
  }
  switch (last) {
  case '\'':
  case '"': return next == last;
  case ':': return next == ':' || next == '=';
  case '.':
    if (ms_char_is(next, MS_CHAR_LETTER)) return ends_in_number(start, stop - 1);
    return next == '.' || ms_char_is(next, MS_CHAR_DIGIT);
  default:
    if (last == '&' && (next == '\'' || next == '"')) return ends_in_prefix(start, stop - 1, "u");
    return ms_char_is(last, MS_CHAR_OPERATOR) && ms_char_is(next, MS_CHAR_OPERATOR);
  }
}

/* `adjoins` says that the piece followed the last one in the text too, so that nothing may come between. */
static inline void append(ms_splice *splice, const char *piece, size_t length, bool adjoins) {
  size_t size = (size_t)splice->length + length + 1;
  if (size > MAX_LENGTH || !ms_scratch_reserve(&splice->sql_memory, size)) {
    splice->status = size > MAX_LENGTH ? MS_TEXT_TOO_LONG : MS_TEXT_NO_MEMORY;
    return;
  }
  char *sql = splice->sql_memory.data;
  char *out = sql + splice->length;
  if (!adjoins && out > sql) {
    if (splice->in_line_comment && *piece != '\n' && *piece != '\r') {
      *out++ = '\n';
    } else if (would_fuse(sql, out, *piece)) {
      *out++ = ' ';
    }
  }
  memcpy(out, piece, length);
  splice->sql = sql;
  splice->length = (int32_t)(out + length - sql);
  splice->in_line_comment = false;
}

static bool ends_in_line_comment(const ms_shape *shape, int32_t to) {
  int32_t low = 0; /* becomes the last slot that starts before `to` */
  for (int32_t high = shape->slot_count; low < high;) {
    int32_t middle = high - (high - low) / 2;
    if (shape->slots[middle].start < to) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  const ms_slot *slot = &shape->slots[low];
  return slot->kind == MS_SHAPE_COMMENT && to <= slot->stop && shape->text[slot->start] == '-';
}

static inline void copy_verbatim(ms_splice *splice, int32_t from, int32_t to) {
  if (from == to) return;
  const ms_shape *shape = splice->shape;
  append(splice, shape->text + from, (size_t)(to - from), from == splice->copied_to);
  splice->copied_to = to;
  splice->in_line_comment = shape->has_line_comment && ends_in_line_comment(shape, to);
}

static inline void add_text(ms_splice *splice, const char *text, size_t length) {
  if (!length) return;
  append(splice, text, length, false);
  splice->copied_to = -1;
}

static inline bool check_span(ms_splice *splice, int32_t from, int32_t to) {
  if (splice->shape && from >= 0 && from <= to && to <= splice->shape->length) return true;
  splice->status = MS_TEXT_BAD_SPAN;
  return false;
}

static inline void begin(ms_splice *splice, const ms_shape *shape, bool renumber) {
  if (splice->sql_memory.capacity > KEPT_BYTES || splice->number_memory.capacity > KEPT_BYTES) ms_splice_free(splice);
  int32_t *numbers = splice->number_memory.data;
  for (int32_t i = 0; i < splice->param_count; i++) numbers[splice->order[i]] = 0;
  splice->shape = shape;
  splice->length = splice->param_count = 0;
  splice->status = MS_TEXT_OK;
  splice->copied_to = -1;
  splice->renumber = renumber;
  splice->in_line_comment = false;
}

void ms_splice_begin(ms_splice *splice, const ms_shape *shape, bool renumber) {
  begin(splice, shape, renumber);
}

void ms_splice_text(ms_splice *splice, const char *text, size_t length) {
  add_text(splice, text, length);
}

/* The parameter's new number; 0 when memory has run out. `number_memory` maps old to new, with 0 for unused. */
static int32_t renumbered(ms_splice *splice, int32_t old) {
  ms_scratch *map = &splice->number_memory;
  size_t known = map->capacity;
  if (!ms_scratch_reserve(map, ((size_t)old + 1) * sizeof old)) return 0;
  if (map->capacity > known) memset((char *)map->data + known, 0, map->capacity - known);
  int32_t *number = (int32_t *)map->data + old;
  if (*number) return *number;
  if (!ms_scratch_reserve(&splice->order_memory, ((size_t)splice->param_count + 1) * sizeof old)) return 0;
  int32_t *order = splice->order_memory.data;
  order[splice->param_count] = old;
  splice->order = order;
  return *number = ++splice->param_count;
}

void ms_splice_param(ms_splice *splice, int32_t number) {
  if (number < 1 || number > MAX_NUMBER) {
    splice->status = MS_TEXT_BAD_SPAN;
    return;
  }
  int32_t written = splice->renumber ? renumbered(splice, number) : number;
  if (!written) splice->status = MS_TEXT_NO_MEMORY;
  char digits[16];
  char *p = digits + sizeof digits;
  for (; written; written /= 10) *--p = (char)('0' + written % 10);
  *--p = '$';
  add_text(splice, p, (size_t)(digits + sizeof digits - p));
}

static int32_t first_cell_from(const ms_shape *shape, int32_t from) {
  int32_t low = 0;
  for (int32_t high = shape->cell_count; low < high;) {
    int32_t middle = low + (high - low) / 2;
    if (shape->cells[middle].start < from) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

void ms_splice_copy(ms_splice *splice, int32_t from, int32_t to) {
  if (!check_span(splice, from, to)) return;
  const ms_shape *shape = splice->shape;
  if (splice->renumber && shape->max_param) {
    for (int32_t i = first_cell_from(shape, from); i < shape->cell_count && shape->cells[i].stop <= to; i++) {
      const ms_cell *cell = &shape->cells[i];
      if (cell->kind != MS_SHAPE_PARAM) continue;
      copy_verbatim(splice, from, cell->start);
      ms_splice_param(splice, (int32_t)cell->value);
      from = splice->copied_to = cell->stop;
    }
  }
  copy_verbatim(splice, from, to);
}

enum { SHORT_ITEM = 16 };

void ms_splice_item(ms_splice *splice, int32_t slot, int32_t item, bool separate) {
  const ms_shape *shape = splice->shape;
  if (!shape || slot < 1 || slot > shape->slot_count || item < 0 || item >= shape->slots[slot].count) {
    splice->status = MS_TEXT_BAD_SPAN;
    return;
  }
  ms_span span = shape->items[shape->slots[slot].first_item + item];
  size_t length = (size_t)(span.stop - span.start);
  size_t size = (size_t)splice->length + length + 2;
  /* After a comma and a space nothing can fuse, and an item holds no comment. */
  if (separate && !shape->max_param && !splice->in_line_comment && size + SHORT_ITEM < splice->sql_memory.capacity) {
    char *out = (char *)splice->sql_memory.data + splice->length;
    out[0] = ',';
    out[1] = ' ';
    /* A copy of fixed size is a single move; what it writes past the item is overwritten or unused. */
    if (length <= SHORT_ITEM && span.start + SHORT_ITEM <= shape->length) {
      memcpy(out + 2, shape->text + span.start, SHORT_ITEM);
    } else {
      memcpy(out + 2, shape->text + span.start, length);
    }
    splice->length = (int32_t)size;
    splice->copied_to = span.stop;
    return;
  }
  if (separate) add_text(splice, ", ", 2);
  ms_splice_copy(splice, span.start, span.stop);
}

void ms_splice_replace(ms_splice *splice, const ms_shape *shape, int32_t from, int32_t to, const char *text,
                       size_t length) {
  begin(splice, shape, false);
  if (!check_span(splice, from, to)) return;
  copy_verbatim(splice, 0, from);
  add_text(splice, text, length);
  copy_verbatim(splice, to, shape->length);
}

void ms_splice_free(ms_splice *splice) {
  ms_scratch_free(&splice->sql_memory);
  ms_scratch_free(&splice->order_memory);
  ms_scratch_free(&splice->number_memory);
  *splice = (ms_splice){0};
}
