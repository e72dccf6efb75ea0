-- Reads and writes the text of one-dimensional, comma-delimited arrays.
local null = require "moonshard.util.null"

local array = {}

local QUOTE, COMMA, CLOSE = ('",}'):byte(1, 3)

---@param text string
---@param at integer
---@return integer
local function skip_blanks(text, at)
  return text:match("^[ \t\n\r\v\f]*()", at)
end

---@param text string
---@param at integer the opening quote
---@return string? element
---@return integer after
local function read_quoted(text, at)
  local stop = text:find('["\\]', at + 1)
  while stop and text:byte(stop) ~= QUOTE do
    stop = text:find('["\\]', stop + 2)
  end
  if not stop then return nil, at end
  return text:sub(at + 1, stop - 1):gsub("\\(.)", "%1"), stop + 1
end

---@param text string
---@param at integer
---@return string|lightuserdata|nil element
---@return integer after
local function read_bare(text, at)
  local after = text:match('^[^{},"\\]*()', at)
  local element = text:sub(at, after - 1):match "^.*[^ \t\n\r\v\f]"
  if element and #element == 4 and element:upper() == "NULL" then return null, after end
  return element, after
end

---Declines explicit bounds and backslashes outside quotes, along with all that PostgreSQL rejects.
---@param text string
---@return (string|lightuserdata)[]? elements nil unless the text is certainly a valid one-dimensional array
function array.parse(text)
  local at = text:match "^[ \t\n\r\v\f]*{[ \t\n\r\v\f]*()"
  if not at then return nil end
  local elements = {}
  if text:byte(at) ~= CLOSE then
    while true do
      local element, after = (text:byte(at) == QUOTE and read_quoted or read_bare)(text, at)
      if not element then return nil end
      elements[#elements + 1] = element
      at = skip_blanks(text, after)
      if text:byte(at) ~= COMMA then break end
      at = skip_blanks(text, at + 1)
    end
  end
  if text:byte(at) ~= CLOSE or skip_blanks(text, at + 1) <= #text then return nil end
  return elements
end

-- The commonest long array. One match over the whole costs far less than one for each element.
local function is_all_digits(elements)
  for _, element in ipairs(elements) do
    if type(element) ~= "string" or element == "" then return false end
  end
  local joined = table.concat(elements)
  return joined:match "^%d*()" > #joined
end

---Quotes only the elements that PostgreSQL would.
---@param elements (string|lightuserdata)[]
---@return string
function array.format(elements)
  if is_all_digits(elements) then return "{" .. table.concat(elements, ",") .. "}" end
  local parts = {}
  for i, element in ipairs(elements) do
    if type(element) ~= "string" then
      assert(element == null, "an array's elements must be strings or null")
      parts[i] = "NULL"
    elseif element == "" or element:find '[{},"\\ \t\n\r\v\f]' or (#element == 4 and element:upper() == "NULL") then
      parts[i] = '"' .. element:gsub('["\\]', "\\%0") .. '"'
    else
      parts[i] = element
    end
  end
  return "{" .. table.concat(parts, ",") .. "}"
end

---Like `format`, for a text that only a server reads. It may quote every element, which spares looking into each.
---@param elements (string|lightuserdata)[]
---@return string
function array.parameter(elements)
  for i = 1, #elements do
    if type(elements[i]) ~= "string" then return array.format(elements) end
  end
  local joined = table.concat(elements)
  if not elements[1] or joined:find('"', 1, true) or joined:find("\\", 1, true) then return array.format(elements) end
  return '{"' .. table.concat(elements, '","') .. '"}'
end

return array
