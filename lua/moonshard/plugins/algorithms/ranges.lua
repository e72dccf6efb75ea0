-- VOLUME_RANGE, BOUNDARY_RANGE and AUTO_INTERVAL: the index of a key's target rises with the key.
local keys = require "moonshard.key"
local numbered = require "moonshard.plugins.algorithms.numbered"
local plugin = require "moonshard.plugin"

local MAX_COUNT = 2147483647
local IS_NUMBER = { int2 = true, int4 = true, int8 = true, numeric = true }
local IS_TIME = { date = true, timestamp = true, timestamptz = true }
local DATE_TIME = keys.date_pattern "yyyy-MM-dd HH:mm:ss"
local REQUIRED_TEXT = { type = "string", required = true } -- an integer prop would stop at 2^53

---How one algorithm cuts up its keys.
---@class moonshard.Scale
---@field count integer
---@field read fun(key: any, type: string): integer? the key's place on the scale
---@field index fun(place: integer): integer
---@field ends fun(low: any, high: any, type: string): integer?, integer? the places between which a range lies

---@param scale_of fun(props: table): moonshard.Scale
local function algorithm(name, schema, scale_of)
  local function new(props, targets)
    local scale = scale_of(props)
    local read, index, names = scale.read, scale.index, numbered(targets, scale.count)
    local last = table.maxn(names)
    local function exact(key, type_name)
      local place = read(key, type_name)
      return place and names[index(place)]
    end
    local function range(low, high, type_name)
      low, high = scale.ends(low, high, type_name)
      if not low and not high then return nil end
      local list = {}
      for i = low and index(low) or 0, math.min(high and index(high) or last, last) do list[#list + 1] = names[i] end
      return list
    end
    return { exact = exact, range = range, by_value = true }
  end
  local function count(props) return scale_of(props).count end
  return { kind = "algorithm", name = name, partial = true, props = schema, count = count, new = new }
end

local function parse_long(text)
  return text:find "^[-+]?%d+$" and keys.parse(text, "int8") --[[@as integer?]] or nil
end

local function long_prop(name, text)
  return parse_long(text) or plugin.fail("F0000", "%s: %q is not a 64-bit integer", name, text)
end

local function read_long(key, type_name)
  if type(key) == "string" then return parse_long(key) end
  return IS_NUMBER[type_name] and key or nil
end

-- In `id < 2.5` the bound is no 64-bit integer and arrives as text. That end of the range is then treated as open.
local function long_ends(low, high, type_name)
  if not IS_NUMBER[type_name] then return nil, nil end
  return type(low) ~= "string" and low or nil, type(high) ~= "string" and high or nil
end

local function volume_scale(props)
  local lower, upper = long_prop("range-lower", props["range-lower"]), long_prop("range-upper", props["range-upper"])
  local volume = long_prop("sharding-volume", props["sharding-volume"])
  -- Unsigned, because the distance between two bigints may not be one.
  local function distance(value) return 0ULL + (0LL + value - lower) end
  if volume < 1 or upper <= lower or distance(upper) < 0LL + volume then
    plugin.fail("F0000", "sharding-volume must be from 1 to range-upper minus range-lower")
  end
  local count = tonumber((distance(upper) - 1) / (0LL + volume)) + 3
  if count > MAX_COUNT then plugin.fail("F0000", "sharding-volume gives too many shards") end
  local function index(value)
    if value < lower then return 0 end
    return value >= upper and count - 1 or 1 + tonumber(distance(value) / (0LL + volume))
  end
  return { count = count, read = read_long, index = index, ends = long_ends }
end

local function boundary_scale(props)
  local bounds = {}
  for text in props["sharding-ranges"]:gmatch "%s*([^,%s][^,]*)" do
    bounds[#bounds + 1] = 0LL + long_prop("sharding-ranges", (text:gsub("%s+$", "")))
  end
  if not bounds[1] then plugin.fail("F0000", "sharding-ranges is empty") end
  table.sort(bounds)
  local function index(value)
    local below, above = 0, #bounds
    while below < above do
      local middle = math.ceil((below + above) / 2)
      if bounds[middle] <= value then below = middle else above = middle - 1 end
    end
    return below
  end
  return { count = #bounds + 1, read = read_long, index = index, ends = long_ends }
end

local function seconds_of(micros)
  return tonumber(keys.div(micros, 1000000)) --[[@as integer]]
end

local function seconds_prop(props, name)
  local time = DATE_TIME:parse(props[name])
  if not time then plugin.fail("F0000", "%s %q is not written as %s", name, props[name], DATE_TIME.source) end
  return seconds_of(time --[[@as integer]])
end

local function time_scale(props)
  local lower, upper = seconds_prop(props, "datetime-lower"), seconds_prop(props, "datetime-upper")
  if upper < lower then plugin.fail("F0000", "datetime-upper is before datetime-lower") end
  local step, in_zone = props["sharding-seconds"], keys.zone(props.zone)
  local count = math.floor((upper - lower) / step) + 2
  local function read(key, type_name)
    if type(key) == "string" then return (DATE_TIME:parse(key:sub(1, #DATE_TIME.source))) end
    return type_name == "timestamptz" and in_zone:to_local(key) or IS_TIME[type_name] and key or nil
  end
  -- ShardingSphere rounds to two decimals first, so a shard keeps the first 0.5% of the next one's time.
  local function index(micros)
    local rounded = tonumber(("%.2f"):format((seconds_of(micros) - lower) / step)) --[[@as number]]
    return rounded <= 0 and 0 or math.min(math.ceil(rounded), count - 1)
  end
  local function ends(low, high, type_name)
    if not IS_TIME[type_name] then return nil, nil end
    if type_name ~= "timestamptz" then return low, high end
    return low and in_zone:earliest_from(low), high and in_zone:latest_until(high)
  end
  return { count = count, read = read, index = index, ends = ends }
end

return {
  volume = algorithm("VOLUME_RANGE", {
    ["range-lower"] = REQUIRED_TEXT, ["range-upper"] = REQUIRED_TEXT, ["sharding-volume"] = REQUIRED_TEXT,
  }, volume_scale),
  boundary = algorithm("BOUNDARY_RANGE", { ["sharding-ranges"] = REQUIRED_TEXT }, boundary_scale),
  time = algorithm("AUTO_INTERVAL", {
    ["datetime-lower"] = REQUIRED_TEXT, ["datetime-upper"] = REQUIRED_TEXT,
    ["sharding-seconds"] = { type = "integer", min = 1, required = true },
    zone = { type = "string", default = "UTC" },
  }, time_scale),
}
