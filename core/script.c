/* Finds the statements of a script one at a time. */
#include "script.h"

#include "statements.h"

static bool is_end(const char *text, ms_token token, ms_statements *state, bool stops_at_backslash) {
  if (token.kind == MS_TOKEN_SEMICOLON) return ms_statements_separate(state);
  if (token.kind == MS_TOKEN_JUNK) return stops_at_backslash && text[token.start] == '\\';
  return token.kind == MS_TOKEN_END || token.kind == MS_TOKEN_UNTERMINATED;
}

ms_script_end ms_script_next(const char *text, uint32_t from, bool stops_at_backslash, ms_script_statement *statement) {
  ms_lexer lexer = {.text = text, .at = from};
  ms_statements state = {0};
  ms_token previous = {MS_TOKEN_END, from, from}, token = ms_lex_next(&lexer);
  statement->start = token.start;
  for (; !is_end(text, token, &state, stops_at_backslash); token = ms_lex_next(&lexer)) {
    if (token.kind == MS_TOKEN_COMMENT) continue;
    if (previous.kind == MS_TOKEN_END) statement->first_token = token.start;
    if (token.kind != MS_TOKEN_SEMICOLON) ms_statements_read(&state, text, previous, token);
    if (token.kind == MS_TOKEN_OPEN) state.parentheses++;
    if (token.kind == MS_TOKEN_CLOSE && state.parentheses) state.parentheses--;
    previous = token;
  }
  if (previous.kind == MS_TOKEN_END) statement->first_token = token.start;
  statement->stop = token.start;
  if (token.kind == MS_TOKEN_SEMICOLON) return MS_SCRIPT_SEMICOLON;
  if (token.kind == MS_TOKEN_JUNK) return MS_SCRIPT_BACKSLASH;
  if (token.kind == MS_TOKEN_UNTERMINATED) return MS_SCRIPT_UNTERMINATED;
  return state.parentheses ? MS_SCRIPT_PARENTHESIS : MS_SCRIPT_END;
}
