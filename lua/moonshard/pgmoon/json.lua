-- The counterpart of `pgmoon.json`. Its tables are those of cjson, but numbers keep their digits.
local cjson = require "cjson"
local escape = require "moonshard.pgmoon.escape"
local encode = require("moonshard.values.json").encode
local kinds = require "moonshard.values.kinds"
local values = require "moonshard.ffi.values"

local json = {}

-- As in cjson, a table with holes is a list if it is this short, or at least half full.
local SHORT_LIST = 10

local function plain(item)
  if type(item) ~= "table" then return item end
  if getmetatable(item) == kinds.NUMBER then return item.text end
  for key, member in pairs(item) do
    if type(member) == "table" then item[key] = plain(member) end
  end
  return setmetatable(item, nil)
end

---@param text string
---@return any value with a string for each number that is too long for Lua
function json.decode_json(text)
  return (plain(values.json(text)))
end

-- Marks each table as cjson would take it: `{}` is an object, unless it has one of OpenResty's marks of an array.
local function marked(item)
  if item ~= nil and item == cjson.empty_array then return setmetatable({}, kinds.JSON_ARRAY) end
  local kind = getmetatable(item)
  if type(item) ~= "table" or kind == kinds.NUMBER then return item end
  local copy, count, is_list = {}, 0, true
  for key, member in pairs(item) do
    copy[key], count = marked(member), count + 1
    is_list = is_list and type(key) == "number" and key >= 1 and key % 1 == 0
  end
  if count == 0 then
    is_list = kind ~= nil and (kind == cjson.array_mt or kind == cjson.empty_array_mt or kind == kinds.ARRAY)
  end
  is_list = is_list and table.maxn(copy) <= math.max(SHORT_LIST, 2 * count)
  return setmetatable(copy, is_list and kinds.JSON_ARRAY or kinds.JSON_OBJECT)
end

---@param item any
---@param escape_literal? fun(text: string): string
---@return string sql
function json.encode_json(item, escape_literal)
  return (escape_literal or escape.literal)(encode(marked(item)))
end

return json
