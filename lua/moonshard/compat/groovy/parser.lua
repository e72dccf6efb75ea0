-- Parses the part of Groovy that rule files use: strings with ${...} placeholders, and the expressions in them.
local decimal = require "moonshard.key.decimal"
local errors = require "moonshard.util.errors"
local integer = require "moonshard.key.integer"
local word_set = require("moonshard.util.collections").word_set

local parser = {}

---Operands are the array part. A call's first operand is its receiver; a static call's name has the class in it.
---@class moonshard.GroovyNode
---@field kind "literal"|"template"|"name"|"call"|"choice"|"range"|"list"|"closure"
---@field name? string a variable, a closure's parameter, a method or an operator
---@field class? string of a literal
---@field value? any of a literal
---@field size? integer of a choice that `if` made: how many of those it holds
---@field open_low? boolean of a range
---@field open_high? boolean of a range
---@field [integer] moonshard.GroovyNode

local MAX_DEPTH = 60

local LEVELS = {
  "||", "&&", "|", "^", "&", "== !=", "< <= > >= as", "<< >> >>> .. ..< <.. <..<", "+ -", "* / %",
}
local PRECEDENCE = {}
for level, operators in ipairs(LEVELS) do
  for operator in operators:gmatch("%S+") do PRECEDENCE[operator] = level end
end

local CASTS = { int = "Integer", Integer = "Integer", long = "Long", Long = "Long", String = "String" }
local STATIC = { Math = true, Integer = true, Long = true, String = true }
local CONSTANTS = {
  ["Integer.MAX_VALUE"] = 2147483647, ["Integer.MIN_VALUE"] = -2147483648,
  ["Long.MAX_VALUE"] = 9223372036854775807LL, ["Long.MIN_VALUE"] = -9223372036854775807LL - 1,
}
local ESCAPES = { ["\\"] = "\\", ["'"] = "'", ['"'] = '"', ["$"] = "$", n = "\n", t = "\t" }
local UNSUPPORTED_WORDS = word_set "def else for if new return switch throw try var while"
local NAME = "[%a_\128-\255][%w_\128-\255]*"

local Parser = {}
Parser.__index = Parser

local function literal(class, value)
  return { kind = "literal", class = class, value = value }
end

function Parser:fail(problem)
  local rest = self.text:sub(self.at)
  errors.raise("bad_rules", "%s at %s", problem, rest == "" and "the end" or "`" .. rest .. "`")
end

-- Skips blanks, then takes what the pattern matches and returns its capture.
---@return any
function Parser:take(pattern)
  self.at = self.text:match("^%s*()", self.at)
  local _, stop, capture = self.text:find("^" .. pattern, self.at)
  if stop then self.at = stop + 1 end
  return stop and (capture or true)
end

function Parser:expect(char)
  if not self:take("%" .. char) then self:fail("expected `" .. char .. "`") end
end

function Parser:deepen()
  self.depth = self.depth + 1
  if self.depth > MAX_DEPTH then self:fail("the expression is too complex") end
end

function Parser:placeholder()
  local variable, stop = self.text:match("^(" .. NAME .. ")()", self.at)
  if variable then
    self.at = stop
    if self.text:find("^%.[%a_]", stop) then self:fail("write ${" .. variable .. "} with braces") end
    return { kind = "name", name = variable }
  end
  if self.text:sub(self.at, self.at) ~= "{" then self:fail("expected `{` after `$`") end
  self.at = self.at + 1
  return self:body()
end

-- Reads up to the closing quote; "" stands for the end of the text.
function Parser:template(quote)
  local node, text = { kind = "template" }, ""
  while true do
    local char = self.text:sub(self.at, self.at)
    if char ~= quote and (char == "" or char == '"' and quote == "") then self:fail("unmatched quote") end
    self.at = self.at + 1
    if char == quote then break end
    if char == "$" and quote ~= "'" then
      node[#node + 1], text = literal("String", text), ""
      node[#node + 1] = self:placeholder()
    elseif char == "\\" then
      text = text .. (ESCAPES[self.text:sub(self.at, self.at)] or self:fail("unsupported escape"))
      self.at = self.at + 1
    else
      text = text .. char
    end
  end
  node[#node + 1] = literal("String", text)
  return #node == 1 and node[1] or node
end

function Parser:number(sign)
  local fraction = self:take("(%d+%.%d+)%f[^%w]")
  if fraction then return literal("BigDecimal", decimal.read(sign .. fraction)) end
  local start = self.at
  local written = self:take("(%d[%w_]*)"):gsub("_", "")
  local digits, suffix = written:match("^(.-)([lLgG]?)$")
  local base, value = digits:find("^0[xX].") and 16 or digits:find("^0") and 8 or 10, decimal.of(0)
  for char in digits:sub(base == 16 and 3 or 1):gmatch(".") do
    local digit = tonumber(char, 16)
    if not digit or digit >= base then
      self.at = start
      self:fail(base == 8 and "bad number (a leading zero means octal)" or "unsupported number")
    end
    value = decimal.add(decimal.multiply(value, decimal.of(base)), decimal.of(digit --[[@as integer]]))
  end
  if sign == "-" then value = decimal.negate(value) end
  local small = suffix:lower() ~= "g" and integer.read(decimal.text(value))
  if not small then return literal("BigInteger", value) end
  return literal(suffix == "" and integer.is_int32(small) and "Integer" or "Long", small)
end

function Parser:items(node, closing)
  if self:take("%" .. closing) then return node end
  repeat node[#node + 1] = self:expression() until not self:take(",")
  self:expect(closing)
  return node
end

function Parser:primary()
  if self:take("%f[%d]") then return self:number("") end
  local quote = self:take("(['\"])")
  if quote then return self:template(quote) end
  if self:take("%[") then return self:items({ kind = "list" }, "]") end
  if self:take("{") then
    local node = { kind = "closure", name = self:take("(" .. NAME .. ")%s*%->") or "it" }
    node[1] = self:body()
    return node
  end
  if self:take("%(") then
    local node = self:expression()
    self:expect(")")
    return node
  end
  local name = self:take("(" .. NAME .. ")") or self:fail("unsupported syntax")
  if name == "true" or name == "false" then return literal("Boolean", name == "true") end
  if UNSUPPORTED_WORDS[name] then self:fail("`" .. name .. "` is not supported here") end
  if self.text:find("^%s*%(", self.at) then self:fail("unknown function " .. name) end
  if not STATIC[name] then return { kind = "name", name = name } end
  self:expect(".")
  local member = name .. "." .. (self:take("(" .. NAME .. ")") or self:fail("expected a name"))
  if CONSTANTS[member] then return literal(name, CONSTANTS[member]) end
  self:expect("(")
  return self:items({ kind = "call", name = member }, ")")
end

function Parser:postfix()
  local node = self:primary()
  while true do
    local name = self:take("%.%s*(" .. NAME .. ")")
    if name then
      node = { kind = "call", name = name, node }
      if self:take("%(") then
        self:items(node, ")")
      elseif self:take("%f[{]") then
        node[2] = self:primary()
      else
        node.name = "get" .. name:gsub("^%l", string.upper)
      end
    elseif self:take("%[") then
      node = self:items({ kind = "call", name = "getAt", node }, "]")
    else
      return node
    end
    self:deepen()
  end
end

function Parser:unary()
  self:deepen()
  local start = self.at
  local cast = CASTS[self:take("%(%s*(%a+)%s*%)")]
  -- Not the same as `as`: (int) '4' is the character's code.
  if cast then return { kind = "call", name = "cast to " .. cast, self:unary() } end
  self.at = start
  if self:take("%-%-") or self:take("%+%+") then self:fail("unsupported syntax") end
  -- The sign belongs to a literal, which makes -2147483648 an Integer, unless a method is called on it first.
  if not self.text:find("^%-%s*%d[%w.]*%.%a", self.at) and self:take("%-%s*%f[%d]") then return self:number("-") end
  local operator = self:take("([-+~!])")
  if operator then return { kind = "call", name = operator, self:unary() } end
  return self:postfix()
end

function Parser:peek_operator()
  self:take("")
  if self.text:find("^%-%-", self.at) or self.text:find("^%+%+", self.at) then return nil end
  for length = 4, 1, -1 do
    local operator = self.text:sub(self.at, self.at + length - 1)
    if PRECEDENCE[operator] then return operator end
  end
  return nil
end

function Parser:binary(least)
  local node = self:unary()
  while true do
    local operator = self:peek_operator()
    if not operator or PRECEDENCE[operator] < least then return node end
    self.at = self.at + #operator
    if operator == "as" then
      self:deepen()
      node = { kind = "call", name = "as " .. (CASTS[self:take("(%a+)")] or self:fail("unsupported cast")), node }
    else
      node = { kind = "call", name = operator, node, self:binary(PRECEDENCE[operator] + 1) }
      if operator:find("..", 1, true) then
        node.kind, node.open_low, node.open_high = "range", operator:sub(1, 1) == "<", operator:sub(-1) == "<"
      end
    end
  end
end

function Parser:expression()
  local depth = self.depth
  local node = self:binary(1)
  if self:take("%?") then
    node = { kind = "choice", node, self:expression() }
    self:expect(":")
    node[3] = self:expression()
  end
  self.depth = depth
  return node
end

function Parser:keyword(word)
  return self:take(word .. "%f[^%w_\128-\255]")
end

-- A statement is { value, returns }, { test, yes, no } or a block, which is a list of statements.
function Parser:statement()
  local depth, statement = self.depth, {}
  self:deepen()
  if self:keyword("if") then
    self:expect("(")
    statement.test = self:expression()
    self:expect(")")
    statement.yes = self:take("{") and self:block() or self:statement()
    statement.no = self:keyword("else") and (self:take("{") and self:block() or self:statement()) or {}
  else
    statement.returns = self:keyword("return")
    statement.value = self:expression()
  end
  self:take(";")
  self.depth = depth
  return statement
end

-- Reads up to the closing brace. Only an `if` can be followed by more statements: nothing else has an effect.
function Parser:block()
  local depth, block = self.depth, {}
  while not self:take("}") do
    if block[1] and not block[#block].test then self:fail("expected `}`") end
    self:deepen()
    block[#block + 1] = self:statement()
  end
  self.depth = depth
  return block
end

-- The expression for a statement's value. `rest` is that of the statements after it, if there are any.
--   if (a) { return 1 }; return 2   ->   a ? 1 : 2
---@return table
function Parser:value_of(statement, rest)
  if statement.value then return not statement.returns and rest or statement.value end
  if statement.test then
    local yes, no = self:value_of(statement.yes, rest), self:value_of(statement.no, rest)
    -- Both branches may go on to `rest`, so each `if` can double the expression.
    local size = 1 + (yes.size or 0) + (no.size or 0)
    if size > MAX_DEPTH then self:fail("the expression is too complex") end
    return { kind = "choice", size = size, statement.test, yes, no }
  end
  for i = #statement, 1, -1 do rest = self:value_of(statement[i], rest) end
  return rest or self:fail("a value is missing, as after an `if` without `else`,")
end

-- The inside of a placeholder or a closure, with its closing brace.
function Parser:body()
  return self:value_of(self:block())
end

---Parses text as the inside of a double-quoted Groovy string, in which `$->{` stands for `${`.
---@param text string
---@return moonshard.GroovyNode node a literal, or a template: literals alternating with placeholders
function parser.template(text)
  return setmetatable({ text = text:gsub("%$%->{", "${"), at = 1, depth = 0 }, Parser):template("")
end

return parser
