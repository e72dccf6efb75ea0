-- Gives each value of a column's type one form, so that 5, '5' and $1 reach an algorithm as the same key.
local bytea = require "moonshard.key.bytea"
local citext = require "moonshard.key.citext"
local ffi_key = require "moonshard.ffi.key"
local integer = require "moonshard.key.integer"

local canonical = {}

---Integers, whole numerics within int64, and times (microseconds since 1970) are numbers or int64 cdata.
---Other numerics are plain decimal text without trailing zeros; booleans are "true" and "false".
---@alias moonshard.Key integer|string

---Each function returns nil unless it is certain what PostgreSQL makes of the value.
---@class moonshard.KeyReader
---@field text fun(text: string): moonshard.Key? a quoted literal or a parameter
---@field integer fun(value: integer): moonshard.Key? an integer literal
---@field decimal fun(text: string): moonshard.Key? any other numeric literal

local narrow, read_integer, read_time = integer.narrow, integer.read, ffi_key.read_time

local EXACT = 2 ^ 53
local DAY = 86400000000LL
local MAX_EXPONENT = 1000
local VARHDRSZ = 4 -- PostgreSQL adds this to the typmod of a variable-length type

local FAMILIES = {
  int2 = "integer", int4 = "integer", int8 = "integer", numeric = "numeric",
  text = "text", varchar = "text", bpchar = "bpchar", uuid = "uuid", citext = "citext", bytea = "bytea",
  date = "date", timestamp = "timestamp", timestamptz = "timestamptz", bool = "bool",
}

---The built-in types that can be keys, by their OIDs, and by those of their arrays.
canonical.TYPE_NAMES = {
  [16] = "bool", [17] = "bytea", [20] = "int8", [21] = "int2", [23] = "int4", [25] = "text", [1042] = "bpchar",
  [1043] = "varchar", [1082] = "date", [1114] = "timestamp", [1184] = "timestamptz", [1700] = "numeric",
  [2950] = "uuid",
}
canonical.ELEMENT_NAMES = {
  [1000] = "bool", [1001] = "bytea", [1016] = "int8", [1005] = "int2", [1007] = "int4", [1009] = "text",
  [1014] = "bpchar", [1015] = "varchar", [1182] = "date", [1115] = "timestamp", [1185] = "timestamptz",
  [1231] = "numeric", [2951] = "uuid",
}

local LARGEST = { int2 = 32767LL, int4 = 2147483647LL, int8 = 9223372036854775807LL }

local BOOLEANS = {}
for value, words in pairs { ["true"] = "t true y yes on 1", ["false"] = "f false n no off 0" } do
  for word in words:gmatch("%S+") do BOOLEANS[word] = value end
end

local function unknown()
  return nil
end

local function whole(value)
  if type(value) ~= "number" then return narrow(value) end
  if value ~= math.floor(value) or value > EXACT or value < -EXACT then return nil end
  return value == 0 and 0 or value -- not -0
end

local function without_trailing(text, byte)
  local stop = #text
  while text:byte(stop) == byte do stop = stop - 1 end
  return text:sub(1, stop)
end

local function read_numeric(text)
  local value = read_integer(text)
  if value then return value end
  if #text > MAX_EXPONENT then return nil end
  local sign, before, after, rest = text:match("^%s*([+-]?)(%d*)%.?(%d*)(.*)$")
  local exponent = rest:find("^%s*$") and 0 or tonumber(rest:match("^[eE]([+-]?%d+)%s*$") or "")
  local digits = before .. after
  if digits == "" or not exponent or math.abs(exponent) > MAX_EXPONENT then return nil end
  local point = #before + exponent
  digits = ("0"):rep(-point) .. digits .. ("0"):rep(point - #digits)
  point = math.max(point, 0)
  before = (sign == "-" and "-" or "") .. (digits:sub(1, point):match("[1-9]%d*") or "0")
  after = without_trailing(digits:sub(point + 1), 48)
  if after == "" then return read_integer(before) or before end
  return before .. "." .. after
end

local function bounded_reader(largest)
  local smallest = -largest - 1
  local function bounded(value)
    if value and type(value) ~= "string" and value >= smallest and value <= largest then return value end
    return nil
  end
  return {
    text = function(text) return bounded(read_integer(text)) end,
    integer = function(value) return bounded(whole(value)) end,
    decimal = function(text) return bounded(read_numeric(text)) end,
  }
end

local function text_reader(read)
  return { text = read, integer = unknown, decimal = unknown }
end

local READERS = {
  int2 = bounded_reader(LARGEST.int2),
  int4 = bounded_reader(LARGEST.int4),
  int8 = { text = read_integer, integer = whole, decimal = bounded_reader(LARGEST.int8).decimal },
  numeric = { text = read_numeric, integer = whole, decimal = read_numeric },
  text = text_reader(function(text) return text end),
  bpchar = text_reader(function(text) return without_trailing(text, 32) end),
  citext = text_reader(citext.key),
  bytea = text_reader(bytea.key),
  uuid = text_reader(ffi_key.read_uuid),
  bool = text_reader(function(text) return BOOLEANS[text:lower()] end),
  date = text_reader(function(text)
    local micros, has_time = read_time(text)
    return micros and not has_time and narrow(micros) or nil
  end),
  timestamp = text_reader(function(text)
    local micros = read_time(text) -- PostgreSQL ignores an offset here
    return micros and narrow(micros)
  end),
  timestamptz = text_reader(function(text)
    local micros, _, offset = read_time(text)
    return offset and narrow(micros - offset * 1000000LL)
  end),
}
READERS.varchar = READERS.text

local NO_READER = text_reader(unknown)

---@param type_name string pg_type.typname
---@return string? family nil if the type cannot be a key
function canonical.family(type_name)
  return FAMILIES[type_name]
end

---@param type_name string
---@return moonshard.KeyReader
function canonical.reader(type_name)
  return READERS[type_name] or NO_READER
end

---The neighbouring key of a discrete type, which turns < into <=. Otherwise, and at the type's end, the key itself.
---@param key moonshard.Key
---@param type_name string
---@param direction 1|-1
---@return moonshard.Key
function canonical.step(key, type_name, direction)
  local largest = LARGEST[type_name]
  if largest then
    if key == (direction > 0 and largest or -largest - 1) then return key end
  elseif type_name == "date" then
    return narrow(DAY * direction + key)
  elseif type_name ~= "timestamp" and type_name ~= "timestamptz" then
    return key
  end
  return narrow(0LL + key + direction)
end

local function numeric_fits(key, typmod)
  local precision, scale = math.floor(typmod / 65536), (typmod + 1024) % 2048 - 1024 -- the scale is signed
  local before, after = (type(key) == "string" and key or integer.text(key)):match("^-?0?(%d*)%.?(%d*)$")
  local digits = before .. after
  local first = digits:find("[1-9]")
  if not first then return true end
  return #without_trailing(digits, 48) - #before <= scale and #before - first + 1 <= precision - scale
end

---Whether storing the key in a column with this typmod leaves it unchanged.
---@param key moonshard.Key
---@param type_name string
---@param typmod? integer
---@return boolean
function canonical.fits(key, type_name, typmod)
  if not typmod or typmod < 0 then return true end
  if type_name == "varchar" or type_name == "bpchar" then
    ---@cast key string
    local limit = typmod - VARHDRSZ
    return #key <= limit or select(2, key:gsub("[^\128-\191]", "")) <= limit
  elseif type_name == "timestamp" or type_name == "timestamptz" then
    return typmod >= 6 or (0LL + key) % 10 ^ (6 - typmod) == 0
  end
  return type_name ~= "numeric" or numeric_fits(key, typmod - VARHDRSZ)
end

local takes_text = setmetatable({}, { __mode = "k" })

local function prefers_text(strategy, text)
  if takes_text[strategy] == nil then
    takes_text[strategy] = strategy.algorithm_type ~= "INTERVAL" and pcall(strategy.exact, text, "text")
  end
  return takes_text[strategy]
end

---The type to assume without a catalog. A string is text, unless the algorithm has no use for text.
---@param value number|string
---@param strategy? table
---@return string type_name
function canonical.guess(value, strategy)
  if type(value) == "string" then
    if not strategy or prefers_text(strategy, value) then return "text" end
    local micros, _, offset = read_time(value)
    if micros then return offset and "timestamptz" or "timestamp" end
    local number = read_integer(value)
    if not number then return "text" end
    value = number
  end
  if not whole(value) then return "numeric" end
  return integer.is_int32(value --[[@as integer]]) and "int4" or "int8"
end

---The int -1 and the bigint -1 hash apart, so an algorithm must see a child's integer key with its parent's type.
---@param own string the type of a table's sharding column
---@param parents? string that of the parent's, if it is a child
---@return string
function canonical.placing_type(own, parents)
  return parents and canonical.family(own) == "integer" and canonical.family(parents) == "integer" and parents or own
end

return canonical
