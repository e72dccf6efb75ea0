/* Finds where each token ends. */
#include "lex.h"

#include <string.h>

#define LETTER (MS_CHAR_LETTER | MS_CHAR_NAME)
#define KEEPS_SIGN (MS_CHAR_OPERATOR | MS_CHAR_KEEPS_SIGN)

/* clang-format off */
const uint8_t ms_char_classes[256] = {
  [' '] = MS_CHAR_SPACE, ['\t'] = MS_CHAR_SPACE, ['\n'] = MS_CHAR_SPACE, ['\r'] = MS_CHAR_SPACE, ['\f'] = MS_CHAR_SPACE,
  ['\v'] = MS_CHAR_SPACE,
  ['a' ... 'z'] = LETTER, ['A' ... 'Z'] = LETTER, ['_'] = LETTER, [0x80 ... 0xff] = LETTER,
  ['0' ... '9'] = MS_CHAR_DIGIT | MS_CHAR_NAME, ['$'] = MS_CHAR_NAME,
  ['+'] = MS_CHAR_OPERATOR, ['-'] = MS_CHAR_OPERATOR, ['*'] = MS_CHAR_OPERATOR, ['/'] = MS_CHAR_OPERATOR,
  ['<'] = MS_CHAR_OPERATOR, ['>'] = MS_CHAR_OPERATOR, ['='] = MS_CHAR_OPERATOR,
  ['~'] = KEEPS_SIGN, ['!'] = KEEPS_SIGN, ['@'] = KEEPS_SIGN, ['#'] = KEEPS_SIGN, ['^'] = KEEPS_SIGN,
  ['|'] = KEEPS_SIGN, ['`'] = KEEPS_SIGN, ['?'] = KEEPS_SIGN, ['%'] = KEEPS_SIGN,
  ['&'] = KEEPS_SIGN | MS_CHAR_AFTER_PREFIX, ['\''] = MS_CHAR_AFTER_PREFIX,
};
/* clang-format on */

/* The length of the well-formed multi-byte sequence at `p`, or 0. */
static size_t sequence_length(const uint8_t *p, size_t available) {
  if (p[0] < 0xc2 || p[0] > 0xf4) return 0;
  size_t length = p[0] < 0xe0 ? 2 : p[0] < 0xf0 ? 3 : 4;
  if (length > available) return 0;
  /* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
  uint8_t low = p[0] == 0xe0 ? 0xa0 : p[0] == 0xf0 ? 0x90 : 0x80;
  uint8_t high = p[0] == 0xed ? 0x9f : p[0] == 0xf4 ? 0x8f : 0xbf;
  if (p[1] < low || p[1] > high) return 0;
  for (size_t i = 2; i < length; i++) {
    if ((p[i] & 0xc0) != 0x80) return 0;
  }
  return length;
}

static bool eight_plain_bytes(const uint8_t *p) {
  uint64_t word;
  memcpy(&word, p, sizeof word);
  return !((word | (word - 0x0101010101010101U)) & 0x8080808080808080U);
}

size_t ms_lex_valid_prefix(const char *text, size_t length) {
  const uint8_t *bytes = (const uint8_t *)text;
  size_t at = 0;
  while (at < length) {
    while (length - at >= 8 && eight_plain_bytes(bytes + at)) at += 8;
    if (at == length || (length >= 8 && length - at < 8 && eight_plain_bytes(bytes + length - 8))) break;
    size_t step = bytes[at] && bytes[at] < 0x80 ? 1 : sequence_length(bytes + at, length - at);
    if (!step) return at;
    at += step;
  }
  return length;
}

static const char *skip(const char *p, unsigned classes) {
  while (ms_char_is(*p, classes)) p++;
  return p;
}

static const char *line_end(const char *p) {
  return p + strcspn(p, "\r\n");
}

static ms_token_kind ends_at(ms_lexer *lexer, const char *stop, ms_token_kind kind) {
  if (!stop) {
    lexer->at += (uint32_t)strlen(lexer->text + lexer->at);
    return MS_TOKEN_UNTERMINATED;
  }
  lexer->at = (uint32_t)(stop - lexer->text);
  return kind;
}

const char *ms_lex_continuation(const char *after) {
  bool newline = false;
  for (const char *p = after;;) {
    if (p[0] == '-' && p[1] == '-') {
      p = line_end(p);
    } else if (ms_char_is(*p, MS_CHAR_SPACE)) {
      newline |= *p == '\n' || *p == '\r';
      p++;
    } else {
      return newline && *p == '\'' ? p : NULL;
    }
  }
}

typedef enum { PLAIN, ESCAPED, BITS } string_style;

/* This and the next three take the opening delimiter, and return NULL if it is never closed. */
static const char *string_end(const char *p, string_style style) {
  for (;;) {
    p++;
    p += strcspn(p, style == ESCAPED ? "'\\" : "'");
    if (!*p) return NULL;
    if (*p == '\\') {
      if (!*++p) return NULL;
    } else if (p[1] == '\'' && style != BITS) {
      p++;
    } else {
      const char *next = ms_lex_continuation(p + 1);
      if (!next) return p + 1;
      p = next;
    }
  }
}

static const char *quoted_end(const char *p) {
  do {
    p = strchr(p + 1, '"');
    if (!p) return NULL;
  } while (*++p == '"');
  return p;
}

static const char *block_comment_end(const char *p) {
  size_t depth = 0;
  do {
    if (!*p) return NULL;
    if (p[0] == '/' && p[1] == '*') {
      depth++;
      p++;
    } else if (p[0] == '*' && p[1] == '/') {
      depth--;
      p++;
    }
    p++;
  } while (depth);
  return p;
}

/* Linear, since a tag holds no dollar sign: no comparison reads past the next candidate. */
static const char *dollar_string_end(const char *tag, size_t length) {
  for (const char *p = strchr(tag + length, '$'); p; p = strchr(p + 1, '$')) {
    if (strncmp(p, tag, length) == 0) return p + length;
  }
  return NULL;
}

static ms_token_kind unless_junk_follows(ms_lexer *lexer, const char *stop, ms_token_kind kind) {
  if (ms_char_is(*stop, MS_CHAR_LETTER)) return ends_at(lexer, skip(stop, MS_CHAR_NAME), MS_TOKEN_JUNK);
  return ends_at(lexer, stop, kind);
}

static ms_token_kind lex_dollar(ms_lexer *lexer, const char *p) {
  if (ms_char_is(p[1], MS_CHAR_DIGIT)) return unless_junk_follows(lexer, skip(p + 1, MS_CHAR_DIGIT), MS_TOKEN_PARAM);
  const char *tag_end = skip(p + 1, MS_CHAR_LETTER | MS_CHAR_DIGIT);
  if (*tag_end != '$') return ends_at(lexer, p + 1, MS_TOKEN_JUNK);
  return ends_at(lexer, dollar_string_end(p, (size_t)(tag_end + 1 - p)), MS_TOKEN_STRING);
}

static uint32_t base_of(const char *number) {
  if (number[0] != '0') return 10;
  switch (number[1] | 0x20) {
  case 'x': return 16;
  case 'o': return 8;
  case 'b': return 2;
  default: return 10;
  }
}

/* Each digit may have one underscore before it. */
static const char *skip_digits(const char *p, uint32_t base) {
  while (ms_digit_value(p[*p == '_']) < base) p += 1 + (*p == '_');
  return p;
}

uint64_t ms_lex_integer(const char *start, const char *stop) {
  uint32_t base = stop - start > 2 ? base_of(start) : 10;
  uint64_t value = 0;
  for (const char *p = base == 10 ? start : start + 2; p < stop; p++) {
    if (*p == '_') continue;
    if (__builtin_mul_overflow(value, base, &value) || __builtin_add_overflow(value, ms_digit_value(*p), &value)) {
      return UINT64_MAX;
    }
  }
  return value;
}

static ms_token_kind lex_number(ms_lexer *lexer, const char *p) {
  uint32_t base = base_of(p);
  if (base != 10) {
    const char *end = skip_digits(p + 2, base);
    if (end > p + 2 && !ms_char_is(*end, MS_CHAR_NAME)) return ends_at(lexer, end, MS_TOKEN_INTEGER);
    return ends_at(lexer, skip(p, MS_CHAR_NAME), MS_TOKEN_JUNK);
  }
  ms_token_kind kind = MS_TOKEN_INTEGER;
  const char *stop = skip_digits(p, 10);
  if (stop[0] == '.' && stop[1] != '.') {
    kind = MS_TOKEN_DECIMAL;
    stop = ms_char_is(stop[1], MS_CHAR_DIGIT) ? skip_digits(stop + 1, 10) : stop + 1;
  }
  if (*stop == 'e' || *stop == 'E') {
    const char *exponent = stop + 1 + (stop[1] == '+' || stop[1] == '-');
    if (ms_char_is(*exponent, MS_CHAR_DIGIT)) {
      kind = MS_TOKEN_DECIMAL;
      stop = skip_digits(exponent, 10);
    }
  }
  return unless_junk_follows(lexer, stop, kind);
}

static bool starts_comment(const char *p) {
  return (p[0] == '-' && p[1] == '-') || (p[0] == '/' && p[1] == '*');
}

static ms_token_kind lex_operator(ms_lexer *lexer, const char *p) {
  if (lexer->at < lexer->signs_stop) return ends_at(lexer, p + 1, MS_TOKEN_OPERATOR);
  if (starts_comment(p)) return ends_at(lexer, *p == '-' ? line_end(p) : block_comment_end(p), MS_TOKEN_COMMENT);
  bool keeps_sign = false;
  const char *stop = p;
  do {
    keeps_sign |= ms_char_is(*stop++, MS_CHAR_KEEPS_SIGN);
  } while (ms_char_is(*stop, MS_CHAR_OPERATOR) && !starts_comment(stop));
  if (!keeps_sign) {
    lexer->signs_stop = (uint32_t)(stop - lexer->text);
    while (stop > p + 1 && (stop[-1] == '+' || stop[-1] == '-')) stop--;
  }
  return ends_at(lexer, stop, MS_TOKEN_OPERATOR);
}

static ms_token_kind lex_word(ms_lexer *lexer, const char *p) {
  int letter = *p | 0x20;
  if (p[1] == '\'') {
    if (letter == 'e') return ends_at(lexer, string_end(p + 1, ESCAPED), MS_TOKEN_STRING);
    if (letter == 'b' || letter == 'x') return ends_at(lexer, string_end(p + 1, BITS), MS_TOKEN_SPECIAL_STRING);
  } else if (letter == 'u' && p[1] == '&') {
    if (p[2] == '\'') return ends_at(lexer, string_end(p + 2, PLAIN), MS_TOKEN_SPECIAL_STRING);
    if (p[2] == '"') return ends_at(lexer, quoted_end(p + 2), MS_TOKEN_QUOTED);
  }
  return ends_at(lexer, skip(p, MS_CHAR_NAME), MS_TOKEN_WORD);
}

ms_token_kind ms_lex_token(ms_lexer *lexer) {
  const char *p = lexer->text + lexer->at;
  switch (*p) {
  case '\0': return MS_TOKEN_END;
  case '(': return ends_at(lexer, p + 1, MS_TOKEN_OPEN);
  case ')': return ends_at(lexer, p + 1, MS_TOKEN_CLOSE);
  case '[': return ends_at(lexer, p + 1, MS_TOKEN_OPEN_BRACKET);
  case ']': return ends_at(lexer, p + 1, MS_TOKEN_CLOSE_BRACKET);
  case ',': return ends_at(lexer, p + 1, MS_TOKEN_COMMA);
  case ';': return ends_at(lexer, p + 1, MS_TOKEN_SEMICOLON);
  case '\'': return ends_at(lexer, string_end(p, PLAIN), MS_TOKEN_STRING);
  case '"': return ends_at(lexer, quoted_end(p), MS_TOKEN_QUOTED);
  case '$': return lex_dollar(lexer, p);
  case ':':
    if (p[1] == ':') return ends_at(lexer, p + 2, MS_TOKEN_CAST);
    if (p[1] == '=') return ends_at(lexer, p + 2, MS_TOKEN_OPERATOR);
    return ends_at(lexer, p + 1, MS_TOKEN_COLON);
  case '.':
    if (p[1] == '.') return ends_at(lexer, p + 2, MS_TOKEN_OPERATOR);
    if (ms_char_is(p[1], MS_CHAR_DIGIT)) return lex_number(lexer, p);
    return ends_at(lexer, p + 1, MS_TOKEN_DOT);
  default:
    if (ms_char_is(*p, MS_CHAR_DIGIT)) return lex_number(lexer, p);
    if (ms_char_is(*p, MS_CHAR_OPERATOR)) return lex_operator(lexer, p);
    if (ms_char_is(*p, MS_CHAR_LETTER)) return lex_word(lexer, p);
    return ends_at(lexer, p + 1, MS_TOKEN_JUNK);
  }
}

ms_token_kind ms_lex_left_open(const char *text) {
  ms_lexer lexer = {.text = text};
  ms_token token = ms_lex_next(&lexer);
  while (text[token.stop]) token = ms_lex_next(&lexer);
  bool is_line_comment = token.kind == MS_TOKEN_COMMENT && text[token.start] == '-';
  return is_line_comment || token.kind == MS_TOKEN_UNTERMINATED ? token.kind : MS_TOKEN_END;
}
