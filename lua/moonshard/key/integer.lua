-- Exact 64-bit integers: Lua numbers up to 2^53 and int64 cdata beyond, so that each value has one form.
local ffi_key = require "moonshard.ffi.key"

local integer = {}

local EXACT = 9007199254740992LL
-- Below this, a quotient of doubles never rounds across a whole number.
local DIVIDES_EXACTLY = 2 ^ 52

---@param value integer int64 cdata
---@return integer
local function narrow(value)
  if value >= -EXACT and value <= EXACT then return tonumber(value) --[[@as integer]] end
  return value
end
integer.narrow = narrow

---@param text string
---@return integer?
function integer.read(text)
  local value = ffi_key.read_integer(text)
  return value and narrow(value)
end

---@param value integer
---@return string
function integer.text(value)
  return ("%d"):format(value)
end

---@param value integer
---@return boolean
function integer.is_int32(value)
  return value >= -2147483648 and value <= 2147483647
end

local function is_small_division(a, b)
  return type(a) == "number" and type(b) == "number" and a >= 0 and a < DIVIDES_EXACTLY and b > 0
end

---Division toward zero. Here and below, `b` is not 0.
---@param a integer
---@param b integer
---@return integer
function integer.quotient(a, b)
  if is_small_division(a, b) then return math.floor(a / b) end
  return narrow((0LL + a) / b)
end

---The remainder with the sign of `a`.
---@param a integer
---@param b integer
---@return integer
function integer.remainder(a, b)
  if is_small_division(a, b) then return a % b end
  return narrow((0LL + a) % b)
end

---The remainder with the sign of `b`.
---@param a integer
---@param b integer
---@return integer
function integer.floor_mod(a, b)
  if is_small_division(a, b) then return a % b end
  local rest = (0LL + a) % b
  if rest ~= 0 and (rest < 0) ~= (b < 0) then rest = rest + b end
  return narrow(rest)
end

---@param a integer
---@param b integer
---@return integer
function integer.floor_div(a, b)
  if is_small_division(a, b) then return math.floor(a / b) end
  local wide = 0LL + a
  if wide % b ~= 0 and (a < 0) ~= (b < 0) then return narrow(wide / b - 1) end
  return narrow(wide / b)
end

return integer
