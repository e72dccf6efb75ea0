-- Writes a table's placement records.
-- Rules that move keys to other nodes need a handover, since hosts with the old rules may be running. The new record
-- first carries the old one in `replaces`. That stops the old hosts within a second, and makes other hosts with the
-- new rules wait. After a crash, the next host with the new rules finishes the work.
-- Rules that only add a place, such as a new month, wait in the same way. The old hosts go on, but have then seen the
-- record, and look for rows in that place before each statement.
local collections = require "moonshard.util.collections"
local compare = require "moonshard.exec.record.compare"
local description = require "moonshard.exec.record.description"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"
local store = require "moonshard.exec.record.store"
local trust = require "moonshard.exec.trust"

local update = {}

---@param rules moonshard.Rules
---@return string[] names for a record's `declared_with`
function update.ruled_names(rules)
  local list = {}
  for _, logical in ipairs(rules.tables) do list[#list + 1] = logical.kind ~= "single" and logical.name or nil end
  table.sort(list)
  return list
end

local function row_for(comparison, state, members)
  local record, oids = comparison.current[state], {}
  -- A host whose rules still list these may write to them, so they stay under watch until they are dropped.
  table.move(state.unlisted, 1, #state.unlisted, #record.nodes + 1, record.nodes)
  for _, name in ipairs(record.nodes) do oids[#oids + 1] = state.relations[name] and state.relations[name].oid end
  record.members, record.declared_with = members, state.record and state.record.declared_with
  if not oids[1] or description.is_same(record, state.record) and #oids == #state.standing then return nil end
  record.declared_with = update.ruled_names(comparison.rules)
  return { schema = state.schema, name = state.name, replaces = state.version, record = record, oids = oids }
end

local function by_id(a, b)
  return a.database.id < b.database.id
end

---Records the current rules. All sources get their ids first, and each record lists them, so the next use can finish
---what a crash leaves half done. Racing writers go through the sources in one order, so the first write decides.
---@param comparison moonshard.Comparison after `describe`, with a state of every source
---@return boolean written false if someone else wrote first
function update.record(comparison)
  local states, members = table.move(comparison.states, 1, #comparison.states, 1, {}), {}
  for i, state in ipairs(states) do
    local database = state.database
    local is_prepared = database.id and database.placement_table.oid
    if not is_prepared then comparison.on_source(state.source, store.prepare, database) end
    members[i] = database.id
  end
  table.sort(states, by_id)
  table.sort(members)
  for _, state in ipairs(states) do
    local row = row_for(comparison, state, members)
    if row then
      if not comparison.on_source(state.source, store.write, state.database, row) then return false end
      local standing = {}
      for _, name in ipairs(row.record.nodes) do standing[#standing + 1] = state.relations[name] and name end
      state.version, state.record, state.standing = state.version + 1, row.record, standing
    end
  end
  return true
end

-- Puts back the records that a failed handover was to replace.
local function restore(comparison)
  for _, state in ipairs(comparison.states) do
    local old, oids = state.record and state.record.replaces, {}
    for _, name in ipairs(old and old.nodes or {}) do oids[#oids + 1] = (state.relations[name] or {}).oid end
    if old then
      comparison.on_source(state.source, store.write, state.database,
        { schema = state.schema, name = state.name, replaces = state.version, record = old, oids = oids })
    end
  end
end

-- The lock is granted once every transaction that has written to these tables has ended.
local function wait_for_writers(control, state)
  local names = {}
  for name, relation in pairs(state.relations) do
    names[#names + 1] = relation.kind:find "[rp]" and quote.qualified(state.schema, name) or nil
  end
  if not names[1] then return end
  table.sort(names)
  control:batch { { "SET LOCAL lock_timeout TO '3s'" },
    { ("LOCK %s IN SHARE MODE"):format(table.concat(names, ", ")) } }
end

local function verify_when_quiet(comparisons, host, verify)
  trust.wait_out(host)
  if not verify then return end
  for _, comparison in ipairs(comparisons) do
    for _, state in ipairs(comparison.states) do comparison.on_source(state.source, wait_for_writers, state) end
  end
  verify()
end

local function announce(comparison)
  for state, record in pairs(comparison.current) do
    record.replaces = state.record and (state.record.replaces or state.record)
  end
  return update.record(comparison)
end

---Stops the hosts that have the old rules. The caller then records the new ones with `update.record`.
---@param comparisons moonshard.Comparison[] after `describe`, with a state of every source
---@param host moonshard.Host
---@param verify? fun() raises if the new rules would miss a row; the old records are then put back. Without it,
---no key moves, and the old hosts only get the time to notice.
---@return boolean done false if someone else wrote a record first
function update.hand_over(comparisons, host, verify)
  if not collections.all(comparisons, announce) then return false end
  local ok, failure = pcall(verify_when_quiet, comparisons, host, verify)
  for _, comparison in ipairs(comparisons) do
    if not ok then restore(comparison) end
    for state, record in pairs(comparison.current or {}) do
      -- A copy, since `state.record` is the same table and must go on showing what is stored.
      comparison.current[state] = collections.copy(record)
      comparison.current[state].replaces = nil
    end
  end
  if not ok then error(failure, 0) end
  return true
end

local function has_new_place(comparison, state, old)
  local new = comparison.current[state]
  if not (description.is_same(old.database, new.database) and description.is_same(old.table, new.table)) then
    return true
  end
  local function is_new_node(name) return not collections.index_of(old.nodes, name) end
  local function is_new_member(other)
    return not (other.record or collections.index_of(old.members, other.database.id))
  end
  return collections.any(new.nodes, is_new_node) or collections.any(comparison.states, is_new_member)
end

-- Whether the new rules may store a row where a host with the recorded rules does not look.
local function may_add_place(comparison)
  for _, state in ipairs(comparison.logical.kind == "sharded" and comparison.states or {}) do
    local old = state.record and (state.record.replaces or state.record)
    if old and has_new_place(comparison, state, old) then return true end
  end
  return false
end

-- Several workers that load the new rules wait together, and it is enough that one of them finishes the record.
local function record_new_place(comparison, host)
  if not update.hand_over({ comparison }, host) then return false end
  update.record(comparison)
  return true
end

---Records the rules if every source was reached and can be written to. A role that may not write still works: each
---time that it starts, it compares the rules with a sample of rows.
---@param comparison moonshard.Comparison after `compare.check`
---@param host moonshard.Host
---@return boolean done false if someone else wrote a record first
function update.record_if_possible(comparison, host)
  if not comparison.current or #comparison.states < #comparison.logical.sources then return true end
  local is_recorded, is_whole = false, true
  for _, state in ipairs(comparison.states) do
    if state.database.read_only then return true end
    is_recorded, is_whole = is_recorded or state.record ~= nil, is_whole and state.has_nodes
  end
  -- A table that only some sources have may not be the one that the rule means.
  if not (is_recorded or is_whole) then return true end
  if comparison.moves_keys then
    local is_verifying = false
    local ok, done = errors.try(update.hand_over, { comparison }, host, function()
      is_verifying = true
      compare.check(comparison)
    end)
    if not ok and (is_verifying or done.sqlstate ~= errors.sqlstate.no_privilege) then error(done, 0) end
    if not (ok and done) then return not ok end
  end
  local ok, outcome = errors.try(function()
    if not comparison.moves_keys and may_add_place(comparison) then return record_new_place(comparison, host) end
    return update.record(comparison)
  end)
  return not ok or outcome
end

return update
