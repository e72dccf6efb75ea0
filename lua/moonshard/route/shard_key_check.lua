-- Tells whether rows whose sharding columns were set still belong on their node, and if not, where.
local errors = require "moonshard.util.errors"
local keys = require "moonshard.route.keys"
local protection = require "moonshard.topology.protection"
local row_nodes = require "moonshard.route.row_nodes"

local shard_key_check = {}

local PLAIN = {}

local function assigned_column(plan, strategy)
  for _, name in ipairs(strategy and strategy.columns or PLAIN) do
    if plan.assigned[name] ~= nil then return plan.target.keys[name] end
  end
end

-- `read` gives a column's key after the write, if that is known.
local function belongs(plan, node, read)
  for _, level in ipairs({ "database", "table" }) do
    local strategy = plan.target.table[level]
    local column = assigned_column(plan, strategy)
    local current = level == "table" and node.table or node.source
    if column and row_nodes.target_of(plan.target, strategy, read) ~= current then return false, column end
  end
  return true
end

---Whether the rows must be checked. They need not be when constants keep them where they are.
---@param call moonshard.Execution
---@param plan moonshard.ShardKeyCheck
---@param list moonshard.Place[]
---@return boolean
function shard_key_check.is_needed(call, plan, list)
  if plan.always then return true end
  local function read(column)
    local value = plan.assigned[column.name]
    if value then return keys.read(call, value, column) end
  end
  for _, place in ipairs(list) do
    if not belongs(plan, place[plan.target.index], read) then return true end
  end
  return false
end

---@return table<string, any> text_of the row's sharding columns
---@return moonshard.KeyColumn? column one for which the row does not belong on the node
local function misfit(plan, node, row)
  local text_of = {}
  for i, name in ipairs(plan.columns) do text_of[name] = row[i] end
  return text_of, (select(2, belongs(plan, node, row_nodes.reader(text_of))))
end

local function refuse(plan, column, text_of, way_out)
  local logical, text = plan.target.table, text_of[column.name]
  errors.refuse("setting %s.%s to %s would leave a row on the wrong node: %s", logical.name, column.name,
    type(text) == "string" and protection.shown(logical, column.name, text) or "NULL", way_out)
end

---@param plan moonshard.ShardKeyCheck
---@param node moonshard.DataNode
---@param row any[] the sharding columns of a row that was written there
function shard_key_check.check(plan, node, row)
  local text_of, column = misfit(plan, node, row)
  if not column then return end
  refuse(plan, column, text_of, plan.has_trigger and "if a BEFORE trigger set it, give that value in the statement"
    or "delete the row and insert it again")
end

---@param call moonshard.Execution
---@param plan moonshard.MoveRows
---@param node moonshard.DataNode where the row was written
---@param row any[] its sharding columns
---@return moonshard.DataNode node where it belongs
function shard_key_check.destination(call, plan, node, row)
  local text_of, column = misfit(plan, node, row)
  if not column then return node end
  return row_nodes.find(call, plan.target, text_of, node)
    or refuse(plan, column, text_of, "no node takes that value") --[[@as moonshard.DataNode]]
end

return shard_key_check
