/* Follows a text's tokens to tell where its statements end and of what sort each is. */
#ifndef MS_STATEMENTS_H
#define MS_STATEMENTS_H

#include "lex.h"

typedef enum {
  MS_HEAD_NONE, /* no token yet */
  MS_HEAD_CREATE,
  MS_HEAD_ROUTINE, /* CREATE FUNCTION or PROCEDURE, which may open a body */
  MS_HEAD_QUERY,
  MS_HEAD_OTHER
} ms_head;

typedef struct {
  ms_head head;
  uint32_t parentheses, bodies;
} ms_statements;

static inline ms_head ms_head_of(const char *text, ms_token first) {
  if (ms_token_is(text, first, "select") || ms_token_is(text, first, "insert") || ms_token_is(text, first, "update") ||
      ms_token_is(text, first, "delete") || ms_token_is(text, first, "with") || ms_token_is(text, first, "values") ||
      ms_token_is(text, first, "table") || first.kind == MS_TOKEN_OPEN) {
    return MS_HEAD_QUERY;
  }
  return ms_token_is(text, first, "create") ? MS_HEAD_CREATE : MS_HEAD_OTHER;
}

/* Takes each token but comments and semicolons. */
static inline void ms_statements_read(ms_statements *state, const char *text, ms_token previous, ms_token token) {
  if (state->head >= MS_HEAD_QUERY) return;
  if (state->head == MS_HEAD_NONE) {
    /* No statement inside a body starts with END, so the END of a CASE is never mistaken for this one. */
    if (state->bodies && ms_token_is(text, token, "end")) state->bodies--;
    state->head = ms_head_of(text, token);
  } else if (state->head == MS_HEAD_CREATE) {
    if (ms_token_is(text, token, "or") || ms_token_is(text, token, "replace")) return;
    bool routine = ms_token_is(text, token, "function") || ms_token_is(text, token, "procedure");
    state->head = routine ? MS_HEAD_ROUTINE : MS_HEAD_OTHER;
  } else if (!state->parentheses && ms_token_is(text, previous, "begin") && ms_token_is(text, token, "atomic")) {
    state->bodies++;
    state->head = MS_HEAD_NONE;
  }
}

/* Takes a semicolon. True if it separates top-level statements. */
static inline bool ms_statements_separate(ms_statements *state) {
  if (state->parentheses) return false;
  state->head = MS_HEAD_NONE;
  return !state->bodies;
}

#endif
