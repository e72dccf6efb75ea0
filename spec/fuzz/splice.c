/* Fuzzes the splicer. The input is a statement, a NUL, and bytes that choose which of its tokens to copy.
 * However tokens are put side by side, the result must lex as those tokens again. */
#include "fuzz.h"

enum { MAX_TOKENS = 256 };

/* Junk, which stands in no valid statement, is left out. */
static size_t list_tokens(const char *text, ms_token *tokens) {
  ms_lexer lexer = {.text = text};
  size_t count = 0;
  for (ms_token token = ms_lex_next(&lexer); token.kind != MS_TOKEN_END; token = ms_lex_next(&lexer)) {
    if (token.kind != MS_TOKEN_JUNK && count < MAX_TOKENS) tokens[count++] = token;
  }
  return count;
}

static bool is_string(ms_token token) {
  return token.kind == MS_TOKEN_STRING || token.kind == MS_TOKEN_SPECIAL_STRING;
}

static void shuffle_tokens(const ms_shape *shape, ms_splice *splice, const uint8_t *choices, size_t size) {
  ms_token tokens[MAX_TOKENS], chosen[MAX_TOKENS];
  size_t count = list_tokens(shape->text, tokens), taken = 0;
  bool after_string = false;
  ms_splice_begin(splice, shape, false);
  for (size_t i = 0; count && i < size && taken < MAX_TOKENS; i++) {
    ms_token token = tokens[choices[i] % count];
    if (after_string && is_string(token)) continue; /* no grammar rule has two in a row */
    if (token.kind != MS_TOKEN_COMMENT) after_string = is_string(token);
    ms_splice_copy(splice, (int32_t)token.start, (int32_t)token.stop);
    splice->copied_to = -1; /* a token's end may depend on what followed it, so none counts as adjoining */
    chosen[taken++] = token;
  }
  REQUIRE(splice->status == MS_TEXT_OK);
  char *sql = terminated(splice->sql, (size_t)splice->length);
  ms_lexer lexer = {.text = sql};
  for (size_t i = 0; i < taken; i++) {
    ms_token token = ms_lex_next(&lexer);
    REQUIRE(token.kind == chosen[i].kind && token.stop - token.start == chosen[i].stop - chosen[i].start);
  }
  REQUIRE(ms_lex_next(&lexer).kind == MS_TOKEN_END);
  free(sql);
}

/* Any call is safe, with arguments in range or not. */
static void call_at_random(const ms_shape *shape, ms_splice *splice, const uint8_t *choices, size_t size) {
  ms_splice_begin(splice, shape, size % 2);
  for (size_t i = 0; i + 3 <= size; i += 3) {
    int32_t first = choices[i + 1] - 1, second = choices[i + 2] - 1;
    switch (choices[i] % 5) {
    case 0: ms_splice_copy(splice, first, second); break;
    case 1: ms_splice_text(splice, (const char *)choices + i + 1, 2); break;
    case 2: ms_splice_param(splice, first * second); break;
    case 3: ms_splice_item(splice, first, second, choices[i] > 127); break;
    default: ms_splice_replace(splice, shape, first, second, "t", 1);
    }
  }
  for (int32_t i = 0; i < splice->param_count; i++) REQUIRE(splice->order[i] >= 1);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  size_t length = strnlen((const char *)data, size);
  char *text = terminated(data, length);
  ms_shape shape = {0};
  ms_splice splice = {0};
  if (ms_shape_scan(&shape, text, length) == MS_TEXT_OK) {
    call_at_random(&shape, &splice, data + length, size - length);
    shuffle_tokens(&shape, &splice, data + length, size - length);
  }
  ms_splice_free(&splice);
  ms_shape_free(&shape);
  free(text);
  return 0;
}
