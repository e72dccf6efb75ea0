-- Takes `adopt` through the tables: it verifies them all before it records any.
local change = require "moonshard.exec.record.change"
local compare = require "moonshard.exec.record.compare"
local control_connection = require "moonshard.pg.control_connection"
local errors = require "moonshard.util.errors"
local filter = require("moonshard.util.collections").filter
local records = require "moonshard.admin.records"
local resharding = require "moonshard.exec.record.resharding"
local source_state = require "moonshard.exec.record.source_state"
local store = require "moonshard.exec.record.store"
local suggest = require "moonshard.util.suggest"
local update = require "moonshard.exec.record.update"
local verify = require "moonshard.admin.verify.tables"
local wording = require "moonshard.admin.wording"

local adopt = {}

---@class moonshard.AdoptOutput
---@field new_report fun(): moonshard.VerifyReport
---@field note fun(table_name: string, text: string)

-- Duplicates and orphans are bad data, but the rules still find them, so they do not stop an adoption.
local HARMLESS = { duplicate = true, orphaned = true }

local function title(each)
  return (each.schema and each.schema .. "." or "") .. each.logical.name
end

local function chosen_tables(all, wanted)
  local chosen, known = {}, {}
  for i, each in ipairs(all) do
    known[i] = title(each)
    if not (wanted[1] or each.is_foreign) then chosen[#chosen + 1] = each end
  end
  for _, name in ipairs(wanted) do
    local count = #chosen
    for _, each in ipairs(all) do
      if title(each):lower() == name:lower() then chosen[#chosen + 1] = each end
    end
    if #chosen == count then
      errors.raise("undefined_table", 'no sharded or broadcast table is named "%s"%s', name,
        suggest.advice(name, known))
    end
  end
  return chosen
end

---@return moonshard.Comparison comparison
---@return moonshard.SourceState[] abandoned those that have a record which the rules have no use for
local function gather(rules, each, on_source, output)
  local logical, states, abandoned, all = each.logical, {}, {}, {}
  for i, source in ipairs(rules.source_names) do
    all[i] = on_source(source, source_state.read, source, logical, each.schema)
    if logical.nodes_on[source] and logical.kind ~= "single" then
      states[#states + 1] = all[i]
    elseif all[i].record then
      abandoned[#abandoned + 1] = all[i]
    end
  end
  local comparison = { rules = rules, logical = logical, states = states, on_source = on_source }
  compare.check_distinct(comparison)
  compare.check_unlisted { rules = rules, logical = logical, states = all, on_source = on_source }
  local is_known, unseen = {}, nil
  for _, state in ipairs(all) do is_known[state.database.id or ""] = true end
  for _, state in ipairs(all) do
    for _, id in ipairs(state.record and state.record.members or {}) do unseen = unseen or not is_known[id] end
  end
  if unseen then
    output.note(title(each), "it was also on a database that these rules do not name, and rows left there are not "
      .. "checked")
  end
  return comparison, abandoned
end

local function key_types_of(adoptions, parent)
  for _, adoption in ipairs(adoptions) do
    local comparison = adoption.comparison
    if comparison.logical == parent and comparison.current then return comparison.current[comparison.states[1]].keys end
  end
end

local function count_faults(engine, each, report)
  verify.verify(engine, each.logical, report, each.schema)
  return #filter(report:kinds_found(), function(kind) return not HARMLESS[kind] end)
end

local function changes_rule(comparison)
  for state, new in pairs(comparison.current or {}) do
    local old = state.record
    if old and (old.replaces or #old.members ~= #comparison.states or change.between(comparison.logical, old, new)) then
      return true
    end
  end
  return false
end

-- Hosts with the old rules may have written while the rows were read, so they are read again once those have stopped.
local function stop_old_hosts(engine, adoptions, output)
  local comparisons, changed = {}, {}
  for _, adoption in ipairs(adoptions) do
    if changes_rule(adoption.comparison) then
      comparisons[#comparisons + 1], changed[#changed + 1] = adoption.comparison, adoption.table
    end
  end
  local done = not changed[1] or update.hand_over(comparisons, engine.pools.host, function()
    for _, each in ipairs(changed) do
      if count_faults(engine, each, output.new_report()) > 0 then
        errors.refuse("a host with the old rules has written rows that these would not find, so the old record stays")
      end
    end
  end)
  if not done then errors.raise("serialization_failure", "someone else changed a record meanwhile: run adopt again") end
end

local function record(adoption, on_source)
  local written = not adoption.comparison.current or update.record(adoption.comparison)
  for _, state in ipairs(adoption.abandoned) do
    -- With no relations, a record counts as that of a dropped table.
    written = written and on_source(state.source, store.write, state.database,
      { schema = state.schema, name = state.name, replaces = state.version, record = state.record, oids = {} })
  end
  if not written then
    errors.raise("serialization_failure", 'someone else changed the record of "%s" meanwhile: run adopt again',
      wording.table(adoption.comparison.logical))
  end
end

---@param engine moonshard.Engine
---@param wanted string[] names; none for all
---@param output moonshard.AdoptOutput
---@return integer? count of the tables adopted
---@return string? message
function adopt.tables(engine, wanted, output)
  local rules, answers, adoptions, report = engine.rules, {}, {}, output.new_report()
  local function on_source(source, ...)
    return control_connection.run(rules.source_named[source], engine.pools.host, ...)
  end
  if resharding.forget_old_names(engine.pools, rules) then
    output.note(rules.default_source, "it has the name of an earlier default source, so past reshardings are forgotten")
  end
  for i, source in ipairs(rules.source_names) do answers[i] = on_source(source, records.read) end
  local faults = 0
  for _, each in ipairs(chosen_tables(records.tables(rules, answers), wanted)) do
    local comparison, abandoned = gather(rules, each, on_source, output)
    comparison.parent_keys = each.logical.parent_link and key_types_of(adoptions, each.logical.parent_link.parent)
    compare.describe(comparison)
    if comparison.relation then faults = faults + count_faults(engine, each, report) end
    if comparison.relation or abandoned[1] then
      adoptions[#adoptions + 1] = { comparison = comparison, abandoned = abandoned, table = each }
    end
  end
  if faults > 0 then return nil, "these rules would not find every row, so nothing was recorded" end
  stop_old_hosts(engine, adoptions, output)
  for _, adoption in ipairs(adoptions) do record(adoption, on_source) end
  return #adoptions
end

return adopt
