/* Finds the statements of a script one at a time, so that a fault in a later one does not hide the earlier ones. */
#ifndef MS_SCRIPT_H
#define MS_SCRIPT_H

#include "api.h"

typedef enum {
  MS_SCRIPT_SEMICOLON,
  MS_SCRIPT_BACKSLASH,
  MS_SCRIPT_UNTERMINATED, /* a string, a quoted name or a comment */
  MS_SCRIPT_PARENTHESIS,  /* the text ends inside one */
  MS_SCRIPT_END
} ms_script_end;

typedef struct {
  uint32_t start;       /* of its first token or comment */
  uint32_t first_token; /* `stop` if it holds only comments */
  uint32_t stop;        /* where what ended it starts */
} ms_script_statement;

/* Reads from the offset `from`. The text ends at its first NUL. */
MS_API ms_script_end ms_script_next(const char *text, uint32_t from, bool stops_at_backslash,
                                    ms_script_statement *statement);

#endif
