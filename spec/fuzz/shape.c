/* Fuzzes all that reads a statement: the lexer, the shape, its literals as keys, and the guarded parser. */
#include "fuzz.h"

static void check_tokens(const char *text, size_t size) {
  ms_lexer lexer = {.text = text};
  uint32_t reached = 0;
  for (ms_token token = ms_lex_next(&lexer); token.kind != MS_TOKEN_END; token = ms_lex_next(&lexer)) {
    REQUIRE(reached <= token.start && token.start < token.stop && token.stop <= size);
    reached = token.stop;
  }
}

static void check_slots(const ms_shape *shape) {
  for (int32_t i = 1; i <= shape->slot_count; i++) {
    const ms_slot *slot = &shape->slots[i];
    REQUIRE(slot[-1].stop <= slot->start && slot->start < slot->stop && slot->stop <= shape->length);
    if (slot->kind != MS_SHAPE_LIST) continue;
    REQUIRE(slot->count > 0 && slot->first_item + slot->count <= shape->item_count);
    REQUIRE(slot->first_cell + slot->count * (slot->arity ? slot->arity : 1) <= shape->cell_count);
    REQUIRE(shape->items[slot->first_item].start == slot->start);
    REQUIRE(shape->items[slot->first_item + slot->count - 1].stop == slot->stop);
  }
}

static void read_as_key(const char *string, size_t length) {
  char *text = terminated(string, length), uuid[MS_KEY_UUID_LENGTH];
  int64_t integer;
  ms_key_time time;
  ms_key_read_integer(text, length, &integer);
  ms_key_read_time(text, length, &time);
  if (ms_key_read_uuid(text, length, uuid)) ms_hash_partition_uuid(uuid, sizeof uuid);
  ms_key_hash_string(text, length);
  ms_hash_partition_bytes(text, length);
  free(text);
}

static void check_cells(ms_shape *shape) {
  for (int32_t i = 0; i < shape->cell_count; i++) {
    const ms_cell *cell = &shape->cells[i];
    REQUIRE((i ? cell[-1].stop : 0) <= cell->start && cell->start < cell->stop && cell->stop <= shape->length);
    if (cell->kind == MS_SHAPE_PARAM) REQUIRE(cell->value >= 1 && cell->value <= shape->max_param);
    if (cell->kind != MS_SHAPE_STRING || ms_shape_string(shape, i) != MS_TEXT_OK) continue;
    read_as_key(shape->string, (size_t)shape->string_length);
  }
}

static void parse(const ms_shape *shape) {
  ms_parse parser = {0};
  if (ms_parse_tokens(&parser, shape) == MS_TEXT_OK && ms_parse_tree(&parser, shape) == MS_TEXT_SYNTAX) {
    REQUIRE(parser.fault <= shape->length);
  }
  ms_parse_free(&parser);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  char *text = terminated(data, size);
  ms_shape shape = {0};
  if (ms_lex_valid_prefix(text, size) == size) check_tokens(text, size);
  if (ms_shape_scan(&shape, text, size) == MS_TEXT_OK) {
    check_slots(&shape);
    check_cells(&shape);
    parse(&shape);
  }
  ms_shape_free(&shape);
  free(text);
  return 0;
}
