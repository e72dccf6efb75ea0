/* Splits the input of COPY FROM into rows and fields, and deals the rows out. It follows PostgreSQL's copyfromparse.c.
 */
#ifndef MS_SPLIT_H
#define MS_SPLIT_H

#include "api.h"

enum { MS_SPLIT_TEXT, MS_SPLIT_CSV, MS_SPLIT_BINARY };

typedef enum {
  MS_SPLIT_OK,
  MS_SPLIT_STRAY_NEWLINE, /* lines end in different ways */
  MS_SPLIT_STRAY_RETURN,
  MS_SPLIT_BAD_MARKER, /* \. is not alone on its line */
  MS_SPLIT_OPEN_QUOTE,
  MS_SPLIT_BAD_HEADER,
  MS_SPLIT_BAD_SIZE,
  MS_SPLIT_CUT_SHORT,
} ms_split_fault;

/* The caller sets the fields up to `null_length`, and zeroes the rest. */
typedef struct {
  uint8_t format, delimiter, quote, escape;
  const char *null;
  uint32_t null_length;
  uint8_t line_end;     /* that of the first line, which all others must have */
  bool has_begun;       /* the binary header has been read */
  bool has_ended;       /* the end marker has been read */
  int64_t line;         /* the last line that was taken; in binary, the last row */
  uint32_t taken;       /* the bytes that the last scan used up */
  ms_split_fault fault; /* of the row after `line` */
} ms_split;

typedef struct {
  uint32_t start, length; /* without the line's end */
  uint32_t breaks;        /* newlines inside CSV quotes */
  int64_t line;           /* its last */
} ms_split_row;

typedef struct {
  uint32_t start; /* within the row */
  int32_t length; /* -1 for NULL in binary */
} ms_split_field;

/* Finds up to `capacity` whole rows at the start of `data`, which is under 2 GB. It stops before a faulty one. */
MS_API uint32_t ms_split_scan(ms_split *split, const uint8_t *data, uint32_t size, bool is_last, ms_split_row *rows,
                              uint32_t capacity);

/* Finds the first `capacity` fields of a row that a scan gave, and returns how many it found. */
MS_API uint32_t ms_split_fields(const ms_split *split, const uint8_t *data, const ms_split_row *row,
                                ms_split_field *fields, uint32_t capacity);

/* Writes a field's value without its quotes and escapes. `out` has room for the field. Returns -1 for NULL. */
MS_API int32_t ms_split_value(const ms_split *split, const uint8_t *data, const ms_split_row *row,
                              const ms_split_field *field, uint8_t *out);

/* Reads one column (from 1) of each row as an integer, where it is one. `fields` has room for `column` fields. */
MS_API void ms_split_integers(const ms_split *split, const uint8_t *data, const ms_split_row *rows, uint32_t count,
                              ms_split_field *fields, uint32_t column, int64_t *values, bool *is_integer);

/* Tells for each row whether that column's field holds one of `letters`, which ends in a NUL. */
MS_API void ms_split_contains(const ms_split *split, const uint8_t *data, const ms_split_row *rows, uint32_t count,
                              ms_split_field *fields, uint32_t column, const char *letters, bool *found);

/* Cuts the first `columns` fields off each row of text or CSV, or all of a row that has no more. */
MS_API void ms_split_drop_fields(const ms_split *split, const uint8_t *data, ms_split_row *rows, uint32_t count,
                                 uint32_t columns);

typedef struct {
  uint8_t *data;  /* gets the rows; outside binary, each ends in a newline */
  int64_t *lines; /* gets, for each line that a server counts in them, the line of the input */
  uint32_t size, line_count;
} ms_split_bucket;

/* Adds each row to the bucket that `targets` names. A bucket with no `data` is only measured. */
MS_API void ms_split_deal(const ms_split *split, const uint8_t *data, const ms_split_row *rows, uint32_t count,
                          const int32_t *targets, ms_split_bucket *buckets);

#endif
