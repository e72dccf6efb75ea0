/* Parses a scanned text with libpg_query, which is shown only what it handles safely and in linear time. */
#ifndef MS_PARSE_H
#define MS_PARSE_H

#include "api.h"
#include "shape.h"

enum {
  MS_PARSE_MAX_TOKENS = 2000000,  /* libpg_query ends the process if its JSON reaches 1 GB */
  MS_PARSE_MAX_OPERATOR_RUN = 128 /* its lexer is quadratic in an unbroken run of operator characters */
};

/* `slot` is the slot that the token lies in, or 0. */
typedef struct {
  int32_t start, stop, kind, slot;
} ms_parse_token;

/* Zero it before use, and free it whatever the status. */
typedef struct {
  const ms_parse_token *tokens;
  int32_t token_count;
  const char *json;
  const char *message; /* of a syntax error */
  int32_t fault;       /* its byte offset, or -1 */
  ms_scratch token_memory;
  void *result;
} ms_parse;

/* Lists the tokens, less comments and each list's items after the first. */
MS_API MS_CHECKED ms_text_status ms_parse_tokens(ms_parse *parse, const ms_shape *shape);

/* Parses the tokens listed, at their own offsets. */
MS_API MS_CHECKED ms_text_status ms_parse_tree(ms_parse *parse, const ms_shape *shape);

MS_API void ms_parse_free(ms_parse *parse);

/* The major version of PostgreSQL whose grammar this build has. */
MS_API int32_t ms_parse_version(void);

/* libpg_query alone, with no guard: the benchmark's yardstick. True if the text parses. */
MS_API bool ms_parse_bare(const char *text);

/* True if the word is a keyword that cannot stand everywhere as a bare name. */
MS_API bool ms_parse_is_keyword(const char *word);

#endif
