-- The public calls that make JSON and parameters. `moonshard` exports them under these names.
local bytea = require "moonshard.values.bytea"
local collections = require "moonshard.util.collections"
local errors = require "moonshard.util.errors"
local json = require "moonshard.values.json"
local kinds = require "moonshard.values.kinds"
local values = require "moonshard.ffi.values"

local wrappers = {}

---The JSON text of a result, a row or any other value: for a response, or for a json or jsonb parameter.
---@param value any
---@return string
function wrappers.json(value)
  local ok, text = pcall(json.encode, value)
  if not ok then error(text, 2) end
  return text
end

---Reads JSON as a jsonb column is read.
---@param text string
---@return any value
---@return string? message
---@return string? sqlstate
function wrappers.from_json(text)
  if type(text) ~= "string" then error("the JSON must be a string", 2) end
  local ok, value = pcall(values.json, text)
  if ok then return value end
  return errors.report(value)
end

---@param bytes string
---@return string text for a bytea parameter
function wrappers.bytes(bytes)
  if type(bytes) ~= "string" then error("the bytes must be a string", 2) end
  return bytea.encode(bytes)
end

local function copy_as(kind, given)
  if given ~= nil and type(given) ~= "table" then error("expected a table or nothing, not a " .. type(given), 3) end
  return setmetatable(collections.copy(given or {}), kind)
end

---@param list? any[]
---@return any[] copy an SQL array as a parameter, and an array in JSON
function wrappers.array(list)
  return (copy_as(getmetatable(list) == kinds.BYTEA_ARRAY and kinds.BYTEA_ARRAY or kinds.ARRAY, list))
end

---@param fields? table
---@return table copy a JSON object, even when it is empty
function wrappers.object(fields)
  return (copy_as(kinds.JSON_OBJECT, fields))
end

---@param text string|number such as a bigint or numeric column's value
---@return table|number number which JSON shows without quotes, with all its digits
function wrappers.number(text)
  if type(text) == "number" then return text end
  if type(text) ~= "string" or not (text:find "^%-?%d[%d.eE+-]*$" and pcall(values.json, text)) then
    error(('expected the digits of a number, such as "12.50", not %q'):format(tostring(text)), 2)
  end
  return setmetatable({ text = text }, kinds.NUMBER)
end

return wrappers
