-- The Java object that ShardingSphere would see for a key, with its hashCode and toString.
local bit = require "bit"
local calendar = require "moonshard.key.calendar"
local decimal = require "moonshard.key.decimal"
local errors = require "moonshard.util.errors"
local ffi_key = require "moonshard.ffi.key"
local integer = require "moonshard.key.integer"

local java = {}

-- Integer and Long are as in moonshard.key.integer, BigInteger and BigDecimal as in moonshard.key.decimal.
-- A UUID is its text, and a time is the microseconds that the zone's clocks show.

---What the `java-type` prop may name.
java.classes = {
  "Integer", "Long", "BigInteger", "BigDecimal", "String", "UUID", "Timestamp", "Date", "LocalDateTime", "LocalDate",
}

java.is_time = { Timestamp = true, Date = true, LocalDateTime = true, LocalDate = true }

local DAY = 86400000000

local CLASS_OF = {
  int2 = "Integer", int4 = "Integer", int8 = "Long", text = "String", varchar = "String", bpchar = "String",
  uuid = "String", date = "Date", timestamp = "Timestamp", timestamptz = "Timestamp", bool = "Boolean",
  citext = "String", bytea = "String",
}

local function long_hash(value)
  local wide = 0LL + value
  return bit.tobit(bit.bxor(wide, bit.rshift(wide, 32)))
end

local function epoch_hash(micros, zone)
  return long_hash(integer.floor_div(zone:to_utc(micros), 1000))
end

local function date_hash(micros)
  local year, month, day = calendar.date(integer.floor_div(micros, DAY))
  return bit.bxor(bit.band(year, -2048), year * 2048 + month * 64 + day)
end

local function uuid_hash(text)
  local hex, hash = text:gsub("-", ""), 0
  for at = 1, 32, 8 do hash = bit.bxor(hash, tonumber(hex:sub(at, at + 7), 16)) end
  return hash
end

local function same(value)
  return value
end

---@type table<string, fun(value: any, zone: moonshard.Zone): integer>
java.hash = {
  Integer = same, Long = long_hash, BigInteger = decimal.hash, String = ffi_key.hash_string, UUID = uuid_hash,
  Timestamp = epoch_hash, Date = epoch_hash, LocalDate = date_hash,
  BigDecimal = function(value) return bit.tobit(31 * decimal.hash(value) + value.scale) end,
  Boolean = function(value) return value and 1231 or 1237 end,
  LocalDateTime = function(micros)
    return bit.bxor(date_hash(micros), long_hash(integer.floor_mod(micros, DAY) * 1000))
  end,
}

local function date_text(micros)
  return (calendar.text(micros))
end

---@type table<string, fun(value: any): string>
java.text = {
  Integer = integer.text, Long = integer.text, BigInteger = decimal.text, BigDecimal = decimal.text,
  String = same, UUID = same, Boolean = tostring, Date = date_text, LocalDate = date_text,
  Timestamp = function(micros)
    local date, time = calendar.text(micros)
    return date .. " " .. time .. (#time == 8 and ".0" or "")
  end,
  LocalDateTime = function(micros)
    local date, time = calendar.text(micros)
    return date .. "T" .. (#time == 8 and time:gsub(":00$", "") or time .. ("0"):rep(-(#time - 9) % 3))
  end,
}

-- A number takes the narrowest class that holds it, as a literal does, but none narrower than `least`.
local function number(key, least)
  if type(key) ~= "string" then
    if least == "Integer" and integer.is_int32(key) then return "Integer", key end
    if least == "Integer" or least == "Long" then return "Long", key end
    return least, decimal.of(key)
  end
  local value = decimal.read(key)
  if not value then return nil end
  return (value.scale > 0 or least == "BigDecimal") and "BigDecimal" or "BigInteger", value
end

local function overridden(key, type_name, class)
  local natural = CLASS_OF[type_name]
  if java.is_time[natural] then
    if class == "String" then
      local date, time = calendar.text(key)
      return class, natural == "Date" and date or date .. " " .. time
    end
    if class == "Date" or class == "LocalDate" then key = integer.narrow(0LL + key - integer.floor_mod(key, DAY)) end
    if java.is_time[class] then return class, key end
  elseif class == "String" then
    return class, type(key) == "string" and key or integer.text(key)
  elseif class == "UUID" then
    if natural == "String" then
      local uuid = ffi_key.read_uuid(key)
      return uuid and class, uuid
    end
  elseif not java.is_time[class] and natural ~= "Boolean" and type_name ~= "uuid" then
    return number(type(key) == "string" and integer.read(key) or key, class)
  end
  errors.raise("bad_rules", "java-type %s does not suit a column of type %s", class, type_name)
end

---@param key moonshard.Key
---@param type_name string the column's type
---@param override? string the `java-type` prop
---@param zone moonshard.Zone
---@return string? class nil if the key has no value of that class
---@return any value
function java.object(key, type_name, override, zone)
  if type_name == "timestamptz" then key = zone:to_local(key --[[@as integer]]) end
  if override then return overridden(key, type_name, override) end
  if type_name == "numeric" then return number(key, "Integer") end
  if type_name == "bool" then return "Boolean", key == "true" end
  return CLASS_OF[type_name], key
end

return java
