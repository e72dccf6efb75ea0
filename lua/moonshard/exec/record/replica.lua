-- Checks that a replica follows its group's primary.
local reshard_store = require "moonshard.exec.record.reshard_store"

local replica = {}

local function last_switch(database)
  local last = reshard_store.last_switch(database.reshardings)
  return last and last.id
end

---@param database moonshard.Database the replica's
---@param primary? moonshard.Database nil if it cannot be reached
---@param group string
---@return string? mismatch
function replica.mismatch(database, primary, group)
  if primary and database.instance == primary.instance then return nil end
  if not database.is_standby then
    return ('it is listed as a replica of "%s", but is not a standby: has it been promoted?'):format(group)
  end
  -- Servers made from one image share a lineage, and then only their ids tell them apart.
  if primary and (database.lineage ~= primary.lineage or database.id ~= primary.id) then
    return ('it is listed as a replica of "%s", but does not follow that database'):format(group)
  end
  -- Its tables may have the names of the new nodes, and the rows of the old ones.
  if primary and last_switch(database) ~= last_switch(primary) then
    return ('it is a replica of "%s" that has not yet replayed the switch of a resharding'):format(group)
  end
end

return replica
