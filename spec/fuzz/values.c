/* Fuzzes the readers of JSON and of arrays, and checks that a quoted string reads back. */
#include "fuzz.h"

/* What the Lua side relies on, since it checks no bounds. */
static void check_nodes(const ms_values *values, size_t size) {
  REQUIRE(values->count >= 1 && values->nodes[0].depth == 1 && values->nodes[0].position == 1);
  for (int32_t i = 0; i < values->count; i++) {
    const ms_value_node *node = &values->nodes[i];
    REQUIRE(i == 0 || (node->parent >= 0 && node->parent < i && node->depth == values->nodes[node->parent].depth + 1));
    REQUIRE((size_t)node->key + (size_t)node->key_size <= size && (size_t)node->start + (size_t)node->size <= size);
  }
}

static void check_quoting(ms_values *values, const char *text, size_t size) {
  size_t quoted_size = ms_values_quote_json(text, size, NULL);
  if (quoted_size == 0) return;
  uint8_t *quoted = malloc(quoted_size);
  REQUIRE(quoted && ms_values_quote_json(text, size, quoted) == quoted_size);
  REQUIRE(ms_values_read_json(values, (const char *)quoted, quoted_size));
  REQUIRE((size_t)values->nodes[0].size == size && memcmp(values->text, text, size) == 0);
  free(quoted);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  const char *text = (const char *)data;
  ms_values values = {0};
  if (ms_values_read_json(&values, text, size)) check_nodes(&values, size);
  if (ms_values_read_array(&values, text, size, ',', size % 2 == 0)) check_nodes(&values, size);
  check_quoting(&values, text, size);
  ms_values_free(&values);
  return 0;
}
