/* PostgreSQL 17's tokens, with standard_conforming_strings on, in time linear in the text. */
#ifndef MS_LEX_H
#define MS_LEX_H

#include "api.h"

typedef enum {
  MS_TOKEN_END,
  MS_TOKEN_WORD,
  MS_TOKEN_QUOTED,
  MS_TOKEN_INTEGER,
  MS_TOKEN_DECIMAL,
  MS_TOKEN_STRING,         /* '..', E'..' and $$..$$ */
  MS_TOKEN_SPECIAL_STRING, /* U&'..', B'..' and X'..' */
  MS_TOKEN_PARAM,
  MS_TOKEN_OPERATOR,
  MS_TOKEN_COMMENT,
  MS_TOKEN_JUNK, /* valid in no statement: 1a, $1a, a backslash */
  MS_TOKEN_UNTERMINATED,
  MS_TOKEN_CAST,
  MS_TOKEN_OPEN,
  MS_TOKEN_CLOSE,
  MS_TOKEN_OPEN_BRACKET,
  MS_TOKEN_CLOSE_BRACKET,
  MS_TOKEN_COMMA,
  MS_TOKEN_SEMICOLON,
  MS_TOKEN_DOT,
  MS_TOKEN_COLON
} ms_token_kind;

/* The offset of the first NUL or ill-formed UTF-8 sequence; `length` if there is none. */
MS_API size_t ms_lex_valid_prefix(const char *text, size_t length);

/* What the text ends inside of: MS_TOKEN_UNTERMINATED, MS_TOKEN_COMMENT for a line comment, or else MS_TOKEN_END. */
MS_API ms_token_kind ms_lex_left_open(const char *text);

#ifndef MS_CDEF
typedef struct {
  ms_token_kind kind;
  uint32_t start, stop;
} ms_token;

/* The text must end with a NUL and hold no other. Copy the lexer to look ahead. */
typedef struct {
  const char *text;
  uint32_t at;
  uint32_t signs_stop; /* up to here, each character is known to be a lone + or - */
} ms_lexer;

enum {
  MS_CHAR_SPACE = 1,
  MS_CHAR_LETTER = 2, /* starts a name */
  MS_CHAR_DIGIT = 4,
  MS_CHAR_NAME = 8, /* continues a name */
  MS_CHAR_OPERATOR = 16,
  MS_CHAR_KEEPS_SIGN = 32,  /* lets its operator end in + or - */
  MS_CHAR_AFTER_PREFIX = 64 /* may follow the E, B, X or U that opens a literal */
};
extern const uint8_t ms_char_classes[256];

static inline bool ms_char_is(char c, unsigned classes) {
  return ms_char_classes[(uint8_t)c] & classes;
}

/* The value of a hexadecimal digit, or UINT32_MAX. */
static inline uint32_t ms_digit_value(char c) {
  if (c >= '0' && c <= '9') return (uint32_t)(c - '0');
  int letter = c | 0x20;
  return letter >= 'a' && letter <= 'f' ? (uint32_t)(letter - 'a' + 10) : UINT32_MAX;
}

/* The value of an integer token in any form, such as 1001, 1_001 or 0x3E9. UINT64_MAX if it is no less. */
uint64_t ms_lex_integer(const char *start, const char *stop);

/* Sets `lexer->at` past the token that starts there. */
ms_token_kind ms_lex_token(ms_lexer *lexer);

/* Given the end of a closing quote: the opening quote that continues the string, or NULL. */
const char *ms_lex_continuation(const char *after);

/* Spaces and plain words are most of any statement, so they are read inline. */
static inline ms_token ms_lex_next(ms_lexer *lexer) {
  const char *text = lexer->text;
  size_t start = lexer->at;
  while (ms_char_is(text[start], MS_CHAR_SPACE)) start++;
  if (ms_char_is(text[start], MS_CHAR_LETTER) && !ms_char_is(text[start + 1], MS_CHAR_AFTER_PREFIX)) {
    size_t stop = start + 1;
    while (ms_char_is(text[stop], MS_CHAR_NAME)) stop++;
    lexer->at = (uint32_t)stop;
    return (ms_token){MS_TOKEN_WORD, (uint32_t)start, (uint32_t)stop};
  }
  /* What long lists are made of. */
  size_t stop = start;
  while (text[stop] >= '0' && text[stop] <= '9') stop++;
  if (text[stop] == ',' || (stop > start && (text[stop] == ')' || text[stop] == ' ' || !text[stop]))) {
    lexer->at = (uint32_t)(stop > start ? stop : stop + 1);
    return (ms_token){stop > start ? MS_TOKEN_INTEGER : MS_TOKEN_COMMA, (uint32_t)start, lexer->at};
  }
  lexer->at = (uint32_t)start;
  ms_token_kind kind = ms_lex_token(lexer);
  return (ms_token){kind, (uint32_t)start, lexer->at};
}

/* `keyword` is in lower case. */
static inline bool ms_token_is(const char *text, ms_token token, const char *keyword) {
  size_t length = __builtin_strlen(keyword);
  if (token.kind != MS_TOKEN_WORD || token.stop - token.start != length) return false;
  for (size_t i = 0; i < length; i++) {
    if ((text[token.start + i] | 0x20) != keyword[i]) return false;
  }
  return true;
}
#endif

#endif
