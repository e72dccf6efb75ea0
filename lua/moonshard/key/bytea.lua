-- The key of a bytea value is its hex form, such as \x6162, however the value was written.
local bytea = {}

local HEX_OF, BYTE_OF = {}, {}
for code = 0, 255 do
  local byte, hex = string.char(code), ("%02x"):format(code)
  HEX_OF[byte], BYTE_OF[hex] = hex, byte
end

-- In the escape format a backslash is doubled, or starts three octal digits.
local function unescaped(text)
  local parts, at = {}, 1
  while true do
    local plain, after = text:match("^([^\\]*)()", at)
    parts[#parts + 1] = plain
    if after > #text then return table.concat(parts) end
    local escape = text:match("^\\(\\)", after) or text:match("^\\([0-3][0-7][0-7])", after)
    if not escape then return nil end
    parts[#parts + 1], at = escape == "\\" and escape or string.char(tonumber(escape, 8)), after + 1 + #escape
  end
end

---@param text string in either of PostgreSQL's input formats
---@return string? key nil if PostgreSQL would reject the text
function bytea.key(text)
  if text:sub(1, 2) ~= "\\x" then
    local bytes = unescaped(text)
    return bytes and "\\x" .. bytes:gsub(".", HEX_OF)
  end
  local parts = { "\\x" }
  for digits in text:sub(3):gmatch "[^ \t\r\n]+" do
    if #digits % 2 == 1 or digits:find "%X" then return nil end
    parts[#parts + 1] = digits:lower()
  end
  return table.concat(parts)
end

---@param key string
---@return string bytes
function bytea.bytes(key)
  return (key:sub(3):gsub("..", BYTE_OF))
end

return bytea
