/* Lists a text's tokens and runs libpg_query over them. */
#include "parse.h"

#include <inttypes.h>
#include <pg_query.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "lex.h"

/* Version 18 moves RETURNING to another field, which the planner would overlook. */
#if PG_VERSION_NUM < 150000 || PG_VERSION_NUM >= 180000
#error "moonshard needs libpg_query 15, 16 or 17"
#endif

/* libpg_query writes its tree by unchecked recursion, at about 128 bytes a level and at most a level a token. */
enum { TOKENS_ON_CALLERS_STACK = 500, STACK_BASE = 1 << 20, STACK_PER_TOKEN = 320 };
/* Its stack, tree and JSON, whose buffer doubles and is then copied. A byte may be written as \u0001. */
enum { HEAP_PER_TOKEN = 1200, HEAP_PER_BYTE = 24, SMALL_HEAP = 1 << 20 };

static ms_text_status add_token(ms_parse *parse, ms_token token, int32_t slot) {
  if (parse->token_count == MS_PARSE_MAX_TOKENS) return MS_TEXT_TOO_MANY_TOKENS;
  if (!ms_scratch_reserve(&parse->token_memory, ((size_t)parse->token_count + 1) * sizeof(ms_parse_token))) {
    return MS_TEXT_NO_MEMORY;
  }
  ms_parse_token *tokens = parse->token_memory.data;
  tokens[parse->token_count++] = (ms_parse_token){(int32_t)token.start, (int32_t)token.stop, token.kind, slot};
  parse->tokens = tokens;
  return MS_TEXT_OK;
}

ms_text_status ms_parse_tokens(ms_parse *parse, const ms_shape *shape) {
  ms_lexer lexer = {.text = shape->text};
  int32_t next_slot = 1;
  for (ms_token token = ms_lex_next(&lexer); token.kind != MS_TOKEN_END; token = ms_lex_next(&lexer)) {
    if (token.kind == MS_TOKEN_COMMENT) continue;
    while (next_slot <= shape->slot_count && shape->slots[next_slot].stop <= (int32_t)token.start) next_slot++;
    int32_t number =
        next_slot <= shape->slot_count && shape->slots[next_slot].start <= (int32_t)token.start ? next_slot : 0;
    ms_text_status status = add_token(parse, token, number);
    if (status != MS_TEXT_OK) return status;
    const ms_slot *slot = &shape->slots[number];
    if (slot->kind == MS_SHAPE_LIST && shape->items[slot->first_item].stop == (int32_t)token.stop) {
      lexer.at = (uint32_t)slot->stop;
    }
  }
  return MS_TEXT_OK;
}

static bool has_long_operator_run(const ms_parse *parse) {
  int32_t run_start = 0;
  int32_t run_stop = -1;
  for (int32_t i = 0; i < parse->token_count; i++) {
    const ms_parse_token *token = &parse->tokens[i];
    if (token->kind != MS_TOKEN_OPERATOR) continue;
    if (token->start != run_stop) run_start = token->start;
    run_stop = token->stop;
    if (run_stop - run_start > MS_PARSE_MAX_OPERATOR_RUN) return true;
  }
  return false;
}

/* Between the parts of a continued string, leaves nothing but a line end. */
static void blank_continuations(char *p, const char *stop) {
  bool escapes = (*p | 0x20) == 'e';
  if (*p == '$') return;
  for (p = strchr(p, '\'') + 1; p < stop - 1; p++) {
    if ((*p == '\\' && escapes) || (*p == '\'' && p[1] == '\'')) {
      p++;
    } else if (*p == '\'') {
      size_t gap = (size_t)(ms_lex_continuation(p + 1) - (p + 1));
      memset(p + 1, ' ', gap);
      p[1] = '\n';
      p += gap + 1;
    }
  }
}

/* Rewrites 1_000.5 as 01000.5 and 0x10 as 0016, in the same bytes, so that the grammar of 15 reads them too. */
static void write_plain_number(char *start, char *stop, bool is_integer) {
  if (is_integer) {
    char digits[sizeof "18446744073709551615"];
    uint64_t value = ms_lex_integer(start, stop);
    int length = snprintf(digits, sizeof digits, "%" PRIu64, value);
    if (value == UINT64_MAX || length > stop - start) return;
    memset(start, '0', (size_t)(stop - start));
    memcpy(stop - length, digits, (size_t)length);
    return;
  }
  char *out = stop;
  for (const char *p = stop; p > start;) {
    if (*--p != '_') *--out = *p;
  }
  memset(start, '0', (size_t)(out - start));
}

/* libpg_query mishandles comments. Line ends go too, or two strings that a comment kept apart would join. */
static char *blanked_text(const ms_parse *parse, const ms_shape *shape) {
  char *text = malloc((size_t)shape->length + 1);
  if (!text) return NULL;
  memset(text, ' ', (size_t)shape->length);
  text[shape->length] = '\0';
  for (int32_t i = 0; i < parse->token_count; i++) {
    const ms_parse_token *token = &parse->tokens[i];
    memcpy(text + token->start, shape->text + token->start, (size_t)(token->stop - token->start));
    if (token->kind == MS_TOKEN_STRING || token->kind == MS_TOKEN_SPECIAL_STRING) {
      blank_continuations(text + token->start, text + token->stop);
    } else if (token->kind == MS_TOKEN_INTEGER || token->kind == MS_TOKEN_DECIMAL) {
      bool is_plain = strspn(text + token->start, "0123456789") == (size_t)(token->stop - token->start);
      if (!is_plain) write_plain_number(text + token->start, text + token->stop, token->kind == MS_TOKEN_INTEGER);
    }
  }
  return text;
}

/* makecontext passes no pointers. */
static _Thread_local struct {
  const char *text;
  PgQueryParseResult *result;
} pending;

static void parse_pending(void) {
  *pending.result = pg_query_parse(pending.text);
}

static bool parse_on_stack(void *stack, size_t size) {
  ucontext_t caller;
  ucontext_t parser;
  if (getcontext(&parser) != 0) return false;
  parser.uc_stack = (stack_t){.ss_sp = stack, .ss_size = size};
  parser.uc_link = &caller;
  makecontext(&parser, parse_pending, 0);
  return swapcontext(&caller, &parser) == 0;
}

/* A long statement gets a stack of its own, big enough whatever its tree and whatever the host's stack. */
static bool run_parser(const char *text, int32_t token_count, PgQueryParseResult *result) {
  if (token_count <= TOKENS_ON_CALLERS_STACK) {
    *result = pg_query_parse(text);
    return true;
  }
  size_t size = STACK_BASE + (size_t)token_count * STACK_PER_TOKEN;
  void *stack = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stack == MAP_FAILED) return false;
  pending.text = text;
  pending.result = result;
  bool ran = parse_on_stack(stack, size);
  munmap(stack, size);
  return ran;
}

static int32_t offset_of_character(const char *text, int position) {
  if (position <= 0) return -1;
  int32_t offset = 0;
  for (; text[offset]; offset++) {
    if ((text[offset] & 0xc0) != 0x80 && --position == 0) break;
  }
  return offset;
}

/* A message may quote a token that is cut in the middle of a character. */
static void mend_encoding(char *message) {
  size_t length = strlen(message);
  for (size_t at = 0; (at += ms_lex_valid_prefix(message + at, length - at)) < length;) message[at] = '?';
}

/* The tree holds the source of `SET (a, b) = source` once for each column, and such clauses can nest. */
typedef struct {
  int64_t around, copies; /* how often the brackets are written, and how often the current item in them */
  int32_t commas;
  bool assigns, lists_columns;
} bracket_level;

typedef struct {
  int64_t tokens, bytes;
} tree_size;

static ms_text_status measure_tree(const ms_parse *parse, const char *text, tree_size *size) {
  bracket_level *levels = malloc(((size_t)parse->token_count + 1) * sizeof *levels), *level = levels;
  if (!levels) return MS_TEXT_NO_MEMORY;
  *level = (bracket_level){.around = 1, .copies = 1};
  ms_token previous = {0};
  ms_text_status status = MS_TEXT_OK;
  for (int32_t i = 0; i < parse->token_count && status == MS_TEXT_OK; i++) {
    const ms_parse_token *listed = &parse->tokens[i];
    ms_token token = {(ms_token_kind)listed->kind, (uint32_t)listed->start, (uint32_t)listed->stop};
    size->tokens += level->copies;
    size->bytes += level->copies * (token.stop - token.start);
    if (size->tokens > MS_PARSE_MAX_TOKENS) {
      status = MS_TEXT_TOO_MANY_TOKENS;
    } else if (size->bytes > MS_TEXT_MAX_LENGTH) {
      status = MS_TEXT_TOO_LONG;
    } else if (token.kind == MS_TOKEN_OPEN || token.kind == MS_TOKEN_OPEN_BRACKET) {
      bool starts_item = previous.kind == MS_TOKEN_COMMA || ms_token_is(text, previous, "set");
      level[1] = (bracket_level){level->copies, level->copies, .lists_columns = level->assigns && starts_item};
      level++;
    } else if ((token.kind == MS_TOKEN_CLOSE || token.kind == MS_TOKEN_CLOSE_BRACKET) && level > levels) {
      level--;
      if (level[1].lists_columns) level->copies *= level[1].commas + 1;
    } else if (token.kind == MS_TOKEN_COMMA) {
      level->commas++;
      level->copies = level->around;
    } else if (ms_token_is(text, token, "set")) {
      level->assigns = true;
    } else if (token.kind == MS_TOKEN_SEMICOLON ||
               (ms_token_is(text, token, "where") && previous.kind != MS_TOKEN_DOT)) {
      level->assigns = false;
      level->copies = level->around;
    }
    previous = token;
  }
  free(levels);
  return status;
}

/* libpg_query ends the process when an allocation fails, so the room for a large tree is tried out first. */
static bool has_room(tree_size size, size_t text_length) {
  size_t needed = (size_t)size.tokens * HEAP_PER_TOKEN + (size_t)size.bytes * HEAP_PER_BYTE + 2 * text_length;
  if (needed < SMALL_HEAP) return true;
  void *room = mmap(NULL, needed, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return room != MAP_FAILED && munmap(room, needed) == 0;
}

/* libpg_query 17 reads $1a as `$1 a`. PostgreSQL rejects it, and the shape has no slot for that parameter. */
static ms_text_status reject_junk(ms_parse *parse) {
  for (int32_t i = 0; i < parse->token_count; i++) {
    if (parse->tokens[i].kind != MS_TOKEN_JUNK) continue;
    parse->message = "trailing junk after parameter";
    parse->fault = parse->tokens[i].start;
    return MS_TEXT_SYNTAX;
  }
  return MS_TEXT_OK;
}

ms_text_status ms_parse_tree(ms_parse *parse, const ms_shape *shape) {
  if (has_long_operator_run(parse)) return MS_TEXT_OPERATOR_RUN;
  tree_size size = {0};
  ms_text_status status = measure_tree(parse, shape->text, &size);
  if (status != MS_TEXT_OK) return status;
  PgQueryParseResult *result = calloc(1, sizeof *result);
  parse->result = result;
  char *text = blanked_text(parse, shape);
  if (!result || !text || !has_room(size, (size_t)shape->length) || !run_parser(text, parse->token_count, result)) {
    status = MS_TEXT_NO_MEMORY;
  } else if (result->error) {
    status = MS_TEXT_SYNTAX;
    mend_encoding(result->error->message);
    parse->message = result->error->message;
    parse->fault = offset_of_character(text, result->error->cursorpos);
  } else {
    parse->json = result->parse_tree;
    status = parse->json ? reject_junk(parse) : MS_TEXT_NO_MEMORY;
  }
  free(text);
  return status;
}

void ms_parse_free(ms_parse *parse) {
  if (parse->result) pg_query_free_parse_result(*(PgQueryParseResult *)parse->result);
  free(parse->result);
  ms_scratch_free(&parse->token_memory);
  *parse = (ms_parse){0};
}

int32_t ms_parse_version(void) {
  return PG_VERSION_NUM / 10000;
}

bool ms_parse_bare(const char *text) {
  PgQueryParseResult result = pg_query_parse(text);
  bool parsed = !result.error;
  pg_query_free_parse_result(result);
  return parsed;
}

bool ms_parse_is_keyword(const char *word) {
  /* A keyword's scan ends with ScanToken's last field, keyword_kind: one tag byte and one value byte. */
  enum { KEYWORD_KIND_TAG = 5 << 3, UNRESERVED = 1 };
  PgQueryScanResult result = pg_query_scan(word);
  size_t length = result.error ? 0 : result.pbuf.len;
  bool keyword =
      length >= 2 && result.pbuf.data[length - 2] == KEYWORD_KIND_TAG && result.pbuf.data[length - 1] > UNRESERVED;
  pg_query_free_scan_result(result);
  return keyword;
}
