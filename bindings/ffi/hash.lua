-- PostgreSQL's partition hash, and jump consistent hash.
local core = require "moonshard.ffi.core"

local hash = {}

local function of_text(text)
  return (core.ms_hash_partition_bytes(text, #text))
end

local function of_integer(value)
  return (core.ms_hash_partition_integer(value))
end

---By column type. Each takes a canonical key, or the bytes of a bytea, and gives a uint64.
---@type table<string, fun(key: any): integer>
hash.partition = {
  int2 = of_integer, int4 = of_integer, int8 = of_integer, text = of_text, varchar = of_text, bpchar = of_text,
  citext = of_text, bytea = of_text,
  uuid = function(text) return (core.ms_hash_partition_uuid(text, #text)) end,
}

---@param key integer any 64 bits
---@param buckets integer
---@return integer bucket from 0
function hash.jump(key, buckets)
  return (core.ms_hash_jump(0LL + key, buckets))
end

return hash
