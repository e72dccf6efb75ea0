-- Which lock a DDL statement takes on its tables, so that all nodes can be locked before any of them starts work.
-- The levels are those of PostgreSQL's lockdefs.h, and of AlterTableGetLockLevel.
local lock_modes = {}

local NAMES = { "ACCESS SHARE", "ROW SHARE", "ROW EXCLUSIVE", "SHARE UPDATE EXCLUSIVE", "SHARE", "SHARE ROW EXCLUSIVE",
  "EXCLUSIVE", "ACCESS EXCLUSIVE" }
local SHARE_UPDATE_EXCLUSIVE, SHARE, SHARE_ROW_EXCLUSIVE, ACCESS_EXCLUSIVE = 4, 5, 6, 8

local OF_STATEMENT = {
  IndexStmt = SHARE, CreateTrigStmt = SHARE_ROW_EXCLUSIVE, TruncateStmt = ACCESS_EXCLUSIVE,
  ClusterStmt = ACCESS_EXCLUSIVE,
}

local OF_COMMAND = {}
for name in ([[SetStatistics SetOptions ResetOptions ClusterOn DropCluster ValidateConstraint SetRelOptions
  ResetRelOptions AttachPartition]]):gmatch "%S+" do
  OF_COMMAND["AT_" .. name] = SHARE_UPDATE_EXCLUSIVE
end

local function level_of_command(command)
  local adds_foreign_key = command.subtype == "AT_AddConstraint" and command.def.contype == "CONSTR_FOREIGN"
  if adds_foreign_key or command.subtype:find "able%a*Trig" then return SHARE_ROW_EXCLUSIVE end
  return OF_COMMAND[command.subtype] or ACCESS_EXCLUSIVE
end

local function level_of(root)
  if root.tag == "LockStmt" then return root.mode end
  if root.removeType == "OBJECT_TABLE" or root.removeType == "OBJECT_INDEX" then return ACCESS_EXCLUSIVE end
  if root.tag ~= "AlterTableStmt" or root.objtype ~= "OBJECT_TABLE" then return OF_STATEMENT[root.tag] end
  local level = SHARE_UPDATE_EXCLUSIVE
  for _, command in ipairs(root.cmds) do level = math.max(level, level_of_command(command)) end
  return level
end

---@param draft moonshard.Draft
---@param root moonshard.Node
---@return moonshard.TableLocks locks none for a statement that does no long work
function lock_modes.plan(draft, root)
  local locks = { mode = NAMES[level_of(root) or 0] }
  -- Only DROP, TRUNCATE and LOCK have several subjects. Another statement's further tables get other locks.
  for i = 1, not locks.mode and 0 or draft.facts.object_list and #draft.items or math.min(#draft.items, 1) do
    local item = draft.items[i]
    for _, node in ipairs(item.table.nodes) do
      if item.exists(node) then
        locks[#locks + 1] = { source = node.source, schema = item.schema, table = node.table, name = item.table.name }
      end
    end
  end
  return locks
end

return lock_modes
