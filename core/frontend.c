/* Frames and checks what a client of `moonshard serve` sends: the frontend messages of protocol 3.0. No I/O. */
#include "frontend.h"

#include "bytes.h"

enum { LENGTH_SIZE = 4, STARTUP_HEADER = 8, MAJOR_VERSION = 3 };

/* A count of 16 bits, and that many items of one width. */
static void skip_list(ms_reader *body, size_t width) {
  size_t count = ms_read_integer(body, 2);
  ms_read_skip(body, count * width);
}

/* The format codes and the values of Bind and FunctionCall. A length of -1 is NULL. */
static void skip_values(ms_reader *body) {
  skip_list(body, 2);
  for (uint32_t left = ms_read_integer(body, 2); left > 0 && !body->failed; left--) {
    uint32_t length = ms_read_integer(body, 4);
    if (length != UINT32_MAX) ms_read_skip(body, length);
  }
}

static bool is_well_formed(int type, ms_reader body) {
  switch (type) {
  case 'd': /* CopyData */
  case 'p': /* a step of authentication, whose layout depends on the step */ return true;
  case 'Q': /* Query */
  case 'f': /* CopyFail */ ms_read_string(&body); break;
  case 'P': /* Parse */
    ms_read_string(&body);
    ms_read_string(&body);
    skip_list(&body, 4);
    break;
  case 'B': /* Bind */
    ms_read_string(&body);
    ms_read_string(&body);
    skip_values(&body);
    skip_list(&body, 2);
    break;
  case 'D': /* Describe */
  case 'C': /* Close */
    ms_read_skip(&body, 1);
    ms_read_string(&body);
    break;
  case 'E': /* Execute */
    ms_read_string(&body);
    ms_read_skip(&body, 4);
    break;
  case 'F': /* FunctionCall */
    ms_read_skip(&body, 4);
    skip_values(&body);
    ms_read_skip(&body, 2);
    break;
  default: /* Flush, Sync, Terminate and CopyDone are empty. */ break;
  }
  return ms_read_all(&body);
}

static bool is_one_of(int type, const char *letters) {
  return type != 0 && strchr(letters, type) != NULL;
}

ms_frontend_status ms_frontend_next(const uint8_t *data, size_t size, uint32_t limit, ms_frontend_message *message) {
  if (size == 0) return MS_FRONTEND_PARTIAL;
  ms_reader reader = ms_reader_of(data, size);
  int type = message->type = (int32_t)ms_read_integer(&reader, 1);
  bool may_be_large = is_one_of(type, "BPQdFf");
  if (!may_be_large && !is_one_of(type, "SEDCHXcp")) return MS_FRONTEND_BAD_TYPE;
  uint32_t length = ms_read_integer(&reader, LENGTH_SIZE);
  if (reader.failed) return MS_FRONTEND_PARTIAL;
  if (length < LENGTH_SIZE || length > INT32_MAX) return MS_FRONTEND_BAD_LENGTH;
  message->size = length - LENGTH_SIZE;
  if (!may_be_large && message->size > MS_FRONTEND_MAX_SMALL) return MS_FRONTEND_BAD_LENGTH;
  if (message->size > limit) return MS_FRONTEND_TOO_LARGE;
  if (message->size > size - reader.at) return MS_FRONTEND_PARTIAL;
  bool ok = is_well_formed(type, ms_reader_of(data + reader.at, message->size));
  return ok ? MS_FRONTEND_COMPLETE : MS_FRONTEND_BAD_BODY;
}

ms_frontend_status ms_frontend_startup(const uint8_t *data, size_t size, ms_frontend_message *message) {
  ms_reader reader = ms_reader_of(data, size);
  uint32_t length = ms_read_integer(&reader, LENGTH_SIZE);
  if (reader.failed) return MS_FRONTEND_PARTIAL;
  if (length < STARTUP_HEADER || length > MS_FRONTEND_MAX_SMALL) return MS_FRONTEND_BAD_LENGTH;
  if (length > size) return MS_FRONTEND_PARTIAL;
  uint32_t code = ms_read_integer(&reader, 4);
  message->type = (int32_t)code;
  message->size = length - STARTUP_HEADER;
  if (code >> 16 != MAJOR_VERSION) return MS_FRONTEND_COMPLETE;
  /* Pairs of a name and a value, up to an empty name. */
  ms_reader body = ms_reader_of(data + STARTUP_HEADER, message->size);
  while (ms_read_string(&body) > 0) ms_read_string(&body);
  return ms_read_all(&body) ? MS_FRONTEND_COMPLETE : MS_FRONTEND_BAD_BODY;
}
