-- Checks that values which a transaction has written are on one node only: it locks them, and then asks the nodes.
local batches = require "moonshard.exec.unique.batch"
local errors = require "moonshard.util.errors"
local layout = require "moonshard.topology.layout"
local lookup_index = require "moonshard.exec.lookup_index.unique"
local move_log = require "moonshard.exec.moves.log"
local newer_rows = require "moonshard.exec.unique.newer_rows"
local order = require "moonshard.txn.order"
local result = require "moonshard.pg.result"
local unique_keys = require "moonshard.plan.dml.unique_keys"
local value_locks = require "moonshard.exec.unique.value_locks"

local check = {}

---@class moonshard.UniqueViolation: moonshard.Error
---@field unique_key? moonshard.UniqueKey
---@field is_concurrent? boolean the other row is newer than the transaction's snapshot
---@field marked? moonshard.MarkedRow[] the rows with the value that someone may be deleting

local function violation(rules, key, row, is_concurrent, marked)
  local shown = unique_keys.shown(rules, key, row)
  if key.of_parent then
    errors.refuse("%s would have %s on two data sources, and its child rows can lie on only one", key.table.name, shown)
  end
  local message = ('duplicate key value violates unique constraint "%s"'):format(key.name)
  local failure = errors.new(errors.sqlstate.unique_violation, message) --[[@as moonshard.UniqueViolation]]
  failure.detail, failure.unique_key, failure.is_concurrent = ("Key %s already exists."):format(shown), key,
    is_concurrent
  failure.marked = marked
  error(failure, 0)
end

-- One round trip. On each source the locks come first, so the probes see all that their last holders wrote there.
local function lock_and_probe(dispatcher, list, sources, probes, one_by_one)
  local units, locks, sent = {}, {}, {}
  for _, each in ipairs(sources) do
    for _, batch in ipairs(list) do
      if batch.key.table.nodes_on[each.source] then
        value_locks.append(units, each.source, batch, one_by_one)
        locks[#locks + 1] = { at = #units, key = batch.key }
      end
    end
    for _, probe in ipairs(probes) do
      if probe.source == each.source then units[#units + 1], sent[probe] = probe, #units + 1 end
    end
  end
  local answers = dispatcher:run(units)
  for _, lock in ipairs(locks) do
    if result.first_column(answers[lock.at])[1] ~= "t" then
      value_locks.await_table(dispatcher, units[lock.at].source, lock.key)
      return lock_and_probe(dispatcher, list, sources, probes, one_by_one)
    end
  end
  for probe, at in pairs(sent) do sent[probe] = result.raw(answers[at]).rows end
  return sent
end

local function to_lock(key, rows)
  local params, values = batches.params(key, rows)
  return { key = key, params = params, values = values }
end

-- Keeps only the nodes that a lookup index names, if the key has one.
local function narrowed(dispatcher, batch)
  local nodes = lookup_index.nodes(dispatcher, batch, function(source, rows)
    lock_and_probe(dispatcher, { to_lock(batch.key, rows) }, { { source = source } }, {}, true)
  end)
  return nodes and { key = batch.key, rows = batch.rows, nodes = nodes }
end

---Call it inside `deleters.outlast`.
---@param dispatcher moonshard.Dispatcher in the transaction that wrote the rows
---@param rules moonshard.Rules
---@param list moonshard.KeyBatch[] all of one table, and none of them empty
function check.run(dispatcher, rules, list)
  local transaction, probes, sources, count, locked = assert(dispatcher.transaction), {}, {}, 0, {}
  for _, batch in ipairs(list) do count = count + #batch.rows end
  local holder_of, marked, one_by_one = {}, {}, value_locks.spend(transaction, count)
  for i, batch in ipairs(list) do
    batches.check_session(dispatcher, batch.key, batch.nodes[1])
    local fewer = one_by_one and narrowed(dispatcher, batch)
    locked[i] = to_lock(batch.key, batch.rows)
    for _, probe in ipairs(batches.probes(fewer or batch)) do probes[#probes + 1] = probe end
    for _, source in ipairs(fewer and layout.distinct(fewer.nodes, "source") or batch.key.table.sources) do
      if not sources[source] then sources[#sources + 1], sources[source] = { source = source }, true end
    end
  end
  if not sources[1] then return end
  -- A child row moves with its parent, and takes no lock on its values.
  local logical = list[1].key.table
  local watch = logical.tie and move_log.watch(dispatcher, logical, sources)
  local check_moves = watch and watch:begin()
  local function is_elsewhere(probe, row)
    local holder = holder_of[row] or row.node
    return holder and holder ~= probe.node and not (probe.batch.key.of_parent and holder.source == probe.source)
  end
  -- Rivals meet on the first source, so the others can then be asked in parallel with no deadlock.
  local unused = {}
  for _, each in ipairs(order.sort(dispatcher.pools, sources)) do
    local branch = transaction.branch_on[each.source]
    if not branch or branch.only_locks then unused[#unused + 1] = each.source end
  end
  local first = table.remove(sources, 1)
  for _, group in ipairs { { first }, sources[1] and sources or nil } do
    local found = lock_and_probe(dispatcher, locked, group, probes, one_by_one)
    for _, probe in ipairs(probes) do
      for _, stored in ipairs(found[probe] or {}) do
        local key, row = probe.batch.key, probe.rows[tonumber(stored[1])]
        if batches.is_marked(stored) then
          marked[row] = marked[row] or {}
          table.insert(marked[row], { key = key, node = probe.node, row = row })
        end
        if is_elsewhere(probe, row) then violation(rules, key, row, nil, marked[row]) end
        holder_of[row] = probe.node
      end
    end
  end
  if check_moves then check_moves() end
  for _, source in ipairs(unused) do transaction.branch_on[source].only_locks = true end
  if not transaction:keeps_snapshot() then return end
  newer_rows.find(dispatcher, probes, function(probe, row, may_be_deleted)
    if not is_elsewhere(probe, row) then return end
    if not may_be_deleted then violation(rules, probe.batch.key, row, true) end
    errors.raise("serialization_failure", "could not serialize access due to concurrent update")
  end)
end

return check
