-- INTERVAL: time is cut into buckets, and a bucket's start, formatted, is the suffix of its target.
local keys = require "moonshard.key"
local plugin = require "moonshard.plugin"

local java = keys.java

local DAY = 86400000000
local MAX_BUCKETS = 65536 -- remembered, or walked for one range

local IS_TIME = { date = true, timestamp = true, timestamptz = true }

local function domain_of(format)
  local has = format.width
  local dated = has.year and (has.month and has.day or has.day_of_year)
  if dated then return has.hour and "date-time" or "date" end
  if has.hour then return not (has.year or has.month or has.day) and "time" or nil end
  if has.day then return nil end
  return has.year and (has.month and "year-month" or "year") or has.month and "month" or nil
end

local function suits(steps, domain)
  if domain == "date-time" then return true end
  if domain == "time" then return steps.micros and steps.micros < DAY end
  if domain == "date" then return steps.months or steps.micros % DAY == 0 end
  return steps.months and (domain ~= "year" or steps.months % 12 == 0)
end

-- Truncates a time to the fields of the pattern: under yyyy-MM-dd, 2024-03-05 10:30 becomes 2024-03-05 00:00.
local function projection(format, domain)
  local has = format.width
  local precision = has.fraction and 10 ^ math.max(6 - has.fraction, 0) or has.second and 1e6 or has.minute and 6e7
    or has.hour and 36e8 or DAY
  return function(micros)
    if domain == "month" then return keys.date(1970, keys.calendar(micros).month, 1) end
    if domain == "time" then micros = keys.mod(micros, DAY) end
    return keys.narrow(0LL + micros - keys.mod(micros, precision))
  end
end

-- Text is cut to the length of the pattern, or the pattern to the length of the text.
local function text_reader(format, domain)
  local by_length = { [#format.source] = format }
  for length = 1, #format.source - 1 do
    local ok, shorter = pcall(keys.date_pattern, format.source:sub(1, length))
    by_length[length] = ok and domain_of(shorter) == domain and shorter or nil
  end
  return function(text)
    text = text:sub(1, #format.source)
    return by_length[#text] and by_length[#text]:parse(text)
  end
end

-- A suffix belongs to the shortest name that ends with it: "1" means t_1 rather than t_11.
local function by_suffix(targets)
  local owner = {}
  for _, name in ipairs(targets) do
    for from = 1, #name do
      local suffix = name:sub(from)
      if not owner[suffix] or #name < #owner[suffix] then owner[suffix] = name end
    end
  end
  return owner
end

-- The end of the last year that has a target: for t_202411, the end of 2024. Nil unless suffixes have a full year.
local function horizon(suffix, owner)
  if not suffix.width.year or suffix.width.year == 2 then return nil end
  local year = 0
  for text in pairs(owner) do
    local micros = suffix:parse(text)
    if micros then year = math.max(year, keys.calendar(micros).year) end
  end
  return keys.narrow(0LL + keys.date(year + 1, 1, 1) - 1)
end

-- Describes the tables that may be created after the last one listed: t_202501 and so on after t_202412.
-- Suffixes without a year (t_01 to t_12) are reused, so they have no later tables.
---@return moonshard.Later?
local function later_targets(targets, suffix, steps, lower, bucket_of)
  local function time_of(text)
    local micros = suffix:parse(text)
    return micros and suffix:format(micros) == text and micros or nil
  end
  local prefix, latest
  for _, name in ipairs(suffix.width.year and targets or {}) do
    for from = 1, #name do
      local micros = time_of(name:sub(from))
      if micros and (not latest or micros > latest) then prefix, latest = name:sub(1, from - 1), micros end
      if micros then break end
    end
  end
  if not latest then return nil end
  local function bucket_suffix(micros, ahead)
    return suffix:format(steps.start((micros < lower and -1 or steps.index(micros)) + ahead))
  end
  local function checked(text)
    local micros = time_of(text)
    local is_later = micros and micros > latest
    return is_later and (bucket_suffix(micros, 0) == text or bucket_suffix(micros, 1) == text) and text or nil
  end
  local ahead = 1
  while ahead < MAX_BUCKETS and not checked(bucket_suffix(latest, ahead)) do ahead = ahead + 1 end
  return {
    prefix = prefix, first = bucket_suffix(latest, ahead),
    suffix = function(text) return checked(text) or checked(text:upper()) end,
    of = function(key, type_name)
      local index = bucket_of(key, type_name)
      return index >= 0 and checked(suffix:format(steps.start(index))) or nil
    end,
  }
end

---@return any micros nil if the prop is absent
local function read_bound(props, name, format)
  return props[name] and (format:parse(props[name])
    or plugin.refuse("%s %q is not written as %s", name, props[name], format.source))
end

local function new(props, targets)
  local format, suffix = keys.date_pattern(props["datetime-pattern"]),
    keys.date_pattern(props["sharding-suffix-pattern"])
  local domain = domain_of(format)
    or plugin.refuse("datetime-pattern %q is not a date, time, year or month", format.source)
  local lower, upper = read_bound(props, "datetime-lower", format), read_bound(props, "datetime-upper", format)
  if upper and upper < lower then plugin.refuse("datetime-upper is before datetime-lower") end
  local steps = keys.intervals(lower, props["datetime-interval-amount"], props["datetime-interval-unit"])
  if not suits(steps, domain) then
    plugin.refuse("datetime-pattern %q cannot step by %s", format.source, props["datetime-interval-unit"])
  end

  local in_zone, owner = keys.zone(props.zone), by_suffix(targets)
  local project, read = projection(format, domain), text_reader(format, domain)
  local limit = horizon(suffix, owner)
  if upper and not (limit and limit < upper) then limit = upper end
  local last = limit and (limit < lower and -1 or steps.index(limit)) or math.huge

  local known, remembered = {}, 0
  local function target_of(index)
    local name = known[index]
    if name == nil then
      if remembered == MAX_BUCKETS then known, remembered = {}, 0 end
      name = owner[suffix:format(steps.start(index))] or false
      known[index], remembered = name, remembered + 1
    end
    return name or nil
  end

  local function index_of(micros)
    return micros < lower and -1 or steps.index(micros)
  end

  local function bucket_of(key, type_name)
    local class, micros = java.object(key, type_name, nil, in_zone)
    if not class then return -1 end
    if IS_TIME[type_name] then micros = project(micros) else micros = read(java.text[class](micros)) end
    return micros and index_of(micros) or -1
  end

  local function exact(key, type_name)
    local index = bucket_of(key, type_name)
    return index >= 0 and index <= last and target_of(index) or nil
  end

  local function range(low, high, type_name)
    -- A range of text follows its collation, not time. A bare month or time of day repeats. Both need every target.
    if not IS_TIME[type_name] or domain == "month" or domain == "time" then return nil end
    if type_name == "timestamptz" then
      low, high = low and in_zone:earliest_from(low), high and in_zone:latest_until(high)
    end
    local from = low and math.max(index_of(project(low)), 0) or 0
    local to = high and math.min(index_of(project(high)), last) or last
    if to - from >= MAX_BUCKETS then return nil end
    local list, seen = {}, {}
    for index = from, to do
      local name = target_of(index)
      if name and not seen[name] then list[#list + 1], seen[name] = name, true end
      if #list == #targets then break end
    end
    return list
  end

  local later = not upper and later_targets(targets, suffix, steps, lower, bucket_of) or nil
  return { exact = exact, range = range, by_value = true, later = later }
end

return {
  kind = "algorithm",
  name = "INTERVAL",
  partial = true,
  props = {
    ["datetime-pattern"] = { type = "string", required = true },
    ["datetime-lower"] = { type = "string", required = true },
    ["datetime-upper"] = { type = "string" },
    ["sharding-suffix-pattern"] = { type = "string", required = true },
    ["datetime-interval-amount"] = { type = "integer", min = 1, max = 2147483647, default = 1 },
    ["datetime-interval-unit"] = { type = "string", default = "Days" },
    zone = { type = "string", default = "UTC" },
  },
  new = new,
}
