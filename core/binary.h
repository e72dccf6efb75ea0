/* Converts the common built-in types, and arrays of them, between PostgreSQL's text and binary formats. */
#ifndef MS_BINARY_H
#define MS_BINARY_H

#include "api.h"

/* What the functions return in place of a size. A value that is declined may be valid: a server can tell. */
enum { MS_BINARY_DECLINED = -1, MS_BINARY_NO_ROOM = -2 };

MS_API bool ms_binary_knows(uint32_t type);

/* Writes a binary value as text that a server reads alike under any settings. Returns the size. */
MS_API MS_CHECKED int32_t ms_binary_to_text(uint32_t type, const char *bytes, size_t size, uint8_t *out, size_t room);

/* Writes a value, which is in the text that a server prints by default, in binary. Returns the size. */
MS_API MS_CHECKED int32_t ms_binary_from_text(uint32_t type, const char *text, size_t size, uint8_t *out, size_t room);

/* Copies DataRow messages, with each column whose type is not 0 in binary. Returns the size.
 * If a value is declined, `column` gets its column, from 0; if a row is malformed, -1. */
MS_API MS_CHECKED int32_t ms_binary_rows(const char *bytes, size_t size, int32_t width, const uint32_t *types,
                                         uint8_t *out, size_t room, int32_t *column);

#endif
