/* Fuzzes the YAML reader, under the bound on depth that its caller keeps. */
#include "fuzz.h"

enum { MAX_DEPTH = 64 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  ms_yaml_reader *reader = ms_yaml_open((const char *)data, size);
  REQUIRE(reader);
  ms_yaml_event event;
  int depth = 0;
  do {
    ms_yaml_next(reader, &event);
    depth += (event.kind == MS_YAML_LIST || event.kind == MS_YAML_MAP) - (event.kind == MS_YAML_CLOSE);
    REQUIRE(depth >= 0 && event.line >= 1);
    if (event.kind == MS_YAML_SCALAR || event.kind == MS_YAML_ERROR) free(terminated(event.text, event.length));
    if (event.kind == MS_YAML_ALIAS) REQUIRE(event.anchor && strlen(event.anchor) > 0);
    if (event.kind == MS_YAML_FINISHED) REQUIRE(depth == 0);
  } while (event.kind != MS_YAML_ERROR && event.kind != MS_YAML_FINISHED && depth <= MAX_DEPTH);
  ms_yaml_close(reader);
  return 0;
}
