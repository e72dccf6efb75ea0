-- Approves one table for a record guard: reads its sources, compares its rule with what they remember, and records it.
local any = require("moonshard.util.collections").any
local compare = require "moonshard.exec.record.compare"
local errors = require "moonshard.util.errors"
local health = require "moonshard.pg.health"
local missing_rule = require "moonshard.exec.encryption.missing_rule"
local names = require "moonshard.topology.names"
local source_state = require "moonshard.exec.record.source_state"
local store = require "moonshard.exec.record.store"
local update = require "moonshard.exec.record.update"

local approvals = {}

local WRITE_ATTEMPTS = 3

---A comparison that found nothing wrong.
---@class moonshard.Approval
---@field logical moonshard.Table
---@field schema? string
---@field at number
---@field states table<string, moonshard.SourceState> by source; none for one that could not be reached
---@field is_behind? boolean another host has recorded newer rules, and may store rows where ours do not look
---@field keys? table<string, string> the types of its sharding columns

-- Class 42, such as a missing privilege, is raised. After any other failure, the source is skipped for now.
local function is_unreachable(failure)
  return errors.is(failure) and failure.sqlstate:find "^42" == nil
end

local function read_sources(guard, controls, logical, schema)
  local states, now = {}, guard.pools.host.now()
  for _, source in ipairs(logical.sources) do
    local is_given = controls:was_given(source)
    if is_given or not health.is_avoided(guard.pools.named[source].source, now) then
      local ok, state = pcall(controls.on_source_briefly, controls, source, source_state.read, source, logical, schema)
      if not ok and (is_given or not is_unreachable(state)) then error(state, 0) end
      states[#states + 1] = ok and state or nil
      if ok and not state.database.is_standby then guard.primaries[source] = state.database end
      if ok then guard.watch:note(source, state.database.reshardings, now) end
      if ok and not (guard.looks[source] or {}).server_time then
        guard.looks[source] = { at = now, server_time = state.database.server_time }
      end
    end
  end
  return states
end

-- Another process may record the table while the sources are read, one after another. A later source's record then
-- lists an id that an earlier source did not have yet. Ids are written before records, so one more reading settles it.
local function may_have_raced(states)
  return any(states, function(state) return state.record end)
    and any(states, function(state) return not state.database.id end)
end

---@param guard moonshard.RecordGuard
---@param controls moonshard.ControlPool
---@param logical moonshard.Table
---@param schema? string
---@return moonshard.Comparison comparison with the state of each source that can be reached
function approvals.comparison(guard, controls, logical, schema)
  local states = read_sources(guard, controls, logical, schema)
  if may_have_raced(states) then states = read_sources(guard, controls, logical, schema) end
  local function on_source(...) return controls:on_source(...) end
  return { rules = guard.rules, logical = logical, states = states, on_source = on_source }
end

local function is_unchanged(approval, states)
  if approval.is_behind then return false end
  for _, state in ipairs(states) do
    local known = approval.states[state.source]
    if not (known and store.is_same_database(known.database, state.database) and known.version == state.version
      and known.schema == state.schema and #known.standing == #state.standing and known.has_nodes == state.has_nodes
      and not state.unlisted[1]) then return false end
    for name, relation in pairs(state.relations) do
      if (known.relations[name] or {}).oid ~= relation.oid then return false end
    end
  end
  return true
end

-- A single table has no record. But if the URLs of ds_0 and ds_1 are swapped, the records of sharded tables show it.
local function check_other_tables(guard, controls, state)
  for _, summary in ipairs(controls:on_source(state.source, store.summaries, state.database)) do
    local other = guard.rules:table(summary.schema, summary.name)
    if summary.source ~= state.source and guard.rules.source_named[summary.source] and other.kind == "sharded" then
      approvals.approve(guard, controls, other, summary.schema)
    end
  end
end

-- A running host must not record its rules over newer ones, or two hosts would overwrite each other for ever.
---@return boolean is_superseded
---@return boolean is_behind
local function check_superseded(comparison, versions)
  local is_superseded, is_behind = false, false
  for _, state in ipairs(comparison.states) do
    local found, known = comparison.changed[state], versions[state.source]
    if found and known and known ~= state.version then
      if found.moves_keys then
        errors.refuse('another host has recorded rules that give keys of table "%s" another place: reload this host '
          .. "with those rules", comparison.logical.name)
      end
      is_superseded, is_behind = true, is_behind or found.suspects[1] ~= nil
    end
  end
  return is_superseded, is_behind
end

local function check_encrypt_rule(comparison, schema)
  local rules, logical = comparison.rules, comparison.logical
  for _, state in ipairs(comparison.states) do
    local source, database = state.source, state.database
    if database.key_table.oid then
      local only = { names = {}, path = schema and { schema } or database.search_path }
      for i, node in ipairs(logical.nodes_on[source]) do only.names[i] = node.table end
      local message = comparison.on_source(source, missing_rule.find, rules, source, database, only)[1]
      if message then errors.refuse("%s", message) end
    end
  end
end

local function compare_and_record(guard, controls, logical, schema, previous)
  local link, parent_keys = logical.parent_link, nil
  for _, each in ipairs { link, link and link.other_spelling } do
    parent_keys = approvals.approve(guard, controls, each.parent, each.parent.schema or schema).keys or parent_keys
  end
  local key = names.key(schema, logical.name)
  local versions = guard.versions[key] or {}
  guard.versions[key] = versions
  for _ = 1, WRITE_ATTEMPTS do
    local comparison = approvals.comparison(guard, controls, logical, schema)
    local first = comparison.states[1]
    check_encrypt_rule(comparison, schema)
    if previous and is_unchanged(previous, comparison.states) then return comparison.states, previous.keys end
    comparison.parent_keys = parent_keys
    compare.check(comparison)
    if logical.kind == "single" and first then check_other_tables(guard, controls, first) end
    local keys = comparison.current and comparison.current[first].keys
    local is_superseded, is_behind = check_superseded(comparison, versions)
    if is_superseded then return comparison.states, keys, is_behind end
    -- The switch of a resharding may be writing the records.
    if guard.is_dry_run or guard.watch:is_moving(logical)
      or update.record_if_possible(comparison, guard.pools.host) then
      for _, state in ipairs(comparison.states) do versions[state.source] = state.record and state.version or nil end
      return comparison.states, keys
    end
  end
  errors.raise("serialization_failure", 'others keep changing the record of table "%s": do all hosts have the same '
    .. "rules?", logical.name)
end

---Raises 0A000 if the table's rule does not match. Its parents are approved first.
---@param guard moonshard.RecordGuard keeps the approval
---@param controls moonshard.ControlPool
---@param logical moonshard.Table
---@param schema? string
---@return moonshard.Approval
function approvals.approve(guard, controls, logical, schema)
  local key = names.key(schema, logical.name)
  local states, keys, is_behind = compare_and_record(guard, controls, logical, schema, guard.approvals[key])
  local approval = { logical = logical, schema = schema, at = guard.pools.host.now(), states = {}, keys = keys }
  approval.is_behind = is_behind
  for _, state in ipairs(states) do approval.states[state.source] = state end
  for _, source in ipairs(logical.sources) do
    if not approval.states[source] then guard:inspect_on_next_use(source) end
  end
  guard.approvals[key], guard.refusals[key] = approval, nil
  return approval
end

return approvals
