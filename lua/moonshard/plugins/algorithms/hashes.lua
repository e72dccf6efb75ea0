-- PG_HASH, which places keys as a hash-partitioned table does, and JUMP_HASH, which moves few when it gains a shard.
local keys = require "moonshard.key"
local numbered = require "moonshard.plugins.algorithms.numbered"
local plugin = require "moonshard.plugin"

local IS_INTEGER = { int2 = true, int4 = true, int8 = true }

local function hashed(key, type_name)
  return keys.pg_hash(key, type_name)
    or plugin.fail("F0000", "it takes integer, text, bytea and uuid keys, not %s", type_name)
end

-- Shard 1 is t_1 if the targets are numbered t_0, t_1, ... With any other names it is the second target listed.
local function by_index(targets, count)
  local names = numbered(targets, count)
  for index = 0, count - 1 do
    if not names[index] then
      if count ~= #targets then plugin.fail("F0000", "it has %d shards but %d targets", count, #targets) end
      return table.move(targets, 1, count, 0, {})
    end
  end
  return names
end

local function algorithm(name, index_of)
  return {
    kind = "algorithm",
    name = name,
    props = { ["sharding-count"] = { type = "integer", min = 1, max = 2147483647 } },
    count = function(props)
      return props["sharding-count"] or plugin.fail("F0000", "an auto table needs the prop sharding-count")
    end,
    new = function(props, targets)
      local count = props["sharding-count"] or #targets
      local names = by_index(targets, count)
      return { by_value = true, exact = function(key, type_name) return names[index_of(key, type_name, count)] end }
    end,
  }
end

return {
  partition = algorithm("PG_HASH", function(key, type_name, count)
    return (tonumber(hashed(key, type_name) % count))
  end),
  jump = algorithm("JUMP_HASH", function(key, type_name, count)
    return (keys.jump_hash(IS_INTEGER[type_name] and key or hashed(key, type_name), count))
  end),
}
