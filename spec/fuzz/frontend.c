/* Fuzzes the framing of a client's messages. Where the input is cut must not change what is found in it. */
#include "fuzz.h"

enum { LIMIT = 2048, HEADER = 5, STARTUP_HEADER = 8 };

static ms_frontend_status find(const uint8_t *data, size_t size, bool is_startup, ms_frontend_message *message) {
  uint8_t *exact = allocate(size);
  memcpy(exact, data, size);
  ms_frontend_status status =
      is_startup ? ms_frontend_startup(exact, size, message) : ms_frontend_next(exact, size, LIMIT, message);
  free(exact);
  return status;
}

/* Returns the size of the first message, or 0 if there is none. */
static size_t check_first(const uint8_t *data, size_t size, bool is_startup) {
  ms_frontend_message message, again;
  ms_frontend_status status = find(data, size, is_startup, &message);
  /* No client can make the server collect more than the limit. */
  if (status == MS_FRONTEND_PARTIAL) REQUIRE(size < (is_startup ? MS_FRONTEND_MAX_SMALL : LIMIT + HEADER));
  ms_frontend_status of_half = find(data, size / 2, is_startup, &again);
  REQUIRE(of_half == MS_FRONTEND_PARTIAL || of_half == status);
  if (status != MS_FRONTEND_COMPLETE) return 0;

  size_t whole = message.size + (size_t)(is_startup ? STARTUP_HEADER : HEADER);
  REQUIRE(whole <= size);
  REQUIRE(find(data, whole, is_startup, &again) == MS_FRONTEND_COMPLETE);
  REQUIRE(again.type == message.type && again.size == message.size);
  REQUIRE(find(data, whole - 1, is_startup, &again) == MS_FRONTEND_PARTIAL);
  if (!is_startup && message.type == 'Q') REQUIRE(memchr(data + HEADER, 0, message.size) == data + whole - 1);
  return whole;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  check_first(data, size, true);
  for (size_t at = 0, taken = 1; taken > 0; at += taken) taken = check_first(data + at, size - at, false);
  return 0;
}
