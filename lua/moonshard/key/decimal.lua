-- Decimal numbers of any size, with the results of Java's BigDecimal. At scale 0 they serve as BigInteger.
local bit = require "bit"

local decimal = {}

---@class moonshard.Decimal
---@field sign -1|0|1
---@field digits string the unscaled magnitude, without leading zeros; empty for zero
---@field scale integer

local DIVISION_DIGITS = 10 -- what Groovy keeps of a quotient that does not end
local SHORT_DIGITS = 14 -- ten times a number this long is exact in a double

local function stripped(digits)
  return digits:match("[1-9]%d*") or ""
end

local function new(sign, digits, scale)
  digits = stripped(digits)
  return { sign = digits == "" and 0 or sign, digits = digits, scale = scale }
end

local function digit(digits, place)
  return place <= #digits and digits:byte(-place) - 48 or 0
end

local function less(a, b)
  return #a < #b or #a == #b and a < b
end

-- a + b * factor on magnitudes; the result is not negative.
local function combine(a, b, factor)
  local out, carry = {}, 0
  for place = 1, math.max(#a, #b) + 1 do
    local sum = digit(a, place) + digit(b, place) * factor + carry
    out[place], carry = sum % 10, math.floor(sum / 10)
  end
  return stripped(table.concat(out):reverse())
end

local function product(a, b)
  local sum = ""
  for place = #b, 1, -1 do sum = combine(sum .. "0", a, digit(b, place)) end
  return sum
end

local function short_divide(a, divisor)
  local out, rest = {}, 0
  for i = 1, #a do
    rest = rest * 10 + a:byte(i) - 48
    out[i], rest = math.floor(rest / divisor), rest % divisor
  end
  return stripped(table.concat(out)), rest
end

local function divide(a, b)
  if #b <= SHORT_DIGITS then
    local quotient, rest = short_divide(a, tonumber(b))
    return quotient, stripped(("%d"):format(rest))
  end
  local out, rest = {}, ""
  for i = 1, #a do
    out[i], rest = 0, stripped(rest .. a:sub(i, i))
    while not less(rest, b) do out[i], rest = out[i] + 1, combine(rest, b, -1) end
  end
  return stripped(table.concat(out)), rest
end

local function scaled(value, scale)
  return value.sign == 0 and "" or value.digits .. ("0"):rep(scale - value.scale)
end

local function aligned(a, b)
  local scale = math.max(a.scale, b.scale)
  return scaled(a, scale), scaled(b, scale), scale
end

local function without_zeros(value, least_scale)
  if value.sign == 0 then return new(0, "", least_scale) end
  local drop = math.min(#value.digits:reverse():match("^0*"), value.scale - least_scale)
  return new(value.sign, value.digits:sub(1, -drop - 1), value.scale - drop)
end

local function rounded(value, scale)
  local drop = value.scale - scale
  if drop <= 0 then return value end
  local up = digit(value.digits, drop) >= 5 and "1" or ""
  return new(value.sign, combine(value.digits:sub(1, -drop - 1), up, 1), scale)
end

---@param text string digits with an optional sign and point
---@return moonshard.Decimal?
function decimal.read(text)
  local sign, before, rest = text:match("^([+-]?)(%d*)(.*)$")
  local after = rest == "" and "" or rest:match("^%.(%d*)$")
  if not after or before .. after == "" then return nil end
  return new(sign == "-" and -1 or 1, before .. after, #after)
end

---@param value integer
---@return moonshard.Decimal
function decimal.of(value)
  return new(value < 0 and -1 or 1, ("%d"):format(value), 0)
end

---@param value moonshard.Decimal
---@return string
function decimal.text(value)
  local sign, digits, scale = value.sign < 0 and "-" or "", value.sign == 0 and "0" or value.digits, value.scale
  local exponent = #digits - 1 - scale
  if scale == 0 then return sign .. digits end
  if scale < 0 or exponent < -6 then
    return ("%s%s%s%sE%+d"):format(sign, digits:sub(1, 1), #digits > 1 and "." or "", digits:sub(2), exponent)
  end
  digits = ("0"):rep(-exponent) .. digits
  return sign .. digits:sub(1, -scale - 1) .. "." .. digits:sub(-scale)
end

---@param value moonshard.Decimal
---@return moonshard.Decimal
function decimal.negate(value)
  return new(-value.sign, value.digits, value.scale)
end

---@param value moonshard.Decimal
---@return moonshard.Decimal
function decimal.abs(value)
  return new(1, value.digits, value.scale)
end

---@param value moonshard.Decimal
---@return moonshard.Decimal
function decimal.truncate(value)
  return new(value.sign, value.scale > 0 and value.digits:sub(1, -value.scale - 1) or scaled(value, 0), 0)
end

---@param value moonshard.Decimal
---@return integer int64 the low 64 bits of the whole part
function decimal.low_bits(value)
  local digits, bits = decimal.truncate(value).digits, 0LL
  for i = 1, #digits do bits = bits * 10 + (digits:byte(i) - 48) end
  return bits * value.sign
end

---@alias moonshard.DecimalOperation fun(a: moonshard.Decimal, b: moonshard.Decimal): moonshard.Decimal

---@type moonshard.DecimalOperation
function decimal.add(a, b)
  local x, y, scale = aligned(a, b)
  if less(x, y) then x, y, a, b = y, x, b, a end
  return new(a.sign, combine(x, y, a.sign * b.sign), scale)
end

---@type moonshard.DecimalOperation
function decimal.subtract(a, b)
  return decimal.add(a, decimal.negate(b))
end

---@type moonshard.DecimalOperation
function decimal.multiply(a, b)
  return new(a.sign * b.sign, product(a.digits, b.digits), a.scale + b.scale)
end

---Division toward zero. Here and below, `b` is not 0.
---@type moonshard.DecimalOperation
function decimal.quotient(a, b)
  local x, y = aligned(a, b)
  return new(a.sign * b.sign, (divide(x, y)), 0)
end

---@type moonshard.DecimalOperation
function decimal.remainder(a, b)
  local whole = without_zeros(decimal.quotient(a, b), math.min(a.scale - b.scale, 0))
  return decimal.subtract(a, decimal.multiply(whole, b))
end

---Groovy's `/`: exact if the quotient ends, else rounded.
---@type moonshard.DecimalOperation
function decimal.divide(a, b)
  local precision = math.max(#a.digits, #b.digits) + DIVISION_DIGITS
  local extra = 4 * #b.digits + precision -- a quotient that ends does so within log2(b) places
  local digits, rest = divide(scaled(a, a.scale + extra), b.digits)
  local result = new(a.sign * b.sign, digits, a.scale - b.scale + extra)
  if rest == "" then return without_zeros(result, a.scale - b.scale) end
  result = rounded(result, result.scale - (#digits - precision))
  return rounded(result, math.max(a.scale, b.scale, DIVISION_DIGITS))
end

---BigInteger.hashCode of the unscaled value.
---@param value moonshard.Decimal
---@return integer
function decimal.hash(value)
  local digits, hash, weight = value.digits, 0LL, 1LL
  while digits ~= "" do
    local word
    digits, word = short_divide(digits, 2 ^ 32)
    hash, weight = hash + weight * word, weight * 31
  end
  return bit.tobit(hash * value.sign)
end

return decimal
