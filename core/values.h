/* Reads JSON and the text of arrays into flat lists of nodes, from which Lua builds tables, and quotes JSON strings. */
#ifndef MS_VALUES_H
#define MS_VALUES_H

#include "api.h"
#include "scratch.h"

typedef enum {
  MS_VALUE_STRING,
  MS_VALUE_NUMBER,
  MS_VALUE_NULL,
  MS_VALUE_TRUE,
  MS_VALUE_FALSE,
  MS_VALUE_LONG_NUMBER, /* a Lua number would lose digits of it, so only its text is given */
  MS_VALUE_ARRAY,
  MS_VALUE_OBJECT,
} ms_value_kind;

/* Nodes come in the order of the text, so a node belongs to the last array or object whose depth is one less. */
typedef struct {
  double number;
  int32_t kind;
  int32_t depth;         /* 1 for the whole value */
  int32_t parent;        /* the index of its array or object; -1 for the whole value */
  int32_t position;      /* from 1 in an array; 0 in an object */
  int32_t key, key_size; /* in an object: where its name is in `text` */
  int32_t start, size;   /* where its text is in `text`; for an array or object, `size` counts the members */
} ms_value_node;

/* Starts as zeros, and may be used again and again. */
typedef struct {
  ms_value_node *nodes;
  char *text; /* with the escapes resolved */
  int32_t count;
  int32_t failed_at; /* the offset at which the input stopped making sense; -1 if memory ran out */
  ms_scratch node_memory, text_memory;
} ms_values;

MS_API MS_CHECKED bool ms_values_read_json(ms_values *values, const char *text, size_t size);

/* Reads an array as PostgreSQL prints it. Elements are strings or NULL. With `has_integers`, those of at most 14 digits
 * are numbers. */
MS_API MS_CHECKED bool ms_values_read_array(ms_values *values, const char *text, size_t size, char delimiter,
                                            bool has_integers);

MS_API void ms_values_free(ms_values *values);

/* Writes a JSON string with its quotes, and returns its size. A NULL `out` only measures. 0 if it is not UTF-8. */
MS_API MS_CHECKED size_t ms_values_quote_json(const char *text, size_t size, uint8_t *out);

#endif
