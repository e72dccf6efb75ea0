-- What a sharding algorithm needs to work on keys exactly, whether they are Lua numbers or int64 cdata.
-- Everything here is public: see docs/algorithms.md.
local buckets = require "moonshard.key.buckets"
local bytea = require "moonshard.key.bytea"
local calendar = require "moonshard.key.calendar"
local canonical = require "moonshard.key.canonical"
local date_pattern = require "moonshard.compat.date_pattern"
local decimal = require "moonshard.key.decimal"
local groovy = require "moonshard.compat.groovy"
local hash = require "moonshard.ffi.hash"
local integer = require "moonshard.key.integer"
local java = require "moonshard.compat.java"
local utf16 = require "moonshard.compat.utf16"
local zone = require "moonshard.key.zone"

local key = {}

local function check_division(value, divisor)
  if type(value) == "string" then error(("the key %q is not a 64-bit integer"):format(value), 3) end
  if divisor == 0 then error("division by zero", 3) end
end

---Floor modulo: from 0 to divisor - 1, also for a negative key.
---@param value integer
---@param divisor integer
---@return integer
function key.mod(value, divisor)
  check_division(value, divisor)
  return (integer.floor_mod(value, divisor))
end

---Division, rounded down.
---@param value integer
---@param divisor integer
---@return integer
function key.div(value, divisor)
  check_division(value, divisor)
  return (integer.floor_div(value, divisor))
end

---The key with every digit. With its type, a date or time is written as PostgreSQL writes it in UTC.
---@param value moonshard.Key
---@param type_name? string
---@return string
function key.text(value, type_name)
  if type(value) == "string" then return value end
  if type_name ~= "date" and type_name ~= "timestamp" and type_name ~= "timestamptz" then
    return integer.text(value)
  end
  local date, time = calendar.text(value)
  local text = type_name == "date" and date or date .. " " .. time .. (type_name == "timestamptz" and "+00" or "")
  local year = calendar.fields(value).year
  return year > 0 and text or ("%04d%s BC"):format(1 - year, text:match("^%-?%d+(.*)$"))
end

---Java's hashCode of the key, a signed 32-bit number.
---@param value moonshard.Key
---@param type_name string
---@param java_type? string the class to use in place of the one that the type maps to
---@param zone_name? string UTC by default
---@return integer? hash nil if the key has no value of that class
function key.java_hash(value, type_name, java_type, zone_name)
  local in_zone = zone.named(zone_name)
  local class, object = java.object(value, type_name, java_type, in_zone)
  return class and java.hash[class](object, in_zone)
end

---The calendar fields of a date, timestamp or timestamptz key.
---@param value integer
---@param zone_name? string for a timestamptz; UTC by default
---@return moonshard.CalendarFields
function key.calendar(value, zone_name)
  return calendar.fields(zone.named(zone_name):to_local(value))
end

---The key that a text means in a column of that type. Any 64-bit value passes for a narrower integer type.
---@param text string
---@param type_name string
---@return moonshard.Key? value nil unless the text certainly is a value of the type
function key.parse(text, type_name)
  local reader = canonical.reader(canonical.family(type_name) == "integer" and "int8" or type_name)
  return reader and reader.text(text) --[[@as moonshard.Key?]]
end

---The hash by which PostgreSQL chooses a hash partition.
---@param value moonshard.Key
---@param type_name string
---@return integer? hash a uint64; nil unless the type is an integer, text, bytea or uuid
function key.pg_hash(value, type_name)
  local of_type = hash.partition[type_name]
  return of_type and of_type(type_name == "bytea" and bytea.bytes(value --[[@as string]]) or value)
end

---The key of a day's midnight.
---@param year integer
---@param month integer
---@param day integer
---@return integer
function key.date(year, month, day)
  return integer.narrow(calendar.days(year, month, day) * 86400000000LL)
end

key.narrow = integer.narrow
key.jump_hash = hash.jump
key.zone = zone.named
key.date_pattern = date_pattern.compile
key.intervals = buckets.new

---For algorithms that must place rows where a Java program did.
key.java = {
  classes = java.classes,
  object = java.object,
  hash = java.hash,
  text = java.text,
  long_value = decimal.low_bits,
  length = utf16.length,
  substring = utf16.slice,
  groovy = groovy.expression,
}

return key
