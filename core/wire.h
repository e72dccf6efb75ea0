/* PostgreSQL's protocol 3.0: writes requests and frames replies, with no I/O. */
#ifndef MS_WIRE_H
#define MS_WIRE_H

#include "api.h"

enum { MS_WIRE_MAX_PARAMS = 65535, MS_WIRE_MAX_COLUMNS = 1664, MS_WIRE_MAX_MESSAGE = 0x3ffffff0 };

/* A parameter in text format; a negative length is NULL. */
typedef struct {
  const char *text;
  int32_t length;
} ms_wire_value;

/* Each writer puts one message in `out` and returns its size, or 0 if it does not fit there or in the
 * protocol. Names are NUL-terminated; the empty name is the unnamed statement or portal. */

/* Frames a body as it is. The start-up message has no type: pass 0. */
MS_API MS_CHECKED size_t ms_wire_frame(uint8_t *out, size_t capacity, int type, const char *body, size_t size);
MS_API MS_CHECKED size_t ms_wire_parse(uint8_t *out, size_t capacity, const char *statement, const char *sql,
                                       size_t sql_size, const uint32_t *types, size_t type_count);
MS_API MS_CHECKED size_t ms_wire_bind(uint8_t *out, size_t capacity, const char *portal, const char *statement,
                                      const ms_wire_value *values, size_t count);
/* `kind` is 'S' for a statement and 'P' for a portal. */
MS_API MS_CHECKED size_t ms_wire_describe(uint8_t *out, size_t capacity, int kind, const char *name);
/* A `row_limit` of 0 asks for all rows. */
MS_API MS_CHECKED size_t ms_wire_execute(uint8_t *out, size_t capacity, const char *portal, uint32_t row_limit);

typedef enum { MS_WIRE_COMPLETE, MS_WIRE_PARTIAL, MS_WIRE_MALFORMED } ms_wire_status;

typedef struct {
  int32_t type;
  uint32_t size; /* with the headers */
  uint32_t rows; /* of a run of DataRows */
} ms_wire_message;

/* Finds the first message. Consecutive DataRows count as one, and each must hold `columns` fields. */
MS_API MS_CHECKED ms_wire_status ms_wire_next(const uint8_t *data, size_t size, int32_t columns,
                                              ms_wire_message *message);

typedef struct {
  uint32_t rows_start, rows_size, rows;
  uint32_t tag_size; /* without its NUL; CommandComplete follows the rows */
} ms_wire_reply;

/* Finds the whole of an ordinary reply to a prepared statement: descriptions, which are skipped, BindComplete,
 * rows and CommandComplete. False if anything else is there, or not yet all of that. */
MS_API MS_CHECKED bool ms_wire_plain_reply(const uint8_t *data, size_t size, int32_t columns, ms_wire_reply *reply);

/* The size of the first `count` replies, if all are there, all succeeded, and no notice is among them. Else 0. */
MS_API MS_CHECKED uint32_t ms_wire_skip_replies(const uint8_t *data, size_t size, uint32_t count);

typedef struct {
  uint32_t name_start, name_length, type;
  int32_t typmod;
} ms_wire_column;

/* These read the bodies of RowDescription and ParameterDescription. They return the count, or -1 if the
 * body is malformed, in binary format or beyond `capacity`. */
MS_API MS_CHECKED int32_t ms_wire_columns(const char *body, size_t size, ms_wire_column *out, size_t capacity);
MS_API MS_CHECKED int32_t ms_wire_param_types(const char *body, size_t size, uint32_t *out, size_t capacity);

/* The number that ends a command tag, or -1. */
MS_API double ms_wire_tag_count(const char *tag, size_t size);

#endif
