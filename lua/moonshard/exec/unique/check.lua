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
---@field value moonshard.UniqueValue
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
  failure.marked, failure.about = marked, { s = key.relation.schema, t = key.table.name, n = key.name }
  failure.value = row
  error(failure, 0)
end

-- One round trip. On each source the locks come first, so the probes see all that their last holders wrote there.
---@return table<moonshard.Probe, any[][]> found
---@return moonshard.ValueLocking locking the way that succeeded
local function lock_and_probe(dispatcher, list, sources, probes, locking)
  local units, locks, found = {}, {}, {}
  for _, each in ipairs(sources) do
    for _, batch in ipairs(list) do
      if batch.key.table.nodes_on[each.source] then
        value_locks.append(units, each.source, batch, locking)
        locks[#locks + 1] = { at = #units, key = batch.key }
      end
    end
  end
  local before_probes = #units
  local answers = dispatcher:run(table.move(probes, 1, #probes, before_probes + 1, units))
  for _, lock in ipairs(locks) do
    if result.first_column(answers[lock.at])[1] ~= "t" then
      if locking == "each" then value_locks.await_table(dispatcher, units[lock.at].source, lock.key) end
      return lock_and_probe(dispatcher, list, sources, probes, locking == "each" and "each" or "table and holders")
    end
  end
  for i, probe in ipairs(probes) do found[probe] = result.raw(answers[before_probes + i]).rows end
  return found, locking
end

-- Keeps only the nodes that a lookup index names, if the key has one.
local function narrowed(dispatcher, batch)
  local nodes = lookup_index.nodes(dispatcher, batch, function(source, rows)
    lock_and_probe(dispatcher, { { key = batch.key, rows = rows } }, { { source = source } }, {}, "each")
  end)
  return nodes and { key = batch.key, rows = batch.rows, nodes = nodes }
end

---Compares a batch's rows with one another, for a write that has left them on no node where a probe could find them.
---@param dispatcher moonshard.Dispatcher
---@param rules moonshard.Rules
---@param batch moonshard.KeyBatch
function check.among_themselves(dispatcher, rules, batch)
  local key, rows = batch.key, batch.rows
  if not rows[2] then return end
  for _, found in ipairs(batches.repeats(dispatcher, batch, rows[1].node.source)) do
    if found[1] ~= found[2] then violation(rules, key, rows[tonumber(found[1])]) end
  end
end

---Call it inside `deleters.outlast`.
---@param dispatcher moonshard.Dispatcher in the transaction that wrote the rows
---@param rules moonshard.Rules
---@param list moonshard.KeyBatch[] all of one table, and none of them empty
function check.run(dispatcher, rules, list)
  local transaction, probes, sources, count = assert(dispatcher.transaction), {}, {}, 0
  for _, batch in ipairs(list) do count = count + #batch.rows end
  local holder_of, marked, one_by_one = {}, {}, value_locks.spend(transaction, count)
  for _, batch in ipairs(list) do
    batches.check_session(dispatcher, batch.key, batch.nodes[1])
    local fewer = one_by_one and narrowed(dispatcher, batch)
    for _, probe in ipairs(batches.probes(fewer or batch)) do probes[#probes + 1] = probe end
    for _, source in ipairs(fewer and layout.distinct(fewer.nodes, "source") or batch.key.table.sources) do
      if not sources[source] then sources[#sources + 1], sources[source] = { source = source }, true end
    end
  end
  if not sources[1] then return end
  -- A child row moves with its parent, and takes no lock on its values.
  local logical = list[1].key.table
  local watch = logical.parent_link and move_log.watch(dispatcher, logical, sources)
  local check_moves = watch and watch:begin()
  local function is_elsewhere(probe, row)
    local holder = holder_of[row] or row.node
    return holder and holder ~= probe.node and not (probe.batch.key.of_parent and holder.source == probe.source)
  end
  -- Two writers of one value both lock it on the first source first, and one waits there. So the other sources can then
  -- be locked and probed in parallel with no deadlock.
  local unused = {}
  for _, each in ipairs(order.sort(dispatcher.pools, sources)) do
    local branch = transaction.branch_on[each.source]
    if not branch or branch.only_locks then unused[#unused + 1] = each.source end
  end
  local locking = one_by_one and "each" or "table" ---@type moonshard.ValueLocking
  if sources[2] then
    locking = select(2, lock_and_probe(dispatcher, list, { table.remove(sources, 1) }, {}, locking))
  end
  local found = lock_and_probe(dispatcher, list, sources, probes, locking)
  for _, probe in ipairs(probes) do
    for _, stored in ipairs(found[probe]) do
      local key, row = probe.batch.key, probe.rows[tonumber(stored[1])]
      if batches.is_marked(stored) then
        marked[row] = marked[row] or {}
        table.insert(marked[row], { key = key, node = probe.node, row = row })
      end
      if is_elsewhere(probe, row) then violation(rules, key, row, nil, marked[row]) end
      holder_of[row] = probe.node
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
