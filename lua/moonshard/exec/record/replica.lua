-- Checks that a replica follows its group's primary.
local replica = {}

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
end

return replica
