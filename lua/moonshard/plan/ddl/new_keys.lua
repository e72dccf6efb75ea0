-- Finds DDL after which a table's rows must be checked for duplicates across nodes.
local unique_keys = require "moonshard.plan.dml.unique_keys"

local new_keys = {}

---@class moonshard.NewKeys
---@field item moonshard.DdlItem the table
---@field retyped table<string, true> columns whose values may have become equal, as 1.2 and 1.4 do as integers

local function is_key(constraint)
  return constraint.contype == "CONSTR_PRIMARY" or constraint.contype == "CONSTR_UNIQUE"
end

---@param draft moonshard.Draft
---@param root moonshard.Node
---@return moonshard.NewKeys?
function new_keys.plan(draft, root)
  local item, adds, retyped = draft.items[1], root.tag == "IndexStmt" and root.unique, {}
  if not (item and draft.places[2] and unique_keys.apply_to(item.table)) then return nil end
  for _, command in ipairs(root.tag == "AlterTableStmt" and root.cmds or {}) do
    if command.subtype == "AT_AlterColumnType" then retyped[command.name] = true end
    if command.subtype == "AT_AddConstraint" then adds = adds or is_key(command.def) end
    for _, constraint in ipairs(command.subtype == "AT_AddColumn" and command.def.constraints or {}) do
      adds = adds or is_key(constraint)
    end
  end
  return (adds or next(retyped)) and { item = item, retyped = retyped } or nil
end

return new_keys
