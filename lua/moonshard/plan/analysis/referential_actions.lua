-- Refuses a write whose foreign key actions could repeat a unique key on two nodes. The servers run those actions, so
-- the engine never sees the new values: ON DELETE SET DEFAULT could give one row on each node the same default.
local any = require("moonshard.util.collections").any
local errors = require "moonshard.util.errors"
local index_of = require("moonshard.util.collections").index_of
local physical = require "moonshard.topology.physical"
local placement = require "moonshard.topology.placement"
local unique_keys = require "moonshard.plan.dml.unique_keys"

local referential_actions = {}

---An action of a foreign key that can make two rows equal in a unique index.
---@class moonshard.ReferentialAction
---@field schema string
---@field table string the physical table that has the index
---@field key string[] the columns that are plain parts of the index
---@field set_off_by? string[] of ON UPDATE: the columns of the written table whose change leads to it

local function spans_nodes(logical, key)
  local columns = placement.of(logical).columns
  return logical.hinted or not columns[1] or any(columns, function(name) return not index_of(key, name) end)
end

local function may_set(item, columns)
  local node = item.query.node
  local assigning = node.mergeWhenClauses or { node.onConflictClause or node }
  for _, clause in ipairs(assigning) do
    for _, assignment in ipairs(clause.commandType ~= "CMD_INSERT" and clause.targetList or {}) do
      if index_of(columns, assignment.name) then return true end
    end
  end
  return false
end

---@param rules moonshard.Rules
---@param item moonshard.Item the target of a write
---@param action moonshard.ReferentialAction one that this kind of write can set off
function referential_actions.check(rules, item, action)
  local logical = physical.owner(rules, action.schema, action.table) or rules:table(action.schema, action.table)
  if not (unique_keys.apply_to(logical) and spans_nodes(logical, action.key)) then return end
  if action.set_off_by and not may_set(item, action.set_off_by) then return end
  errors.refuse("a foreign key's action would change a unique key of %s, which could then repeat on two nodes: "
    .. "take the action off the foreign key, and change those rows yourself", logical.name)
end

return referential_actions
