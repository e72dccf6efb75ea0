-- MOD: the key, or some of its digits, modulo the number of shards.
local keys = require "moonshard.key"
local numbered = require "moonshard.plugins.algorithms.numbered"

local java = keys.java

local MAX_WALK = 65536
local IS_INTEGER = { int2 = true, int4 = true, int8 = true }

-- Text may have any number of digits.
local function text_modulo(text, count)
  local sign = text:byte(1)
  local first, rest = (sign == 43 or sign == 45) and 2 or 1, 0
  if first > #text then return nil end
  for i = first, #text do
    local digit = text:byte(i) - 48
    if digit < 0 or digit > 9 then return nil end
    rest = (rest * 10 + digit) % count
  end
  return sign == 45 and (count - rest) % count or rest
end

return {
  kind = "algorithm",
  name = "MOD",
  partial = true,
  props = {
    ["sharding-count"] = { type = "integer", min = 1, max = 2147483647, required = true },
    ["start-offset"] = { type = "integer", min = 0, max = 2147483647, default = 0 },
    ["stop-offset"] = { type = "integer", min = 0, max = 2147483647, default = 0 },
    ["zero-padding"] = { type = "boolean", default = false },
    ["java-type"] = { type = "string", one_of = java.classes },
    zone = { type = "string", default = "UTC" },
  },

  count = function(props)
    return props["sharding-count"]
  end,

  new = function(props, targets)
    local count, start, stop = props["sharding-count"], props["start-offset"], props["stop-offset"]
    local override, in_zone = props["java-type"], keys.zone(props.zone)
    local names = numbered(targets, count, props["zero-padding"] and #keys.text(count - 1) or 0)
    local whole = start == 0 and stop == 0

    local function exact(key, type_name)
      if whole and IS_INTEGER[type_name] then return names[keys.mod(key, count)] end
      local class, value = java.object(key, type_name, override, in_zone)
      if not class then return nil end
      if whole and (class == "BigInteger" or class == "BigDecimal") then
        return names[keys.mod(java.long_value(value), count)]
      end
      local text = java.text[class](value)
      return names[text_modulo(java.substring(text, start, java.length(text) - stop), count)]
    end

    local function range(low, high, type_name)
      if not (whole and low and high and IS_INTEGER[type_name]) then return nil end
      if low > high then return {} end
      local span = 0LL + high - low -- negative if it overflows
      if span < 0 or span >= math.min(count - 1, MAX_WALK) then return nil end
      local list, first = {}, keys.mod(low, count)
      for index = first, first + keys.narrow(span) do list[#list + 1] = names[index % count] end
      return list
    end

    return { exact = exact, range = range, by_value = true, key_period = whole and count or nil }
  end,
}
