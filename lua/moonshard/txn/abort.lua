-- A transaction that fails on one server at once gives up the locks that it took since its last savepoint. Here only
-- the branch that failed does so by itself, and the others would keep theirs until the user rolls back.
local fanout = require "moonshard.pg.fanout"
local replay_log = require "moonshard.txn.replay_log"

local abort = {}

-- Fails with a message that says why in the server's log.
local FAIL = "SELECT 'moonshard: a failure on another data source aborted this transaction'::pg_catalog.int4"

---Puts every branch into the failed state. A rollback, also to a savepoint, can follow. It never raises.
---@param transaction moonshard.Transaction
function abort.all_branches(transaction)
  local legs = {}
  for _, branch in ipairs(transaction.branches) do
    local connection = branch.connection
    if connection.status == "open" and not connection:is_closed() then
      connection:discard()
      local leg = { source = branch.source, connection = connection, places = { 0 }, shielded = true }
      for i = 1, replay_log.catch_up(branch, transaction.commands) do leg.places[i + 1] = 0 end
      connection:queue(FAIL)
      legs[#legs + 1] = leg
    end
  end
  fanout.exchange(transaction.pools.host, legs, {})
end

return abort
