/* Decodes string literals that the lexer has already delimited. */
#include <string.h>

#include "lex.h"
#include "shape.h"
#include "utf8.h"

typedef struct {
  const char *in;
  char *out;
} decoder;

/* Reads up to `most` digits, and returns how many there were. */
static int read_digits(decoder *d, uint32_t base, int most, uint32_t *value) {
  int count = 0;
  for (*value = 0; count < most && ms_digit_value(*d->in) < base; count++)
    *value = *value * base + ms_digit_value(*d->in++);
  return count;
}

static bool read_code_unit(decoder *d, uint32_t *unit) {
  if (d->in[0] != '\\' || (d->in[1] != 'u' && d->in[1] != 'U')) return false;
  int digits = d->in[1] == 'u' ? 4 : 8;
  d->in += 2;
  return read_digits(d, 16, digits, unit) == digits;
}

/* A NUL or a lone low surrogate is written, and fails the check of the whole string. */
static bool decode_unicode(decoder *d) {
  uint32_t code;
  if (!read_code_unit(d, &code) || code > 0x10ffff) return false;
  if (code >= 0xd800 && code < 0xdc00) {
    uint32_t low;
    if (!read_code_unit(d, &low) || low < 0xdc00 || low > 0xdfff) return false;
    code = 0x10000 + ((code & 0x3ff) << 10) + (low & 0x3ff);
  }
  d->out += ms_utf8_write(code, d->out);
  return true;
}

static bool decode_escape(decoder *d) {
  static const char letters[] = "bfnrt";
  char c = d->in[1];
  if (c == 'u' || c == 'U') return decode_unicode(d);
  /* A vertical tab since PostgreSQL 17, and the letter v before. Only the server can say which. */
  if (c == 'v') return false;
  d->in++;
  uint32_t byte;
  if (!read_digits(d, 8, 3, &byte)) {
    d->in++;
    if (c != 'x' || !read_digits(d, 16, 2, &byte)) {
      const char *letter = strchr(letters, c);
      byte = (uint8_t)(letter ? "\b\f\n\r\t"[letter - letters] : c);
    }
  }
  *d->out++ = (char)byte;
  return true;
}

/* `last` is the final quote. */
static bool decode(decoder *d, const char *last, bool escapes) {
  while (d->in < last) {
    if (*d->in == '\\' && escapes) {
      if (!decode_escape(d)) return false;
    } else if (*d->in == '\'' && d->in[1] != '\'') {
      d->in = ms_lex_continuation(d->in + 1) + 1;
    } else {
      *d->out++ = *d->in;
      d->in += *d->in == '\'' ? 2 : 1;
    }
  }
  return true;
}

static ms_text_status found(ms_shape *shape, const char *start, const char *stop) {
  shape->string = start;
  shape->string_length = (int32_t)(stop - start);
  return MS_TEXT_OK;
}

ms_text_status ms_shape_string(ms_shape *shape, int32_t cell) {
  if (cell < 0 || cell >= shape->cell_count || shape->cells[cell].kind != MS_SHAPE_STRING) return MS_TEXT_BAD_SPAN;
  const char *start = shape->text + shape->cells[cell].start;
  const char *stop = shape->text + shape->cells[cell].stop;
  if (*start == '$') {
    const char *body = strchr(start + 1, '$') + 1;
    return found(shape, body, stop - (body - start));
  }
  bool escapes = *start != '\'';
  if (!escapes && strchr(start + 1, '\'') == stop - 1) return found(shape, start + 1, stop - 1);

  /* No escape is shorter than what it stands for. */
  if (!ms_scratch_reserve(&shape->string_memory, (size_t)(stop - start))) return MS_TEXT_NO_MEMORY;
  char *decoded = shape->string_memory.data;
  decoder d = {start + 1 + escapes, decoded};
  if (!decode(&d, stop - 1, escapes)) return MS_TEXT_BAD_ESCAPE;
  size_t length = (size_t)(d.out - decoded);
  return ms_lex_valid_prefix(decoded, length) == length ? found(shape, decoded, d.out) : MS_TEXT_BAD_ESCAPE;
}
