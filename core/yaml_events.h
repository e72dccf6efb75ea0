/* A YAML text as a stream of events, read with libyaml. */
#ifndef MS_YAML_EVENTS_H
#define MS_YAML_EVENTS_H

#include "api.h"

typedef enum {
  MS_YAML_ERROR,
  MS_YAML_FINISHED,
  MS_YAML_SCALAR,
  MS_YAML_ALIAS,
  MS_YAML_LIST,
  MS_YAML_MAP,
  MS_YAML_CLOSE /* of the innermost list or map */
} ms_yaml_kind;

/* The strings last until the next call on the reader. */
typedef struct {
  int kind;
  int line;         /* from 1 */
  bool plain;       /* a scalar written without quotes */
  const char *text; /* a scalar, which may hold NULs, or what went wrong */
  size_t length;
  const char *tag;    /* or NULL */
  const char *anchor; /* defined here, or named by an alias; or NULL */
} ms_yaml_event;

typedef struct ms_yaml_reader ms_yaml_reader;

/* Copies the text. Returns NULL when out of memory. */
MS_API MS_CHECKED ms_yaml_reader *ms_yaml_open(const char *text, size_t length);

/* Each document is one top-level node. libyaml is quadratic in depth: the caller must bound it. */
MS_API void ms_yaml_next(ms_yaml_reader *reader, ms_yaml_event *event);

MS_API void ms_yaml_close(ms_yaml_reader *reader);

#endif
