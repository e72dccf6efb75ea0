/* A statement's shape: the key under which its plan is cached, and the literals that the key leaves out. */
#ifndef MS_SHAPE_H
#define MS_SHAPE_H

#include "api.h"
#include "scratch.h"

enum { MS_TEXT_MAX_LENGTH = 64 << 20, MS_TEXT_MAX_PARAM = 65535 };

/* An int, since LuaJIT would box an enum that a function returns. */
typedef int32_t ms_text_status;
enum {
  MS_TEXT_OK,
  MS_TEXT_NO_MEMORY,
  MS_TEXT_TOO_LONG,
  MS_TEXT_BAD_ENCODING,
  MS_TEXT_UNTERMINATED,
  MS_TEXT_BAD_PARAM,
  MS_TEXT_BAD_ESCAPE,
  MS_TEXT_BAD_SPAN,
  MS_TEXT_TOO_MANY_TOKENS,
  MS_TEXT_OPERATOR_RUN,
  MS_TEXT_SYNTAX
};

/* The kinds of slots and cells. */
enum {
  MS_SHAPE_INTEGER = 1,
  MS_SHAPE_DECIMAL,
  MS_SHAPE_STRING,
  MS_SHAPE_PARAM,
  MS_SHAPE_NULL,
  MS_SHAPE_TRUE,
  MS_SHAPE_FALSE,
  MS_SHAPE_DEFAULT,
  MS_SHAPE_COMMENT,
  MS_SHAPE_LIST
};

enum { MS_SHAPE_HASHES = 1 << 14 };

/* In a text that starts with this blank, no list is collapsed. */
enum { MS_SHAPE_OPEN_LISTS = 0x0C };

typedef struct {
  int32_t start, stop;
} ms_span;

/* One literal. `value` is an INTEGER's value or a PARAM's number. */
typedef struct {
  int32_t start, stop, kind;
  int64_t value;
} ms_cell;

/* One masked stretch of text. A LIST has `count` items of max(arity, 1) cells each. */
typedef struct {
  int32_t start, stop, kind, first_cell, first_item, count, arity;
} ms_slot;

/* Zero it before the first scan. The arrays last until the next scan. */
typedef struct {
  const char *text;
  const char *key;
  const ms_slot *slots; /* from 1; slots[0] is empty and at offset 0 */
  const ms_span *items;
  const ms_cell *cells;
  const ms_span *statement_spans;
  int32_t length, key_length, slot_count, item_count, cell_count, statements, max_param;
  int32_t key_hash; /* from 1 to MS_SHAPE_HASHES */
  bool params_repeat, has_line_comment;
  ms_span fault;      /* what a failed scan stopped at */
  const char *string; /* the result of ms_shape_string */
  int32_t string_length;
  ms_scratch key_memory, slot_memory, item_memory, cell_memory, statement_memory, string_memory;
} ms_shape;

/* `text[length]` must be a NUL, and the text must outlive the shape's use. */
MS_API MS_CHECKED ms_text_status ms_shape_scan(ms_shape *shape, const char *text, size_t length);

MS_API bool ms_shape_has_key(const ms_shape *shape, const char *key, size_t length);

/* Decodes a STRING cell. MS_TEXT_BAD_ESCAPE if PostgreSQL would reject it, or its versions read it differently. */
MS_API MS_CHECKED ms_text_status ms_shape_string(ms_shape *shape, int32_t cell);

MS_API void ms_shape_free(ms_shape *shape);

#endif
