-- Stops the work of connections that were closed while busy. A server notices a hang-up only when it next writes.
local orphans = {}

-- Seconds after the hang-up. A server ignores a request to cancel that comes before it has begun the statement.
local CANCEL_AFTER = { 0, 0.25, 1, 3 }

---@class moonshard.Orphans
---@field host moonshard.Host
---@field left table<moonshard.Connection, { since: number, cancels: integer }>
local Orphans = {}
Orphans.__index = Orphans

---@param host moonshard.Host
---@return moonshard.Orphans
function orphans.new(host)
  return setmetatable({ host = host, left = {} }, Orphans)
end

local function cancel_if_due(self, connection, orphan, now)
  if now < orphan.since + CANCEL_AFTER[orphan.cancels + 1] then return end
  orphan.cancels = orphan.cancels + 1
  if orphan.cancels == #CANCEL_AFTER then self.left[connection] = nil end
  self.host.after(0, function() connection:cancel() end)
end

---Sends a cancel request now. It is repeated only on a host that sweeps its pools, such as nginx.
---@param connection moonshard.Connection a closed one
function Orphans:adopt(connection)
  if connection.status ~= "busy" or connection.channel.shielded then return end
  local orphan = { since = self.host.now(), cancels = 0 }
  self.left[connection] = self.host.watch and orphan
  cancel_if_due(self, connection, orphan, orphan.since)
end

---Starts the requests that are due. It never waits.
---@return boolean more_to_come
function Orphans:pursue()
  local now = self.host.now()
  for connection, orphan in pairs(self.left) do cancel_if_due(self, connection, orphan, now) end
  return next(self.left) ~= nil
end

return orphans
