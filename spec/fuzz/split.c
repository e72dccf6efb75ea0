/* Fuzzes the COPY splitter. The first byte chooses the format and the second the size of the chunks, which must not
 * change the rows that are found. */
#include "fuzz.h"

enum { ROWS = 3, FIELDS = 8 };

static const ms_split FORMATS[] = {
    {.format = MS_SPLIT_TEXT, .delimiter = '\t', .null = "\\N", .null_length = 2},
    {.format = MS_SPLIT_CSV, .delimiter = ',', .quote = '"', .escape = '"', .null = ""},
    {.format = MS_SPLIT_CSV, .delimiter = ';', .quote = '\'', .escape = '\\', .null = "-", .null_length = 1},
    {.format = MS_SPLIT_BINARY, .null = ""},
};

static void read_rows(const ms_split *split, const uint8_t *data, const ms_split_row *rows, uint32_t count) {
  ms_split_field fields[FIELDS];
  int64_t values[ROWS];
  bool flags[ROWS];
  ms_split_integers(split, data, rows, count, fields, 2, values, flags);
  ms_split_contains(split, data, rows, count, fields, 1, "wy", flags);
  for (uint32_t i = 0; i < count; i++) {
    uint32_t found = ms_split_fields(split, data, &rows[i], fields, FIELDS);
    for (uint32_t n = 0; n < found; n++) {
      uint8_t *out = allocate(fields[n].length > 0 ? (size_t)fields[n].length : 0);
      REQUIRE(ms_split_value(split, data, &rows[i], &fields[n], out) <= fields[n].length);
      free(out);
    }
    ms_split_row rest = rows[i];
    if (split->format != MS_SPLIT_BINARY) ms_split_drop_fields(split, data, &rest, 1, 2);
    REQUIRE(rest.length <= rows[i].length && rest.start + rest.length == rows[i].start + rows[i].length);
  }
}

static ms_split split_all(ms_split split, const uint8_t *data, uint32_t size, uint32_t step, ms_split_bucket *bucket) {
  static const int32_t targets[ROWS] = {0};
  uint32_t start = 0, stop = step < size ? step : size;
  while (!split.fault && !split.has_ended) {
    uint8_t *given = allocate(stop - start);
    memcpy(given, data + start, stop - start);
    ms_split_row rows[ROWS];
    uint32_t count = ms_split_scan(&split, given, stop - start, stop == size, rows, ROWS);
    REQUIRE(split.taken <= stop - start);
    read_rows(&split, given, rows, count);
    ms_split_deal(&split, given, rows, count, targets, bucket);
    free(given);
    start += split.taken;
    if (count == 0 && stop == size) break;
    if (count == 0) stop = size - stop > step ? stop + step : size;
  }
  return split;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (size < 2) return 0;
  ms_split format = FORMATS[data[0] % 4], ends[2];
  uint32_t length = (uint32_t)size - 2, steps[2] = {length, data[1] + 1U};
  ms_split_bucket buckets[2];
  for (int i = 0; i < 2; i++) {
    buckets[i] = (ms_split_bucket){.data = allocate(size), .lines = allocate(size * sizeof(int64_t))};
    ends[i] = split_all(format, data + 2, length, steps[i], &buckets[i]);
  }
  REQUIRE(ends[0].fault == ends[1].fault && ends[0].line == ends[1].line && ends[0].has_ended == ends[1].has_ended);
  REQUIRE(buckets[0].size == buckets[1].size && memcmp(buckets[0].data, buckets[1].data, size) == 0);
  REQUIRE(memcmp(buckets[0].lines, buckets[1].lines, size * sizeof(int64_t)) == 0);
  for (int i = 0; i < 2; i++) {
    free(buckets[i].data);
    free(buckets[i].lines);
  }
  return 0;
}
