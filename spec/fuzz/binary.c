/* Fuzzes the converters between text and binary. The first two bytes are a type's OID. A value that converts must do so
 * in exactly the room that it takes, and must not fit in less. */
#include "fuzz.h"

typedef int32_t converter(uint32_t type, const char *bytes, size_t size, uint8_t *out, size_t room);

static int32_t run(converter *convert, uint32_t type, const uint8_t *data, size_t size, size_t room) {
  uint8_t *out = allocate(room);
  int32_t outcome = convert(type, (const char *)data, size, out, room);
  free(out);
  return outcome;
}

static int32_t as_row(uint32_t type, const char *bytes, size_t size, uint8_t *out, size_t room) {
  int32_t column = 0;
  return ms_binary_rows(bytes, size, 1, &type, out, room, &column);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (size < 2) return 0;
  converter *const converters[] = {ms_binary_to_text, ms_binary_from_text, as_row};
  uint32_t type = (uint32_t)data[0] << 8 | data[1];
  for (size_t i = 0; i < 3; i++) {
    int32_t needed = run(converters[i], type, data + 2, size - 2, 4096);
    if (needed <= 0) continue;
    REQUIRE(run(converters[i], type, data + 2, size - 2, (size_t)needed) == needed);
    REQUIRE(run(converters[i], type, data + 2, size - 2, (size_t)needed - 1) == MS_BINARY_NO_ROOM);
  }
  return 0;
}
