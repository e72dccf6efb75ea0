-- The part of the rewrite context that lets a plugin read each call's literals and parameters.
local canonical = require "moonshard.key.canonical"
local null = require "moonshard.util.null"
local values = require "moonshard.sql.values"

local constants = {}

local function keeps_text(cast)
  return not cast or canonical.family(cast) == "text"
end

---@param context moonshard.Context
---@param node moonshard.Node
---@return (fun(call: moonshard.Execution): string|lightuserdata|nil)? read nil unless a literal or parameter
function constants.constant(context, node)
  local value, reader = values.of(context.statement, node), context.reader
  if not value or not keeps_text(value.cast) then return nil end
  return function(call)
    return reader.text(call, value)
  end
end

---@param context moonshard.Context
---@param node moonshard.Node `x IN (...)`, `x = ANY (...)`, `x <> ALL (...)` or a VALUES query
---@return moonshard.List?
function constants.list(context, node)
  if node.valuesLists then return values.rows(context.statement, node) end
  if node.kind == "AEXPR_IN" then
    return values.in_list(context.statement, node, node.lexpr.tag == "RowExpr" and #(node.lexpr.args or {}) or 0)
  end
  if node.kind == "AEXPR_OP_ANY" or node.kind == "AEXPR_OP_ALL" then
    return values.array(context.statement, node.rexpr)
  end
end

---@param context moonshard.Context
---@param list moonshard.List not one array value
---@param j integer a column, from 1
---@return (fun(call: moonshard.Execution, item: integer): any, boolean?)? read nil unless all are constants
function constants.cells(context, list, j)
  for _, item in ipairs(list.items or {}) do
    if not item.values[j] or not keeps_text(item.values[j].cast) then return nil end
  end
  local reader = context.reader
  return keeps_text(list.cast) and function(call, i)
    return reader.cell_text(call, list, i, j)
  end or nil
end

---@param context moonshard.Context
---@param list moonshard.List one array value
---@return (fun(call: moonshard.Execution): any)? read gives a list, null, or false for what is not a flat array
function constants.elements(context, list)
  local reader = context.reader
  return keeps_text(list.cast) and function(call)
    return type(reader.text(call, list.array)) ~= "string" and null or reader.elements(call, list)
  end or nil
end

---@param context moonshard.Context
---@param node moonshard.Node
---@return boolean is_retyped it is a parameter that another use may make other than text, and so print otherwise
function constants.is_retyped(context, node)
  local value = values.of(context.statement, node)
  for family in pairs(value and value.uses or {}) do
    if family and family ~= "text" then return true end
  end
  return false
end

return constants
