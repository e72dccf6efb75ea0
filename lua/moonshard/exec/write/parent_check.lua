-- Finds where parent rows lie, and refuses a write that parted children from their parents.
local errors = require "moonshard.util.errors"
local new_table = require "table.new"
local operators = require "moonshard.exec.operators"
local parent_lookup = require "moonshard.route.parent_lookup"
local protection = require "moonshard.config.protection"
local render = require "moonshard.route.render"
local result = require "moonshard.pg.result"

local parent_check = {}

local NONE = {}

local function shown(tie, text)
  return protection.shown(tie.child, tie.join_key, protection.shown(tie.parent, tie.parent_key, text))
end

---Locks the parent rows against deletion, so it must run inside the write's transaction.
---@param dispatcher moonshard.Dispatcher
---@param lookup moonshard.ParentLookup
---@param texts string[] join keys
---@return string[] sources one for each key
function parent_check.sources(dispatcher, lookup, texts)
  local tie, units, source_of = lookup.tie, parent_lookup.units(lookup, texts), new_table(0, #texts)
  for i, answer in ipairs(units[1] and dispatcher:run(units) or NONE) do
    local source, asked = units[i].source, units[i].keys
    for _, found in ipairs(result.first_column(answer)) do
      local text = lookup.by_position and asked[tonumber(found)] or found
      if (source_of[text] or source) ~= source then
        errors.raise("ambiguous_parent", '%s.%s = %s has parents in %s.%s on two data sources, "%s" and "%s"',
          tie.child.name, tie.join_key, shown(tie, text), tie.parent.name, tie.parent_key, source_of[text], source)
      end
      source_of[text] = source
    end
  end
  local sources = new_table(#texts, 0)
  for i, text in ipairs(texts) do
    sources[i] = source_of[text] or errors.raise("missing_parent", "%s.%s = %s has no parent in %s.%s",
      tie.child.name, tie.join_key, shown(tie, text), tie.parent.name, tie.parent_key)
  end
  return sources
end

---Reads the parent keys that an UPDATE is about to change.
---@param call moonshard.Execution
---@param plan moonshard.ParentCheck
---@param list moonshard.Place[]
---@return table<moonshard.Template, any[][][]> before the rows at each place
function parent_check.read_before(call, plan, list)
  local before = {}
  for _, watched in ipairs(plan.keys) do
    local template = watched.before
    if template and not before[template] then
      operators.supply(call, template)
      before[template] = {}
      for i, answer in ipairs(call.session.dispatcher:run(render.units(template, call, list))) do
        before[template][i] = result.raw(answer).rows
      end
    end
  end
  return before
end

local function check_new_parents(dispatcher, plan, list, returned)
  local tie, texts, homes = plan.lookup.tie, {}, {}
  for i, place in ipairs(list) do
    for _, row in ipairs(returned[i]) do
      if type(row[plan.join_key]) ~= "string" then
        errors.raise("not_null", "%s.%s decides the row's node and cannot be NULL", tie.child.name, tie.join_key)
      end
      texts[#texts + 1], homes[#homes + 1] = row[plan.join_key], place.source
    end
  end
  for i, source in ipairs(texts[1] and parent_check.sources(dispatcher, plan.lookup, texts) or NONE) do
    if source ~= homes[i] then
      errors.refuse("setting %s.%s to %s would leave a row on the wrong node: delete the row and insert it again",
        tie.child.name, tie.join_key, shown(tie, texts[i]))
    end
  end
end

-- By source: one column's distinct values, as a list and as a set.
local function values_by_source(list, rows_at, column)
  local found = {}
  for i, place in ipairs(column and list or NONE) do
    local values = found[place.source] or { has = {} }
    found[place.source] = values
    for _, row in ipairs(rows_at[i]) do
      local text = row[column]
      if type(text) == "string" and not values.has[text] then values[#values + 1], values.has[text] = text, true end
    end
  end
  return found
end

local function add_missing(into, values, others)
  for _, text in ipairs(values or NONE) do
    if not (others and others.has[text]) then into[#into + 1] = text end
  end
  return into
end

local ELSEWHERE = 'a row of %s with %s = %s would lie apart from its children in %s, which are on "%s"'
local LEFT_BEHIND = 'changing %s.%s from %s would leave its children in %s behind on "%s": delete or change them first'

local function add_probes(units, probe, new, old)
  local sources = probe.tie.parent.sources
  local function add(source, sql, texts, complaint)
    if not texts[1] then return end
    local params = parent_lookup.params(texts)
    units[#units + 1] = { source = source, sql = sql, params = params, tie = probe.tie, complaint = complaint }
  end
  for _, source in ipairs(sources) do
    local arrived = {}
    for _, other in ipairs(sources) do
      if other ~= source then add_missing(arrived, new[other], old[other]) end
    end
    add(source, probe.any, arrived, ELSEWHERE)
    add(source, probe.orphaned[source], add_missing({}, old[source], new[source]), LEFT_BEHIND)
  end
end

---Raises if the write, which has run but is not committed, parted a family.
---@param dispatcher moonshard.Dispatcher
---@param plan moonshard.ParentCheck
---@param list moonshard.Place[]
---@param returned any[][][] the guard's columns of the rows written at each place
---@param before table from `read_before`
function parent_check.check(dispatcher, plan, list, returned, before)
  if plan.lookup then check_new_parents(dispatcher, plan, list, returned) end
  local units = {}
  for _, watched in ipairs(plan.keys) do
    local old = values_by_source(list, before[watched.before] or returned, watched.before and 1 or watched.old)
    add_probes(units, watched.probe, values_by_source(list, returned, watched.new), old)
  end
  for i, answer in ipairs(units[1] and dispatcher:run(units) or NONE) do
    local row, unit = result.raw(answer).rows[1], units[i]
    local tie = unit.tie
    if row then
      errors.refuse(unit.complaint, tie.parent.name, tie.parent_key, shown(tie, row[1]), tie.child.name, unit.source)
    end
  end
end

return parent_check
