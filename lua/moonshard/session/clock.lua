-- The time that all units take for `now()`: one for a transaction, and one for a statement.
local result = require "moonshard.pg.result"

local clock = {}

-- JSON has ISO form whatever DateStyle says.
local ASK = "SELECT pg_catalog.to_json(pg_catalog.now()) #>> '{}', "
  .. "pg_catalog.to_json(pg_catalog.statement_timestamp()) #>> '{}'"

-- Ask the first source that joined the transaction: its `now()` is the closest to the user's BEGIN.
local function ask(call, place)
  local dispatcher = call.session.dispatcher
  local transaction = dispatcher.transaction
  local first = transaction and transaction.branches[1] or place
  local row = result.raw(dispatcher:run({ { source = first.source, sql = ASK } })[1]).rows[1]
  if transaction then transaction.time = transaction.time or row[1] end
  call.time = call.session.block and row[2] or transaction and transaction.time or row[1]
end

---@param call moonshard.Execution
---@param place moonshard.Place
---@param of_statement? boolean
---@return string? time nil when the one server's own clock will do
function clock.shared_time(call, place, of_statement)
  local session = call.session --[[@as moonshard.Session]]
  if session.block and not of_statement then
    if not session.dispatcher.transaction.time then ask(call, place) end
    return session.dispatcher.transaction.time
  end
  if place.alone and not (call.time or call.whole) then return nil end
  local whole = call.whole or call
  if not whole.time then ask(whole, place) end
  return whole.time
end

---@param call moonshard.Execution
---@return string? source the first to join the transaction, whose `now()` holds for all of it
function clock.source(call)
  local transaction = call.session.dispatcher.transaction
  return transaction and transaction.branches[1] and transaction.branches[1].source
end

return clock
