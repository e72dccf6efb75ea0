-- Finds the values that a write gives to one column, where they are literals or parameters.
local constants = require "moonshard.rewrite.constants"
local index_of = require("moonshard.util.collections").index_of

local function inserted_position(query, column)
  if query.node.override == "OVERRIDING_USER_VALUE" or (not query.node.cols and query.target.open) then return nil end
  for j, named in ipairs(query.node.cols or query.target.columns) do
    if named.name == column then return not named.indirection and j or nil end
  end
end

local function one_value(context, node)
  local read = node and constants.constant(context, node)
  return read and function(call, found)
    found[#found + 1] = read(call) or false
  end
end

local function inserted(context, query, column)
  local source, j = query.source, inserted_position(query, column)
  if not (j and source and source.outputs[j]) or source.open then return nil end
  if source.kind ~= "values" then return one_value(context, source.outputs[j].expression) end
  local rows, reader = constants.list(context, source.node), context.reader
  local read = rows and constants.cells(context, rows, j)
  return read and function(call, found)
    for i = 0, reader.count(call, rows) - 1 do
      found[#found + 1] = read(call, i) or false
    end
  end
end

local function is_proposed(value, column)
  return value.column and value.column.proposed and value.column.proposed.stored == column
end

---@param context moonshard.Context
---@param query moonshard.Query
---@param column string
---@return (fun(call: moonshard.Execution): any[])|false|nil read false if a value is computed, nil if none is written
return function(context, query, column)
  if not query.target then return nil end
  if query.kind == "merge" then return false end
  local readers = { query.kind == "insert" and (inserted(context, query, column) or "unknown") or nil }
  for _, assignment in ipairs((query.node.onConflictClause or query.node).targetList or {}) do
    if assignment.name == column and (assignment.indirection or not is_proposed(assignment.val, column)) then
      readers[#readers + 1] = not assignment.indirection and one_value(context, assignment.val) or "unknown"
    end
  end
  if index_of(readers, "unknown") then return false end
  return readers[1] and function(call)
    local found = {}
    for _, read in ipairs(readers) do read(call, found) end
    return found
  end
end
