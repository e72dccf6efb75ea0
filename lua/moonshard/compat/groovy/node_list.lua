-- Expands a node list such as `ds_${0..1}.t_${['a', 'b']}, ds_2.t_c` into names.
local buckets = require "moonshard.key.buckets"
local compiler = require "moonshard.compat.groovy.compiler"
local date_pattern = require "moonshard.compat.date_pattern"
local errors = require "moonshard.util.errors"
local exception = require "moonshard.compat.groovy.exception"
local methods = require "moonshard.compat.groovy.methods"
local parser = require "moonshard.compat.groovy.parser"
local zone = require "moonshard.key.zone"

local node_list = {}

local MAX_NAMES = 100000
local MAX_STEPS = 10 * MAX_NAMES -- nested closures can work long and yield little

---@return any
local function fail(format, ...)
  return errors.raise("bad_rules", format, ...)
end

local function check_size(count)
  if count > MAX_NAMES then fail("it gives more than %d names", MAX_NAMES) end
end

-- An item is { class, value }, or a list of items with the class "List".
local Evaluator = {}
Evaluator.__index = Evaluator

function Evaluator:add(list, item)
  self.steps = self.steps + 1
  check_size(self.steps > MAX_STEPS and math.huge or #list + 1)
  list[#list + 1] = item
end

function Evaluator:scalar(node)
  if node.kind == "literal" then return node end
  local names, bound, classes, values = self.names, self.bound, {}, {}
  for i, item in ipairs(bound) do classes[i], values[i] = item.class, item.value end
  local signature = ("%p %s"):format(node, table.concat(classes, " "))
  self.compiled[signature] = self.compiled[signature] or compiler.compile(node, #bound, function(name)
    for position = #bound, 1, -1 do
      if names[position] == name then return classes[position], position end
    end
    return nil
  end, zone.named())
  local ok, value, class = pcall(self.compiled[signature], unpack(values))
  if value == exception then fail("a value in it cannot be computed") end
  if not ok then error(value, 0) end
  return { class = class, value = value }
end

local function range_ends(low, high)
  if type(low.value) == "number" and type(high.value) == "number" then
    local class = low.class == "Integer" and high.class or "Long"
    return low.value, high.value, function(value) return { class = class, value = value } end
  end
  if low.class ~= "String" or high.class ~= "String" then fail("a range needs two integers or two strings") end
  local stem, first = low.value:match("^(.*)([ -~])$")
  local other, last = high.value:match("^(.*)([ -~])$")
  if not stem or stem ~= other then fail("only the last character may vary in a range of strings") end
  return first:byte(), last:byte(), function(byte) return { class = "String", value = stem .. string.char(byte) } end
end

function Evaluator:range(node)
  local first, last, item = range_ends(self:value(node[1]), self:value(node[2]))
  local list, step = { class = "List" }, first <= last and 1 or -1
  for value = first + (node.open_low and step or 0), last - (node.open_high and step or 0), step do
    self:add(list, item(value))
  end
  return list
end

-- Each method fills `out` from the receiver's items and the call's argument.
local LIST_METHODS = {}

function LIST_METHODS.collect(self, out, list, closure)
  if not closure or closure.kind ~= "closure" then fail("collect needs a closure") end
  local position = #self.bound + 1
  for _, item in ipairs(list) do
    self.names[position], self.bound[position] = closure.name, item
    self:add(out, self:value(closure[1]))
  end
  self.bound[position] = nil
end

function LIST_METHODS.step(self, out, list, argument)
  local step = argument and self:value(argument).value
  if type(step) ~= "number" or step == 0 then fail("step needs an integer other than 0") end
  for i = step > 0 and 1 or #list, step > 0 and #list or 1, step do self:add(out, list[i]) end
end

function LIST_METHODS.flatten(self, out, list)
  for _, item in ipairs(list) do
    if item.class == "List" then LIST_METHODS.flatten(self, out, item) else self:add(out, item) end
  end
end

LIST_METHODS["+"] = function(self, out, list, argument)
  local more = self:value(argument or fail("a list has no sign"))
  for _, item in ipairs(list) do self:add(out, item) end
  for _, item in ipairs(more.class == "List" and more or { more }) do self:add(out, item) end
end

local function is_list(node)
  return node.kind == "list" or node.kind == "range"
    or node.kind == "call" and not node.name:find(".", 1, true) and is_list(node[1])
end

function Evaluator:value(node)
  if not is_list(node) then return self:scalar(node) end
  if node.kind == "range" then return self:range(node) end
  local out = { class = "List" }
  if node.kind == "list" then
    for _, item in ipairs(node) do self:add(out, self:value(item)) end
  else
    local method = #node <= 2 and LIST_METHODS[node.name] or fail("%s is not supported on a list", node.name)
    method(self, out, self:value(node[1]), node[2])
  end
  return out
end

function Evaluator:texts(node)
  local value, texts, seen = self:value(node), {}, {}
  for _, item in ipairs(value.class == "List" and value or { value }) do
    if item.class == "List" then fail("a list or range inside a list is not flattened: add .flatten()") end
    local text = methods["toString(" .. item.class .. ")"].run(item.value)
    if not seen[text] then texts[#texts + 1], seen[text] = text, true end
  end
  return texts
end

function Evaluator:product(template)
  local names = { "" }
  for _, part in ipairs(template.kind == "template" and template or { template }) do
    local texts, longer = self:texts(part), {}
    check_size(#names * #texts)
    for _, name in ipairs(names) do
      for _, text in ipairs(texts) do longer[#longer + 1] = name .. text end
    end
    names = longer
  end
  return names
end

-- Splits on the commas outside braces, and drops empty pieces.
local function pieces(text)
  local list, depth, from = {}, 0, 1
  local function cut(to)
    list[#list + 1], from = text:sub(from, to):match("%S.*%f[%s%z]"), to + 2
  end
  for at, char in text:gmatch("()([{},])") do
    if char ~= "," then
      depth = depth + (char == "{" and 1 or -1)
    elseif depth <= 0 then
      cut(at - 1)
    end
  end
  cut(#text)
  return list
end

local FORMS = { LITERAL = pieces }

function FORMS.GROOVY(text)
  local evaluator = setmetatable({ names = {}, bound = {}, compiled = {}, steps = 0 }, Evaluator)
  local names = {}
  for _, piece in ipairs(pieces(text)) do
    for _, name in ipairs(evaluator:product(parser.template(piece))) do names[#names + 1] = name end
    check_size(#names)
  end
  return names
end

function FORMS.INTERVAL(text)
  local given = {}
  for name, value in text:gmatch("(%w+)=([^;]*)") do given[name] = value end
  for _, name in ipairs { "P", "SP", "DIA", "DIU", "DL", "DU" } do
    if not given[name] then fail("%s is missing", name) end
  end
  if given.C and given.C ~= "ISO" then fail("only the ISO chronology is supported") end
  local suffix = date_pattern.compile(given.SP)
  local lower, upper = suffix:parse(given.DL), suffix:parse(given.DU)
  if not lower or not upper or lower > upper then fail("DL and DU must be in order, and written as %s", given.SP) end
  ---@cast lower integer
  ---@cast upper integer
  local steps = buckets.new(lower, tonumber(given.DIA:match("^%d+$") or 0) --[[@as integer]], given.DIU)
  local names, last = {}, steps.index(upper)
  check_size(last + 1)
  for index = 0, last do names[index + 1] = given.P .. suffix:format(steps.start(index)) end
  return names
end

---@param text string
---@return string[]
function node_list.expand(text)
  local form, rest = text:match("^%s*<(%a+)>(.*)$")
  local expand = FORMS[(form or "GROOVY"):upper()] or fail("<%s> is not one of <GROOVY>, <LITERAL>, <INTERVAL>", form)
  return expand(rest or text)
end

return node_list
