-- The subset of Groovy that ShardingSphere's rules use: node lists and algorithm expressions.
local compiler = require "moonshard.compat.groovy.compiler"
local errors = require "moonshard.util.errors"
local exception = require "moonshard.compat.groovy.exception"
local node_list = require "moonshard.compat.groovy.node_list"
local parser = require "moonshard.compat.groovy.parser"
local width = require "moonshard.compat.groovy.width"

local groovy = {}

local function explaining(text, run, ...)
  local ok, result = errors.try(run, ...)
  if ok then return result end
  errors.raise("bad_rules", "in `%s`: %s", text, result.message)
end

---@param text string a node list
---@return string[] names
function groovy.expand(text)
  return explaining(text, node_list.expand, text)
end

---@class moonshard.Expression
---@field variables string[] in order of first use
---@field by_value boolean an Integer and a Long of equal value give the same result
---@field private text string
---@field private tree moonshard.GroovyNode
local Expression = {}
Expression.__index = Expression

---Raises bad_rules if the expression has no meaning for these classes.
---@param classes string[] the Java class of each variable
---@param zone moonshard.Zone
---@return fun(...): string? evaluate takes the variables' values; gives nil where Java would throw
function Expression:compile(classes, zone)
  local evaluate = explaining(self.text, compiler.compile, self.tree, #classes, function(name)
    for position, variable in ipairs(self.variables) do
      if variable == name then return classes[position], position end
    end
    return nil
  end, zone)
  return function(...)
    local ok, result = pcall(evaluate, ...)
    if ok then return result end
    if result ~= exception then error(result, 0) end
    return nil
  end
end

local function collect_variables(node, names, seen)
  if node.kind == "name" and not seen[node.name] then names[#names + 1], seen[node.name] = node.name, true end
  for _, operand in ipairs(node) do collect_variables(operand, names, seen) end
  return names
end

---@param text string an algorithm expression, such as `t_${id % 4}`
---@return moonshard.Expression
function groovy.expression(text)
  local tree = explaining(text, parser.template, text:match("^%s*(.-)%s*$"))
  local variables, by_value = collect_variables(tree, {}, {}), width.is_irrelevant(tree)
  return setmetatable({ text = text, tree = tree, variables = variables, by_value = by_value }, Expression)
end

return groovy
