/* Writes a character as UTF-8. Internal. */
#ifndef MS_UTF8_H
#define MS_UTF8_H

#include "api.h"

/* Returns the number of bytes, at most 4. */
static inline int ms_utf8_write(uint32_t code, char *out) {
  static const uint8_t lead[] = {0x00, 0xc0, 0xe0, 0xf0};
  int trailing = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  *out++ = (char)(lead[trailing] | code >> (6 * trailing));
  for (int i = trailing - 1; i >= 0; i--) *out++ = (char)(0x80 | ((code >> (6 * i)) & 0x3f));
  return trailing + 1;
}

#endif
