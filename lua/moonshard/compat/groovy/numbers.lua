-- Groovy's operators and methods on numbers.
local bit = require "bit"
local decimal = require "moonshard.key.decimal"
local exception = require "moonshard.compat.groovy.exception"
local integer = require "moonshard.key.integer"

local narrow, tobit = integer.narrow, bit.tobit

---@type moonshard.GroovyMethod[]
local methods = {}

local function define(names, operands, result, run)
  methods[#methods + 1] = { names, operands, result, run }
end

local function same(value)
  return value
end

local function low_word(value)
  return tobit(0LL + value)
end

local function dividing(divide)
  return function(a, b)
    if b == 0 then exception.throw() end
    return (divide(a, b))
  end
end

local LONG_OPERATORS = {
  ["+"] = function(a, b) return narrow(0LL + a + b) end,
  ["-"] = function(a, b) return narrow(0LL + a - b) end,
  ["*"] = function(a, b) return narrow((0LL + a) * b) end,
  ["&"] = function(a, b) return narrow(bit.band(0LL + a, 0LL + b)) end,
  ["|"] = function(a, b) return narrow(bit.bor(0LL + a, 0LL + b)) end,
  ["^"] = function(a, b) return narrow(bit.bxor(0LL + a, 0LL + b)) end,
  ["intdiv"] = dividing(integer.quotient),
  ["Math.floorDiv"] = dividing(integer.floor_div),
}
for name, run in pairs(LONG_OPERATORS) do
  define(name, "Long, Long", "Long", run)
  define(name, "Integer, Integer", "Integer", function(a, b) return low_word(run(a, b)) end)
end

for _, class in ipairs { "Integer", "Long" } do
  local both = class .. ", " .. class
  define("%,mod", both, class, dividing(integer.remainder))
  define("Math.floorMod", both, class, dividing(integer.floor_mod))
  define("Math.min", both, class, function(a, b) return a < b and a or b end)
  define("Math.max", both, class, function(a, b) return a > b and a or b end)
  define("+", class, class, same)
  define("~", class, class, function(a) return narrow(-1LL - a) end)
end
define("Math.floorMod", "Long, Integer", "Integer", dividing(integer.floor_mod))

define("-", "Integer", "Integer", function(a) return tobit(-a) end)
define("-", "Long", "Long", function(a) return narrow(0LL - a) end)
define("abs,Math.abs", "Integer", "Integer", function(a) return tobit(math.abs(a)) end)
define("abs,Math.abs", "Long", "Long", function(a) return a < 0 and narrow(0LL - a) or a end)

-- A shift has the width of its left operand alone.
for name, shift in pairs { ["<<"] = bit.lshift, [">>"] = bit.arshift, [">>>"] = bit.rshift } do
  for _, count in ipairs { "Integer", "Long" } do
    define(name, "Integer, " .. count, "Integer", function(a, b) return (shift(a, low_word(b))) end)
    define(name, "Long, " .. count, "Long", function(a, b) return narrow(shift(0LL + a, low_word(b))) end)
  end
end

local function dividing_decimals(divide)
  return function(a, b)
    if b.sign == 0 then exception.throw() end
    return divide(a, b)
  end
end

for _, class in ipairs { "BigInteger", "BigDecimal" } do
  local both = class .. ", " .. class
  define("+", both, class, decimal.add)
  define("-", both, class, decimal.subtract)
  define("*", both, class, decimal.multiply)
  define("/", both, "BigDecimal", dividing_decimals(decimal.divide))
  define("-", class, class, decimal.negate)
  define("abs", class, class, decimal.abs)
end
define("%,mod", "BigDecimal, BigDecimal", "BigDecimal", dividing_decimals(decimal.remainder))
define("intdiv", "BigInteger, BigInteger", "BigInteger", dividing_decimals(decimal.quotient))
define("%,mod", "BigInteger, BigInteger", "BigInteger", function(a, b)
  if b.sign <= 0 then exception.throw() end
  local rest = decimal.remainder(a, b)
  return rest.sign < 0 and decimal.add(rest, b) or rest
end)

-- A Double only ever comes from Math.floor or Math.ceil here, and is kept to what whole numbers need.
local function to_double(value)
  return tonumber(decimal.text(value))
end
define("Math.floor", "BigDecimal", "Double", function(a) return math.floor(to_double(a)) end)
define("Math.ceil", "BigDecimal", "Double", function(a) return math.ceil(to_double(a)) end)
define("%,mod", "Double, Integer", "Double", dividing(math.fmod))
define("toString", "Double", "String", function(a)
  if math.abs(a) < 1e7 then return ("%.1f"):format(a) end
  for precision = 1, 16 do
    local text = ("%." .. precision .. "e"):format(a)
    if tonumber(text) == a then return (text:gsub("e%+0?", "E")) end
  end
  return a > 0 and "Infinity" or "-Infinity"
end)

local TO_INTEGER, TO_LONG = "as Integer,cast to Integer,intValue,toInteger", "as Long,cast to Long,longValue,toLong"
for _, class in ipairs { "Integer", "Long" } do
  define(TO_INTEGER, class, "Integer", low_word)
  define(TO_LONG, class, "Long", same)
end
for _, class in ipairs { "BigInteger", "BigDecimal" } do
  define(TO_INTEGER, class, "Integer", function(a) return tobit(decimal.low_bits(a)) end)
  define(TO_LONG, class, "Long", function(a) return narrow(decimal.low_bits(a)) end)
end
define(TO_INTEGER, "Double", "Integer", function(a) return tobit(math.max(-2 ^ 31, math.min(a, 2 ^ 31 - 1))) end)
define(TO_LONG, "Double", "Long", function(a)
  return narrow(a >= 2 ^ 63 and 9223372036854775807LL or 0LL + math.max(a, -2 ^ 63))
end)

local COMPARISONS = {
  ["=="] = function(a, b) return a == b end,
  ["!="] = function(a, b) return a ~= b end,
  ["<"] = function(a, b) return a < b end,
  ["<="] = function(a, b) return a <= b end,
  [">"] = function(a, b) return a > b end,
  [">="] = function(a, b) return a >= b end,
}
for name, holds in pairs(COMPARISONS) do
  define(name, "Long, Long", "Boolean", holds)
  define(name, "BigDecimal, BigDecimal", "Boolean", function(a, b) return holds(decimal.subtract(a, b).sign, 0) end)
end

return methods
