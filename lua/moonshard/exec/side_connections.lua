-- Control connections for work that a statement needs done outside its session, such as reading placement records.
local control_pool = require "moonshard.pg.control_pool"

local side_connections = {}

local function holds_connection(pools, dispatcher)
  local transaction = dispatcher.transaction
  return transaction and (transaction.branches[1] or transaction.reserved) or dispatcher.pin or pools.streams[1]
end

---A session that has one of the pools' connections never waits for another: it may have the last one.
---@param pools moonshard.Pools
---@param dispatcher moonshard.Dispatcher the session's
---@param is_holding? boolean the running statement has a connection in hand
---@return moonshard.ControlPool
function side_connections.new(pools, dispatcher, is_holding)
  local new = (is_holding or holds_connection(pools, dispatcher)) and control_pool.for_holder or control_pool.new
  return new(pools, dispatcher.deadline)
end

return side_connections
