-- Writes names and strings into SQL so that they stay what they are.
local parse = require "moonshard.ffi.parse"
local text_errors = require "moonshard.ffi.text_errors"
local word_set = require("moonshard.util.collections").word_set

local quote = {}

-- Keywords of PostgreSQL 16 to 18, which the parser takes for plain names.
local IS_NEWER_KEYWORD = word_set [[json json_array json_arrayagg json_exists json_object json_objectagg json_query
  json_scalar json_serialize json_table json_value merge_action system_user]]

---Bare if PostgreSQL would read it back unchanged, else in double quotes.
---@param name string
---@return string
function quote.name(name)
  if name:find "^[a-z_][a-z0-9_]*$" and not (IS_NEWER_KEYWORD[name] or parse.is_keyword(name)) then return name end
  text_errors.check_encoding(name)
  return '"' .. name:gsub('"', '""') .. '"'
end

---@param schema string?
---@param name string
---@return string sql `name` or `schema.name`
function quote.qualified(schema, name)
  return (schema and quote.name(schema) .. "." or "") .. quote.name(name)
end

---A literal that means the same whatever `standard_conforming_strings` says.
---@param text string
---@return string
function quote.string(text)
  text_errors.check_encoding(text)
  if text:find("\\", 1, true) then return "E'" .. text:gsub("['\\]", "%0%0") .. "'" end
  if text:find("'", 1, true) then return "'" .. text:gsub("'", "''") .. "'" end
  return "'" .. text .. "'"
end

return quote
