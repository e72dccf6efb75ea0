-- Writes names and strings into SQL so that they stay what they are.
local parse = require "moonshard.ffi.parse"
local text_errors = require "moonshard.ffi.text_errors"

local quote = {}

---Bare if PostgreSQL would read it back unchanged, else in double quotes.
---@param name string
---@return string
function quote.name(name)
  if name:find "^[a-z_][a-z0-9_]*$" and not parse.is_keyword(name) then return name end
  text_errors.check_encoding(name)
  return '"' .. name:gsub('"', '""') .. '"'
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
