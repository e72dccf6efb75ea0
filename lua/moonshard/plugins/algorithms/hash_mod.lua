-- HASH_MOD: the magnitude of the key's Java hashCode, modulo the number of shards.
local keys = require "moonshard.key"
local numbered = require "moonshard.plugins.algorithms.numbered"

local java = keys.java

return {
  kind = "algorithm",
  name = "HASH_MOD",
  partial = true,
  props = {
    ["sharding-count"] = { type = "integer", min = 1, max = 2147483647, required = true },
    ["java-type"] = { type = "string", one_of = java.classes },
    zone = { type = "string", default = "UTC" },
  },

  count = function(props)
    return props["sharding-count"]
  end,

  new = function(props, targets)
    local count, override, in_zone = props["sharding-count"], props["java-type"], keys.zone(props.zone)
    local names = numbered(targets, count)
    return {
      by_value = override ~= nil, -- a negative Integer and Long hash differently
      exact = function(key, type_name)
        local class, value = java.object(key, type_name, override, in_zone)
        return class and names[math.abs(java.hash[class](value, in_zone)) % count]
      end,
    }
  end,
}
