-- Groovy's methods on strings. Lengths and positions count UTF-16 units, as in Java.
local exception = require "moonshard.compat.groovy.exception"
local integer = require "moonshard.key.integer"
local utf16 = require "moonshard.compat.utf16"

local MAX_WIDTH = 1024 -- of padding: far beyond any name

local length = utf16.length

local function substring(text, from, to)
  local size = length(text)
  to = to or size
  if from < 0 or to > size or from > to then exception.throw() end
  return utf16.slice(text, from, to)
end

local function subscript(text, first, last)
  local size = length(text)
  last = last or first
  first, last = first < 0 and first + size or first, last < 0 and last + size or last
  if first <= last then return substring(text, first, last + 1) end
  local reversed = ""
  for char in substring(text, last, first + 1):gmatch("[^\128-\191][\128-\191]*") do reversed = char .. reversed end
  return reversed
end

local function padding(text, width, fill)
  fill = fill or " "
  local missing = width - length(text)
  if missing <= 0 then return "" end
  if fill == "" or missing > MAX_WIDTH then exception.throw() end
  return substring(fill:rep(missing), 0, missing)
end

local function pad_left(text, width, fill)
  return padding(text, width, fill) .. text
end

local function pad_right(text, width, fill)
  return text .. padding(text, width, fill)
end

local function trim(text)
  local first, last = 1, #text
  while first <= last and text:byte(first) <= 32 do first = first + 1 end
  while first <= last and text:byte(last) <= 32 do last = last - 1 end
  return text:sub(first, last)
end

local function parse_long(text)
  local value = integer.read(text)
  if not value or text:byte(1) <= 32 or text:byte(-1) <= 32 then exception.throw() end
  return value
end

local function parse_int(text)
  local value = parse_long(text)
  if not integer.is_int32(value) then exception.throw() end
  return value
end

---@type moonshard.GroovyMethod[]
return {
  { "length,size", "String", "Integer", length },
  { "substring", "String, Integer", "String", substring },
  { "substring", "String, Integer, Integer", "String", substring },
  { "getAt", "String, Integer", "String", subscript },
  { "getAt range", "String, Integer, Integer", "String", subscript },
  { "padLeft", "String, Integer", "String", pad_left },
  { "padLeft", "String, Integer, String", "String", pad_left },
  { "padRight", "String, Integer", "String", pad_right },
  { "padRight", "String, Integer, String", "String", pad_right },
  { "trim", "String", "String", trim },
  { "Long.parseLong,Long.valueOf", "String", "Long", parse_long },
  { "Integer.parseInt,Integer.valueOf", "String", "Integer", parse_int },
  { "toLong,as Long", "String", "Long", function(text) return parse_long(trim(text)) end },
  { "toInteger,as Integer", "String", "Integer", function(text) return parse_int(trim(text)) end },
  { "==,equals", "String, String", "Boolean", function(a, b) return a == b end },
  { "!=", "String, String", "Boolean", function(a, b) return a ~= b end },
  { "startsWith", "String, String", "Boolean", function(a, b) return a:sub(1, #b) == b end },
  { "endsWith", "String, String", "Boolean", function(a, b) return b == "" or a:sub(-#b) == b end },
  { "contains", "String, String", "Boolean", function(a, b) return a:find(b, 1, true) ~= nil end },
}
