-- Makes up keys for a table, the same on every run, or reads the user's.
local date_pattern = require "moonshard.compat.date_pattern"
local errors = require "moonshard.util.errors"
local key_text = require("moonshard.key").text

local sample = {}

local LEAST_COUNT, MOST_COUNT, KEYS_PER_NODE = 10000, 200000, 50
local LARGEST_KEY, LARGEST_INT2 = 2 ^ 31 - 1, 2 ^ 15 - 1
local YEAR = 365 * 86400e6
local START_OF_2020 = 1577836800e6
local IS_TIME = { date = true, timestamp = true, timestamptz = true }
local IS_TEXT = { text = true, bpchar = true, citext = true, bytea = true }

local function widen(domain, value)
  domain.low, domain.high = math.min(domain.low or value, value), math.max(domain.high or value, value)
  table.insert(domain.bounds, value)
end

-- Reads the expected range of keys from the props of the built-in algorithms, such as range-lower and range-upper.
local function learn(domain, props)
  for _, name in ipairs { "range-lower", "range-upper", "sharding-ranges" } do
    for digits in tostring(props[name]):gmatch "%-?%d+" do widen(domain, tonumber(digits)) end
  end
  for value in tostring(props["sharding-values"]):gmatch "%s*([^=,]-)%s*=" do
    table.insert(domain.listed, (value:gsub("^'(.*)'$", "%1")))
  end
  if type(props["datetime-lower"]) ~= "string" then return end
  domain.pattern = date_pattern.compile(props["datetime-pattern"] or "yyyy-MM-dd HH:mm:ss")
  local lower = tonumber(domain.pattern:parse(props["datetime-lower"])) or START_OF_2020
  widen(domain, lower)
  widen(domain, tonumber((domain.pattern:parse(props["datetime-upper"] or ""))) or lower + 5 * YEAR)
end

local function domains_of(locators)
  local list, named = {}, {}
  for _, found in ipairs(locators) do
    for _, column in ipairs(found.columns) do
      if not named[column.name] then
        named[column.name] = { column = column, bounds = {}, listed = {} }
        list[#list + 1] = named[column.name]
      end
    end
    for _, level in ipairs { "database", "table" } do
      for _, name in ipairs(found.table[level] and found.table[level].columns or {}) do
        learn(named[name], found.table[level].props)
      end
    end
  end
  return list
end

local function is_time(domain)
  return domain.pattern ~= nil or IS_TIME[domain.column.family]
end

-- Text keys are digits, which suit both hashes and the algorithms that read a number.
local function written(domain, number)
  local column = domain.column
  number = math.floor(number)
  local is_text = IS_TEXT[column.family] or (not column.type and domain.listed[1])
  if not is_time(domain) then return is_text and ("%.0f"):format(number) or number end
  if domain.pattern and IS_TEXT[column.family] then return domain.pattern:format(number) end
  return key_text(number, IS_TIME[column.family] and column.family or "timestamp")
end

local function typical(domain)
  local column, low, high = domain.column, domain.low, domain.high
  if domain.listed[1] then return domain.listed[math.random(#domain.listed)] end
  if column.family == "bool" then return tostring(math.random(2) == 1) end
  if column.family == "uuid" then
    return (("xxxxxxxx-xxxx-4xxx-8xxx-xxxxxxxxxxxx"):gsub("x", function() return ("%x"):format(math.random(0, 15)) end))
  end
  if not low and is_time(domain) then low, high = START_OF_2020, START_OF_2020 + 10 * YEAR end
  if not low then low, high = 1, column.type == "int2" and LARGEST_INT2 or LARGEST_KEY end
  if low == high then low, high = low - math.abs(low) - 1, high + math.abs(high) + 1 end
  return written(domain, low + math.random() * (high - low))
end

-- A key at a bound, or of any magnitude and sign.
local function unusual(domain)
  local family, bound = domain.column.family, domain.bounds[math.random(#domain.bounds + 1)]
  if family == "bool" or family == "uuid" or math.random(4) == 1 then return typical(domain) end
  local magnitude = 2 ^ (math.random() * (math.random(4) == 1 and 52 or 31)) - 1
  if is_time(domain) then return written(domain, (bound or START_OF_2020) + magnitude * math.random(-1, 1)) end
  if bound then return written(domain, bound + math.random(-1, 1)) end
  return written(domain, math.random(8) == 1 and -magnitude or magnitude)
end

local function rows_of(locators, count, draw)
  local domains, rows = domains_of(locators), {}
  math.randomseed(1)
  for i = 1, count do
    rows[i] = {}
    for _, domain in ipairs(domains) do rows[i][domain.column.name] = draw(domain) end
  end
  return rows
end

---@param logical moonshard.Table
---@return integer count of keys that a sample should have
---@return boolean suffices to reach every node
function sample.size(logical)
  local wanted = #logical.nodes * KEYS_PER_NODE
  return math.min(math.max(wanted, LEAST_COUNT), MOST_COUNT), wanted <= MOST_COUNT
end

---Keys spread evenly over what the algorithms expect.
---@param locators moonshard.Locator[] of one table, under each of the rules
---@param count integer
---@return moonshard.KeyRow[]
function sample.typical(locators, count)
  return rows_of(locators, count, typical)
end

---Keys that find what an even sample misses. Some will not fit their column.
---@param locators moonshard.Locator[]
---@param count integer
---@return moonshard.KeyRow[]
function sample.unusual(locators, count)
  return rows_of(locators, count, unusual)
end

---@alias moonshard.KeyFile { path: string, lines: fun(): string? }

---Reads a row of keys from each line. Several columns are separated by tabs or commas.
---@param file moonshard.KeyFile
---@param locators moonshard.Locator[]
---@return moonshard.KeyRow[]
function sample.read(file, locators)
  local path = file.path
  local domains, names, rows, number = domains_of(locators), {}, {}, 0
  for i, domain in ipairs(domains) do names[i] = domain.column.name end
  for line in file.lines do
    local separator, row, count = not names[2] and "\n" or line:find "\t" and "\t" or ",", {}, 0
    number = number + 1
    for cell in (line .. separator):gmatch("([^" .. separator .. "]*)" .. separator) do
      count = count + 1
      if names[count] then row[names[count]] = cell end
    end
    if line ~= "" and count ~= #names then
      errors.raise("bad_parameter", "%s:%d: expected %s, separated by tabs or commas", path, number,
        table.concat(names, " and "))
    end
    rows[#rows + 1] = line ~= "" and row or nil
  end
  if not rows[1] then errors.raise("bad_parameter", "%s holds no keys", path == "-" and "standard input" or path) end
  return rows
end

return sample
