/* Frames and checks what a client of `moonshard serve` sends: the frontend messages of protocol 3.0. No I/O. */
#ifndef MS_FRONTEND_H
#define MS_FRONTEND_H

#include "api.h"

/* PostgreSQL's bound on a start-up packet, and on messages that hold no SQL and no data. */
enum { MS_FRONTEND_MAX_SMALL = 10000 };

typedef enum {
  MS_FRONTEND_COMPLETE,
  MS_FRONTEND_PARTIAL,
  MS_FRONTEND_BAD_TYPE,
  MS_FRONTEND_BAD_LENGTH,
  MS_FRONTEND_TOO_LARGE,
  MS_FRONTEND_BAD_BODY
} ms_frontend_status;

typedef struct {
  int32_t type;  /* its letter; for a start-up packet, the protocol version or the request's code */
  uint32_t size; /* of the body, which follows a header of 5 bytes, or of 8 in a start-up packet */
} ms_frontend_message;

/* Finds the first message. It is complete only if its strings, counts and lengths fill the body exactly. A bad type or
 * length is reported from the header alone, so that the caller never collects more than `limit` bytes. */
MS_API MS_CHECKED ms_frontend_status ms_frontend_next(const uint8_t *data, size_t size, uint32_t limit,
                                                      ms_frontend_message *message);

/* The same for the packets that open a connection, which have no type letter. */
MS_API MS_CHECKED ms_frontend_status ms_frontend_startup(const uint8_t *data, size_t size,
                                                         ms_frontend_message *message);

#endif
