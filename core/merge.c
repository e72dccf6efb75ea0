/* Merges sorted runs of DataRow messages, comparing their text as PostgreSQL compares the values. */
#include "merge.h"

#include <string.h>

#include "rows.h"
#include "wire.h"

static ms_sort_value *values_of(const ms_merge *merge, int32_t input) {
  return merge->values + (size_t)input * (size_t)merge->key_count;
}

static bool precedes(const ms_merge *merge, int32_t left, int32_t right) {
  const ms_sort_value *ours = values_of(merge, left), *theirs = values_of(merge, right);
  for (int32_t i = 0; i < merge->key_count; i++) {
    const ms_merge_key *key = &merge->keys[i];
    if (ours[i].is_null != theirs[i].is_null) return ours[i].is_null == key->nulls_first;
    int order = ours[i].is_null ? 0 : ms_sort_compare(key->kind, &ours[i], &theirs[i]);
    if (order != 0) return (order < 0) != key->descending;
  }
  return left < right;
}

static bool read_head(ms_merge *merge, int32_t index) {
  ms_rows_field fields[MS_WIRE_MAX_COLUMNS];
  ms_merge_input *input = &merge->inputs[index];
  if (merge->columns > MS_WIRE_MAX_COLUMNS) return false;
  input->stop = ms_rows_fields(input->bytes, input->size, input->at, merge->columns, fields);
  if (input->stop == 0) return false;
  ms_sort_value *values = values_of(merge, index);
  for (int32_t i = 0; i < merge->key_count; i++) {
    const ms_merge_key *key = &merge->keys[i];
    if (key->column < 0 || key->column >= merge->columns) return false;
    ms_rows_field field = fields[key->column];
    if (!ms_sort_read(key->kind, input->bytes + field.start, field.length, &values[i])) return false;
  }
  return true;
}

static void sift_down(ms_merge *merge) {
  int32_t *heap = merge->heap, sinking = heap[0], at = 0;
  for (int32_t child = 1; child < merge->heap_size; child = 2 * at + 1) {
    if (child + 1 < merge->heap_size && precedes(merge, heap[child + 1], heap[child])) child++;
    if (precedes(merge, sinking, heap[child])) break;
    heap[at] = heap[child];
    at = child;
  }
  heap[at] = sinking;
}

bool ms_merge_feed(ms_merge *merge, int32_t input, const char *bytes, size_t size) {
  if (size > INT32_MAX) return false;
  merge->inputs[input] = (ms_merge_input){.bytes = bytes, .size = (uint32_t)size};
  if (!read_head(merge, input)) return false;
  int32_t *heap = merge->heap, at = merge->heap_size++;
  for (; at > 0 && precedes(merge, input, heap[(at - 1) / 2]); at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
  heap[at] = input;
  return true;
}

bool ms_merge_fill(ms_merge *merge, uint8_t *out, size_t capacity) {
  merge->starved = -1;
  merge->rows = merge->size = 0;
  while (merge->heap_size > 0 && merge->starved < 0) {
    int32_t first = merge->heap[0];
    ms_merge_input *input = &merge->inputs[first];
    uint32_t size = input->stop - input->at;
    if (size > capacity - merge->size) break;
    memcpy(out + merge->size, input->bytes + input->at, size);
    merge->size += size;
    merge->rows++;
    input->at = input->stop;
    if (input->at == input->size) {
      merge->starved = first;
      merge->heap[0] = merge->heap[--merge->heap_size];
    } else if (!read_head(merge, first)) {
      return false;
    }
    sift_down(merge);
  }
  return true;
}
