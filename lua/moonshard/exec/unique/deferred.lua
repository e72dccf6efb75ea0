-- Puts off the check of a DEFERRABLE key until COMMIT, or until SET CONSTRAINTS makes it immediate.
local check = require "moonshard.exec.unique.check"
local deleters = require "moonshard.exec.unique.deleters"
local replay_log = require "moonshard.txn.replay_log"

local deferred = {}

local function check_batch(dispatcher, rules, batch)
  deleters.outlast(dispatcher, function() check.run(dispatcher, rules, { batch }) end)
end

---The replay log has the SET CONSTRAINTS commands that no savepoint has undone.
---@param transaction moonshard.Transaction
---@param key moonshard.UniqueKey
---@return boolean
function deferred.applies(transaction, key)
  if not (key.index.deferrable and transaction.is_users) then return false end
  local defers = { ["SET CONSTRAINTS ALL DEFERRED"] = true, ["SET CONSTRAINTS ALL IMMEDIATE"] = false,
    [replay_log.constraint_note(key.index.name, "DEFERRED")] = true,
    [replay_log.constraint_note(key.index.name, "IMMEDIATE")] = false }
  for i = #transaction.commands, 1, -1 do
    if defers[transaction.commands[i]] ~= nil then return defers[transaction.commands[i]] end
  end
  return key.index.deferred == true
end

---@param transaction moonshard.Transaction
---@param rules moonshard.Rules
---@param batch moonshard.KeyBatch
function deferred.add(transaction, rules, batch)
  local pending = transaction.deferred_keys or {}
  transaction.deferred_keys = pending
  -- By then a row may have been changed or deleted, so every node is asked.
  for _, row in ipairs(batch.rows) do row.node = nil end
  for _, each in ipairs(pending) do
    if each.key == batch.key then
      each.nodes = batch.nodes
      table.move(batch.rows, 1, #batch.rows, #each.rows + 1, each.rows)
      return
    end
  end
  pending[#pending + 1] = batch
  function transaction.before_commit(dispatcher)
    for _, each in ipairs(pending) do check_batch(dispatcher, rules, each) end
  end
end

---Checks the keys that are no longer deferred. They stay on the list, since a savepoint may bring a duplicate back.
---@param dispatcher moonshard.Dispatcher
---@param rules moonshard.Rules
function deferred.check_due(dispatcher, rules)
  local transaction = assert(dispatcher.transaction)
  for _, batch in ipairs(transaction.deferred_keys or {}) do
    if not deferred.applies(transaction, batch.key) then
      dispatcher:atomically(check_batch, dispatcher, rules, batch)
    end
  end
end

---Checks a table's keys ahead of DDL on it, after which their queries might no longer fit.
---@param dispatcher moonshard.Dispatcher
---@param rules moonshard.Rules
---@param logical moonshard.Table
function deferred.settle(dispatcher, rules, logical)
  local pending = dispatcher.transaction and dispatcher.transaction.deferred_keys or {}
  for i = #pending, 1, -1 do
    if pending[i].key.table == logical then
      dispatcher:atomically(check_batch, dispatcher, rules, pending[i])
      table.remove(pending, i)
    end
  end
end

return deferred
