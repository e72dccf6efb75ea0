-- Writes Lua values into SQL, in the spellings that pgmoon applications expect.
local NULL = require "moonshard.pgmoon.null"
local bytea = require "moonshard.values.bytea"
local null = require "moonshard.util.null"
local numbers = require "moonshard.pgmoon.numbers"

local escape = {}

---@param name any
---@return string
function escape.identifier(name)
  return '"' .. tostring(name):gsub('"', '""') .. '"'
end

---A backslash needs no escape, since the engine always reads SQL with standard_conforming_strings on.
---@param item any
---@return string
function escape.literal(item)
  local kind = type(item)
  if kind == "string" then return "'" .. item:gsub("'", "''") .. "'" end
  if kind == "number" or kind == "cdata" then return numbers.literal(item) end
  if kind == "boolean" then return item and "TRUE" or "FALSE" end
  if item == NULL or item == null then return "NULL" end
  error(("a %s cannot be written as an SQL literal"):format(kind), 2)
end

---@param bytes string
---@return string
function escape.bytea(bytes)
  return "E'\\" .. bytea.encode(bytes) .. "'"
end

---@param text string
---@return string quoted as an element of an array's or an hstore's text
function escape.element(text)
  return '"' .. text:gsub('["\\]', "\\%0") .. '"'
end

return escape
