/* Flattens libyaml's events into one small struct that the FFI can read. */
#include "yaml_events.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

struct ms_yaml_reader {
  yaml_parser_t parser;
  yaml_event_t current;
  char problem[256];
  size_t length;
  unsigned char text[];
};

ms_yaml_reader *ms_yaml_open(const char *text, size_t length) {
  ms_yaml_reader *reader = calloc(1, sizeof *reader + length);
  if (!reader) return NULL;
  if (!yaml_parser_initialize(&reader->parser)) {
    free(reader);
    return NULL;
  }
  memcpy(reader->text, text, length);
  reader->length = length;
  yaml_parser_set_input_string(&reader->parser, reader->text, length);
  return reader;
}

void ms_yaml_close(ms_yaml_reader *reader) {
  yaml_event_delete(&reader->current);
  yaml_parser_delete(&reader->parser);
  free(reader);
}

/* An encoding error has an offset but no line. */
static int problem_line(const ms_yaml_reader *reader) {
  if (reader->parser.error != YAML_READER_ERROR) return (int)reader->parser.problem_mark.line + 1;
  int line = 1;
  for (size_t i = 0; i < reader->parser.problem_offset && i < reader->length; i++) line += reader->text[i] == '\n';
  return line;
}

static ms_yaml_event failure(ms_yaml_reader *reader) {
  const yaml_parser_t *parser = &reader->parser;
  const char *problem = parser->problem ? parser->problem : "out of memory";
  if (parser->context) {
    (void)snprintf(reader->problem, sizeof reader->problem, "%s (%s from line %zu)", problem, parser->context,
                   parser->context_mark.line + 1);
    problem = reader->problem;
  }
  return (ms_yaml_event){
      .kind = MS_YAML_ERROR, .line = problem_line(reader), .text = problem, .length = strlen(problem)};
}

static ms_yaml_event flat(const yaml_event_t *from, ms_yaml_kind kind, const yaml_char_t *tag,
                          const yaml_char_t *anchor) {
  return (ms_yaml_event){.kind = (int)kind,
                         .line = (int)from->start_mark.line + 1,
                         .tag = (const char *)tag,
                         .anchor = (const char *)anchor};
}

/* Returns false for the events that only frame a document. */
static bool translate(const yaml_event_t *from, ms_yaml_event *event) {
  switch (from->type) {
  case YAML_SCALAR_EVENT:
    *event = flat(from, MS_YAML_SCALAR, from->data.scalar.tag, from->data.scalar.anchor);
    event->text = (const char *)from->data.scalar.value;
    event->length = from->data.scalar.length;
    event->plain = from->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
    return true;
  case YAML_ALIAS_EVENT: *event = flat(from, MS_YAML_ALIAS, NULL, from->data.alias.anchor); return true;
  case YAML_SEQUENCE_START_EVENT:
    *event = flat(from, MS_YAML_LIST, from->data.sequence_start.tag, from->data.sequence_start.anchor);
    return true;
  case YAML_MAPPING_START_EVENT:
    *event = flat(from, MS_YAML_MAP, from->data.mapping_start.tag, from->data.mapping_start.anchor);
    return true;
  case YAML_SEQUENCE_END_EVENT:
  case YAML_MAPPING_END_EVENT: *event = flat(from, MS_YAML_CLOSE, NULL, NULL); return true;
  case YAML_STREAM_END_EVENT:
  case YAML_NO_EVENT: *event = flat(from, MS_YAML_FINISHED, NULL, NULL); return true;
  default: return false;
  }
}

void ms_yaml_next(ms_yaml_reader *reader, ms_yaml_event *event) {
  do {
    yaml_event_delete(&reader->current);
    if (!yaml_parser_parse(&reader->parser, &reader->current)) {
      *event = failure(reader);
      return;
    }
  } while (!translate(&reader->current, event));
}
