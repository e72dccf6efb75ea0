-- Writes Lua values as JSON. Unlike cjson, it keeps every digit, and tells empty arrays from empty objects.
local buffer = require "string.buffer"
local bytea = require "moonshard.values.bytea"
local empty_array = require("cjson").empty_array -- only OpenResty's cjson has it
local ffi = require "ffi"
local float_text = require "moonshard.util.float_text"
local kinds = require "moonshard.values.kinds"
local null = require "moonshard.util.null"
local put_string = require("moonshard.ffi.values").put_json_string
local sorted_keys = require("moonshard.util.collections").sorted_keys

local json = {}

local MAX_DEPTH, KEPT_BUFFER_SIZE = 1000, 256 * 1024
local IS_LIST = { [kinds.ARRAY] = true, [kinds.BYTEA_ARRAY] = true, [kinds.JSON_ARRAY] = true }
local int64, uint64 = ffi.typeof("int64_t"), ffi.typeof("uint64_t")
local output = buffer.new()

local function put_text(text)
  if not put_string(output, text) then
    error("a string that is not UTF-8 cannot be written as JSON: wrap bytes in moonshard.bytes", 0)
  end
end

local function put_number(number)
  if number % 1 == 0 and number ~= 0 and math.abs(number) < 2 ^ 53 then
    output:putf("%d", number)
  elseif math.abs(number) < math.huge then
    output:put(float_text(number))
  else
    -- JSON has no NaN or infinity. PostgreSQL's to_json makes strings of them too.
    output:put('"', float_text(number), '"')
  end
end

-- How many items to write, or nil for an object.
local function list_length(value, kind)
  if kind == kinds.JSON_OBJECT then return nil end
  if IS_LIST[kind] then return table.maxn(value) end
  if type(value[1]) == "nil" then return next(value) == nil and 0 or nil end
  local count = 0
  for _ in pairs(value) do count = count + 1 end
  for i = 2, count do
    if type(value[i]) == "nil" then return nil end
  end
  return count
end

local put
local sorts_keys = false

local function put_object(object, depth, is_bytea)
  local separator = ""
  output:put("{")
  for key, item in pairs(object) do
    if type(key) ~= "string" and type(key) ~= "number" then
      error(("a %s cannot be a JSON key"):format(type(key)), 0)
    end
    output:put(separator)
    put_text(type(key) == "string" and key or float_text(key))
    output:put(":")
    put(item, depth, is_bytea and is_bytea[key])
    separator = ","
  end
  output:put("}")
end

local function put_sorted_object(object, depth)
  output:put("{")
  for i, key in ipairs(sorted_keys(object)) do
    if i > 1 then output:put(",") end
    put_text(key)
    output:put(":")
    put(object[key], depth)
  end
  output:put("}")
end

local function put_table(value, depth)
  if depth > MAX_DEPTH then error("a table that holds itself, or nests over 1,000 deep, cannot be JSON", 0) end
  local kind = getmetatable(value)
  if kind == kinds.NUMBER then return output:put(value.text) end
  local length = list_length(value, kind)
  if not length and sorts_keys then return put_sorted_object(value, depth + 1) end
  if not length then return put_object(value, depth + 1, type(kind) == "table" and rawget(kind, "is_bytea")) end
  output:put("[")
  for i = 1, length do
    if i > 1 then output:put(",") end
    put(value[i], depth + 1, kind == kinds.BYTEA_ARRAY)
  end
  output:put("]")
end

function put(value, depth, is_bytea)
  local class = type(value)
  if class == "string" then
    put_text(is_bytea and bytea.encode(value) or value)
  elseif class == "number" then
    put_number(value)
  elseif class == "table" then
    put_table(value, depth)
  elseif class == "boolean" then
    output:put(value and "true" or "false")
  elseif class == "cdata" and (ffi.istype(int64, value) or ffi.istype(uint64, value)) then
    output:putf(ffi.istype(int64, value) and "%d" or "%u", value)
  elseif class == "nil" or class == "userdata" and value == null then
    output:put("null")
  elseif class == "userdata" and value == empty_array then
    output:put("[]")
  else
    error(("a %s cannot be written as JSON"):format(class), 0)
  end
end

---Raises a plain error for a value that JSON cannot hold.
---@param value any
---@param is_sorted? boolean write the keys of objects in order; they must all be strings
---@return string
function json.encode(value, is_sorted)
  sorts_keys = is_sorted == true
  output:reset()
  put(value, 1)
  local text = output:tostring()
  if #text > KEPT_BUFFER_SIZE then output:free() end
  return text
end

return json
