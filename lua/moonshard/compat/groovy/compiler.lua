-- Compiles an expression to a Lua function, for known classes of its variables, so that LuaJIT sees straight code.
-- The generated source holds only fixed punctuation and integers that we print: every name and string of the
-- expression stays in a table of constants, and the chunk has no globals.
local date_pattern = require "moonshard.compat.date_pattern"
local decimal = require "moonshard.key.decimal"
local errors = require "moonshard.util.errors"
local integer = require "moonshard.key.integer"
local map = require("moonshard.util.collections").map
local methods = require "moonshard.compat.groovy.methods"

local compiler = {}

local MAX_CONSTANTS = 2000
local MAX_SOURCE = 20000
local MEMO_SIZE = 4096

local RANK = { Integer = 1, Long = 2, BigInteger = 3, BigDecimal = 4 }
local BY_RANK = { "Integer", "Long", "BigInteger", "BigDecimal" }

-- A term is { class, code, value (if it is a literal) }. A `?:` whose arms differ in class stays open as
-- { test, yes, no }, and whatever uses it is compiled once for each arm.
local Compiler = {}
Compiler.__index = Compiler

---@return any
local function fail(format, ...)
  return errors.raise("bad_rules", format, ...)
end

local function term(class, code)
  if #code > MAX_SOURCE then fail("the expression is too complex") end
  return { class = class, code = code }
end

local function is_whole(operand)
  return operand.class == "Integer" or operand.class == "Long"
end

function Compiler:constant(value)
  local constants = self.constants
  if #constants >= MAX_CONSTANTS then fail("the expression is too complex") end
  constants[#constants + 1] = value
  return ("c[%d]"):format(#constants)
end

function Compiler:literal(class, value)
  local code = type(value) == "number" and ("(%d)"):format(value) or self:constant(value)
  return { class = class, code = code, value = value }
end

function Compiler:invoke(class, run, operands)
  local codes = map(operands, function(operand) return operand.code end)
  return term(class, ("(%s(%s))"):format(self:constant(run), table.concat(codes, ", ")))
end

local function choose(test, yes, no)
  if not yes.class or yes.class ~= no.class then return { test = test, yes = yes, no = no } end
  if yes.class == "Boolean" then
    return term("Boolean", ("(%s and %s or not %s and %s)"):format(test.code, yes.code, test.code, no.code))
  end
  return term(yes.class, ("(%s and %s or %s)"):format(test.code, yes.code, no.code))
end

local function for_each_arm(operands, compile)
  for i, operand in ipairs(operands) do
    if operand.test then
      local yes, no = { unpack(operands) }, { unpack(operands) }
      yes[i], no[i] = operand.yes, operand.no
      return choose(operand.test, for_each_arm(yes, compile), for_each_arm(no, compile))
    end
  end
  return compile(operands)
end

local function signature(name, operands, class)
  local classes = map(operands, function(operand) return class or operand.class end)
  return name .. "(" .. table.concat(classes, ", ") .. ")"
end

-- Numbers widen until the method has a form for them.
---@return any method
---@return any operands
function Compiler:widened(name, operands)
  local rank = 0
  for _, operand in ipairs(operands) do rank = math.max(rank, RANK[operand.class] or math.huge) end
  for wider = rank, #BY_RANK do
    local method = methods[signature(name, operands, BY_RANK[wider])]
    if method then
      local converted = {}
      for i, operand in ipairs(operands) do
        local converts = wider > RANK.Long and is_whole(operand)
        converted[i] = converts and self:invoke("BigInteger", decimal.of, { operand }) or operand
      end
      return method, converted
    end
  end
  return fail("%s is not supported", signature(name, operands))
end

function Compiler:method(name, operands)
  local method, converted = methods[signature(name, operands)], { unpack(operands) }
  if not method then method, converted = self:widened(name, operands) end
  if method.zoned then converted[#converted + 1] = self:literal("Zone", self.zone) end
  return self:invoke(method.result, method.run, converted)
end

function Compiler:text(operand)
  return for_each_arm({ operand }, function(arm)
    return arm[1].class == "String" and arm[1] or self:method("toString", arm)
  end)
end

function Compiler:truth(operand)
  return for_each_arm({ operand }, function(arm)
    if arm[1].class == "Boolean" then return arm[1] end
    local empty = arm[1].class == "String" and self:literal("String", "") or self:literal("Integer", 0)
    return self:method("!=", { arm[1], empty })
  end)
end

function Compiler:join(operands)
  if #operands > 100 then fail("the expression is too complex") end
  local codes = map(operands, function(operand) return self:text(operand).code end)
  return term("String", "(" .. table.concat(codes, " .. ") .. ")")
end

-- Text made from a small integer is built once: this is the whole cost of `ds_${id % 2}`.
function Compiler:remembered(operand, build)
  local known = {}
  return self:invoke("String", function(value)
    if type(value) ~= "number" or value < 0 or value >= MEMO_SIZE then return (build(value)) end
    local text = known[value]
    if not text then
      text = build(value)
      known[value] = text
    end
    return text
  end, { operand })
end

local function literal_text(name, operand)
  if not operand or type(operand.value) ~= "string" then fail("%s needs a literal pattern", name) end
  return operand.value
end

-- Forms that no single signature describes. Each returns nil to leave the call to the table of methods.
local SPECIAL = {}

SPECIAL["+"] = function(self, operands)
  local left, right = operands[1], operands[2]
  if right and (left.class == "String" or RANK[left.class] and right.class == "String") then
    return self:join(operands)
  end
end

SPECIAL["!"] = function(self, operands)
  return term("Boolean", "(not " .. self:truth(operands[1]).code .. ")")
end

for name, word in pairs { ["&&"] = " and ", ["||"] = " or " } do
  SPECIAL[name] = function(self, operands)
    return term("Boolean", "(" .. self:truth(operands[1]).code .. word .. self:truth(operands[2]).code .. ")")
  end
end

for name, differs in pairs { ["=="] = false, ["!="] = true } do
  SPECIAL[name] = function(self, operands)
    local left, right = operands[1], operands[2]
    if left.class == "Boolean" and right.class == "Boolean" then
      return term("Boolean", "(" .. left.code .. (differs and " ~= " or " == ") .. right.code .. ")")
    end
    local text = left.class == "String" and left or right.class == "String" and right
    local number = RANK[left.class] and left or RANK[right.class] and right
    if not text or not number then return nil end
    -- Groovy compares a string of one character by its code, and holds any other unequal to a number.
    local code = self:invoke("Long", function(value) return #value == 1 and value:byte() or -1 end, { text })
    local equal = self:method("==", { code, number })
    return term("Boolean", ("((%s >= 0 and %s) ~= %s)"):format(code.code, equal.code, tostring(differs)))
  end
end

-- A quotient that is only cast to a whole number needs no decimals: with a divisor below 2^31, its ten places
-- never round up to the next one.
SPECIAL["/"] = function(self, operands)
  local quotient = self:method("/", operands)
  if is_whole(operands[1]) and operands[2].class == "Integer" then
    quotient.whole = self:method("intdiv", { term("Long", operands[1].code), operands[2] })
  end
  return quotient
end

for _, name in ipairs { "as Integer", "cast to Integer", "intValue", "toInteger" } do
  SPECIAL[name] = function(self, operands)
    return #operands == 1 and operands[1].whole and self:method(name, { operands[1].whole })
  end
end

function SPECIAL.format(self, operands)
  if #operands ~= 2 or not operands[1].class:find("^Local") then return nil end
  local format = date_pattern.compile(literal_text("format", operands[2]))
  return self:invoke("String", function(micros) return format:format(micros) end, { operands[1] })
end

SPECIAL["String.format"] = function(self, operands)
  local parts, used = {}, 1
  for text, directive in literal_text("String.format", operands[1]):gmatch("([^%%]*)(%%?[^%a%%]*[%a%%]?)") do
    parts[#parts + 1] = self:literal("String", directive == "%%" and text .. "%" or text)
    if directive ~= "" and directive ~= "%%" then
      used = used + 1
      local operand = operands[used] or fail("String.format has no argument for %s", directive)
      if directive == "%s" then
        parts[#parts + 1] = operand
      elseif is_whole(operand) and (directive == "%d" or directive:find("^%%0?[1-9]%d?d$")) then
        parts[#parts + 1] = self:remembered(operand, function(value) return directive:format(value) end)
      else
        fail("String.format does not support %s for %s", directive, operand.class)
      end
    end
  end
  return self:join(parts)
end

function Compiler:call(name, nodes)
  local operands = map(nodes, function(node) return self:node(node) end)
  return for_each_arm(operands, function(arms)
    return SPECIAL[name] and SPECIAL[name](self, arms) or self:method(name, arms)
  end)
end

function Compiler:template(node)
  local parts = map(node, function(part) return self:node(part) end)
  if #parts ~= 3 or not is_whole(parts[2]) then return self:join(parts) end
  local before, after = node[1].value, node[3].value
  return self:remembered(parts[2], function(value) return before .. integer.text(value) .. after end)
end

function Compiler:node(node)
  local kind = node.kind
  if kind == "literal" then return self:literal(node.class, node.value) end
  if kind == "template" then return self:template(node) end
  if kind == "choice" then return choose(self:truth(self:node(node[1])), self:node(node[2]), self:node(node[3])) end
  if kind == "name" then
    local class, position = self.resolve(node.name)
    return term(class or fail("unknown variable %s", node.name), ("v%d"):format(position))
  end
  if kind ~= "call" then fail("a %s is not supported here", kind) end
  local range = node.name == "getAt" and #node == 2 and node[2]
  if range and range.kind == "range" and not range.open_low and not range.open_high then
    return self:call("getAt range", { node[1], range[1], range[2] })
  end
  return self:call(node.name, node)
end

---@param node moonshard.GroovyNode
---@param count integer how many arguments the function takes
---@param resolve fun(name: string): string?, integer? a variable's class, and its position among the arguments
---@param zone moonshard.Zone
---@return fun(...): any, string evaluate returns the value and its class, or throws moonshard.groovy.exception
function compiler.compile(node, count, resolve, zone)
  local self = setmetatable({ constants = {}, resolve = resolve, zone = zone }, Compiler)
  local function body(result)
    if not result.test then return ("return %s, %s"):format(result.code, self:constant(result.class)) end
    return ("if %s then %s else %s end"):format(result.test.code, body(result.yes), body(result.no))
  end
  local parameters = {}
  for position = 1, count do parameters[position] = "v" .. position end
  local code = body(self:node(node))
  local source = ("local c = ... return function(%s) %s end"):format(table.concat(parameters, ", "), code)
  local chunk = load(source, "=(expression)", "t", {}) or fail("the expression is too complex")
  return chunk(self.constants)
end

return compiler
