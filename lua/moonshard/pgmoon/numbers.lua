-- Carries numbers between PostgreSQL and a pgmoon application without losing a digit. Such an application prints them
-- with tostring or cjson, which keep 14 digits, so a longer one stays a string.
local value = require "moonshard.util.value"

local numbers = {}

local KEPT_DIGITS = 14
local SMALLEST_NORMAL = 2 ^ -1022

---@param text string a bigint or a numeric, as a server prints it
---@return number|string number the text itself if a Lua number would not print all its digits
function numbers.read(text)
  local number = tonumber(text)
  if not number or #text <= KEPT_DIGITS then return number or text end
  local digits = text:gsub("%D", ""):match "[1-9]%d*" or ""
  local significant, size = #(digits:match "^.*[1-9]" or ""), math.abs(number)
  local is_exact = significant == 0 or significant <= KEPT_DIGITS and size < 10 ^ KEPT_DIGITS and size > SMALLEST_NORMAL
  return is_exact and number or text
end

---Whether a value is to be sent with no type, so that the server infers one. That holds for a string that `read` may
---have given, since `id = $1` fails if $1 is text. It also holds for a number that may have been rounded, which the
---server then takes as a float or a numeric but not as an integer.
---@param item any
---@return boolean
function numbers.is_long(item)
  if type(item) == "number" then return math.abs(item) >= 2 ^ 53 and math.abs(item) <= 2 ^ 63 end
  return type(item) == "string" and #item > KEPT_DIGITS and item:find "^%-?%d+%.?%d*$" ~= nil
    and numbers.read(item) == item
end

---@param number number|ffi.cdata* a Lua number or an int64
---@return string sql
function numbers.literal(number)
  local text = assert(value.text(number))
  -- NaN and Infinity would be read as column names.
  return (numbers.is_long(number) or text:find "^%-?%a") and "'" .. text .. "'" or text
end

return numbers
