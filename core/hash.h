/* Hashes that place keys: PostgreSQL's for hash partitions, and jump consistent hash. */
#ifndef MS_HASH_H
#define MS_HASH_H

#include "api.h"

/* What a little-endian PostgreSQL divides by the modulus, for a partition key of one column. */
MS_API uint64_t ms_hash_partition_bytes(const char *bytes, size_t length);
MS_API uint64_t ms_hash_partition_integer(int64_t value);

/* `uuid` is in lower case, with or without hyphens. */
MS_API uint64_t ms_hash_partition_uuid(const char *uuid, size_t length);

/* Lamping and Veach's jump consistent hash: a bucket from 0 to `buckets` - 1. */
MS_API int32_t ms_hash_jump(uint64_t key, int32_t buckets);

#endif
