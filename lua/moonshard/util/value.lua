-- The exact text that PostgreSQL receives for a Lua value.
local bytea = require "moonshard.values.bytea"
local ffi = require "ffi"
local float_text = require "moonshard.util.float_text"
local json = require "moonshard.values.json"
local kinds = require "moonshard.values.kinds"
local null = require "moonshard.util.null"

local value = {}

local MAX_DIMENSIONS = 6
local IS_JSON = { [kinds.JSON_OBJECT] = true, [kinds.JSON_ARRAY] = true, [kinds.NUMBER] = true }
local int64, uint64 = ffi.typeof("int64_t"), ffi.typeof("uint64_t")

value.INEXACT = "a Lua number of 2^53 or more may have lost digits: pass the integer as a string or an int64"

---@param message string a server's
---@return boolean rejected it says that the text of such a number is not an integer
function value.is_inexact_rejected(message)
  return message:find("%d%.%d+e%+1[5-8]") ~= nil
end

local function number_text(number)
  if number % 1 == 0 then
    if number == 0 then return 1 / number < 0 and "-0" or "0" end
    local size = math.abs(number)
    if size < 2 ^ 53 then return ("%d"):format(number) end
    local digits = ("%.0f"):format(number)
    if size > 2 ^ 63 then return digits end
    -- 9007199254740993 has already become ...992, and as a bigint it would name another row. PostgreSQL reads
    -- 9.007199254740992e+15 exactly as a float or a numeric, and rejects it as an integer.
    local first, rest = digits:match("^(%-?%d)(%d+)$")
    return ("%s.%se+%d"):format(first, rest, #rest)
  end
  return float_text(number)
end

local function array_text(list, depth)
  if depth > MAX_DIMENSIONS then error("an array parameter has more than 6 dimensions", 0) end
  local count = 0
  for _ in pairs(list) do count = count + 1 end
  local items = {}
  for i = 1, count do
    local item = list[i]
    if type(item) == "nil" then error("a table parameter must be a list without holes; NULL is moonshard.null", 0) end
    if type(item) == "table" and IS_JSON[getmetatable(item)] then
      item = json.encode(item)
    elseif type(item) == "string" and getmetatable(list) == kinds.BYTEA_ARRAY then
      item = bytea.encode(item)
    end
    if type(item) == "table" then
      items[i] = array_text(item, depth + 1)
    elseif type(item) == "string" and not item:find "^%-?%d+$" then
      items[i] = '"' .. item:gsub('["\\]', "\\%0") .. '"'
    else
      items[i] = value.text(item) or "NULL"
    end
  end
  return "{" .. table.concat(items, ",") .. "}"
end

---Raises a plain error for a value that cannot be a parameter.
---@param parameter any
---@return string? text nil for NULL
function value.text(parameter)
  local kind = type(parameter)
  if kind == "string" then return parameter end
  if kind == "number" then return number_text(parameter) end
  if kind == "boolean" then return parameter and "true" or "false" end
  if kind == "table" then
    return IS_JSON[getmetatable(parameter)] and json.encode(parameter) or array_text(parameter, 1)
  end
  if kind == "cdata" then
    if ffi.istype(int64, parameter) then return ("%d"):format(parameter) end
    if ffi.istype(uint64, parameter) then return ("%u"):format(parameter) end
  elseif kind == "nil" or parameter == null then
    return nil
  end
  error(("a %s cannot be a parameter"):format(kind), 0)
end

return value
