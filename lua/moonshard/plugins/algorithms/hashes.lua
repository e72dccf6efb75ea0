-- PG_HASH, which places keys as a hash-partitioned table does, and JUMP_HASH, which moves few when it gains a shard.
local bytea = require "moonshard.key.bytea"
local errors = require "moonshard.util.errors"
local hash = require "moonshard.ffi.hash"
local numbered = require "moonshard.plugins.algorithms.numbered"

local IS_INTEGER = { int2 = true, int4 = true, int8 = true }

local function hashed(key, type_name)
  local of_type = hash.partition[type_name]
  if not of_type then errors.raise("bad_rules", "it takes integer, text, bytea and uuid keys, not %s", type_name) end
  return (of_type(type_name == "bytea" and bytea.bytes(key) or key))
end

-- By the numbers that end the names if they run from 0, else by position.
local function by_index(targets, count)
  local names = numbered(targets, count)
  for index = 0, count - 1 do
    if not names[index] then
      if count ~= #targets then errors.raise("bad_rules", "it has %d shards but %d targets", count, #targets) end
      return table.move(targets, 1, count, 0, {})
    end
  end
  return names
end

local function plugin(name, index_of)
  return {
    kind = "algorithm",
    name = name,
    props = { ["sharding-count"] = { type = "integer", min = 1, max = 2147483647 } },
    count = function(props)
      return props["sharding-count"] or errors.raise("bad_rules", "an auto table needs the prop sharding-count")
    end,
    new = function(props, targets)
      local count = props["sharding-count"] or #targets
      local names = by_index(targets, count)
      return { by_value = true, exact = function(key, type_name) return names[index_of(key, type_name, count)] end }
    end,
  }
end

return {
  partition = plugin("PG_HASH", function(key, type_name, count)
    return (tonumber(hashed(key, type_name) % count))
  end),
  jump = plugin("JUMP_HASH", function(key, type_name, count)
    return (hash.jump(IS_INTEGER[type_name] and key or hashed(key, type_name), count))
  end),
}
