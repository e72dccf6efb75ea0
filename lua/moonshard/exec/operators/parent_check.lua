-- Parent Check: undoes a write that parts child rows from their parents. `UPDATE shipment SET sale_id = 4` passes only
-- if sale 4 lies on the shipment's source, and a parent's key may change only if no child is left behind.
local errors = require "moonshard.util.errors"
local lookup = require "moonshard.exec.operators.lookup"
local lookup_units = require "moonshard.route.lookup_units"
local newer_rows = require "moonshard.exec.unique.newer_rows"
local render = require "moonshard.route.render"
local result = require "moonshard.pg.result"
local write = require "moonshard.exec.write"

local parent_check = { atomic = true, label = "Parent Check" }

local NONE = {}

-- Reads the parent keys that an UPDATE is about to change: for each template, the rows at each place.
local function read_before(call, operator, list, walker)
  local before = {}
  for _, watched in ipairs(operator.keys) do
    local template = watched.before
    if template and not before[template] then
      walker.supply(call, template)
      before[template] = {}
      for i, answer in ipairs(call.session.dispatcher:run(render.units(template, call, list))) do
        before[template][i] = result.raw(answer).rows
      end
    end
  end
  return before
end

local function check_new_parents(dispatcher, operator, list, returned)
  local link, texts, homes = operator.lookup.parent_link, {}, {}
  for i, place in ipairs(list) do
    for _, row in ipairs(returned[i]) do
      if type(row[operator.join_key]) ~= "string" then
        errors.raise_about({ t = link.child.name, c = link.join_key }, "not_null",
          "%s.%s decides the row's node and cannot be NULL", link.child.name, link.join_key)
      end
      texts[#texts + 1], homes[#homes + 1] = row[operator.join_key], place.source
    end
  end
  for i, source in ipairs(texts[1] and lookup.parents(dispatcher, operator.lookup, texts) or NONE) do
    if source ~= homes[i] then
      errors.refuse("setting %s.%s to %s would leave a row on the wrong node: delete the row and insert it again",
        link.child.name, link.join_key, lookup.shown(link, texts[i]))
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

local function add_child_queries(units, children, new, old)
  local sources = children.parent_link.parent.sources
  local function add(source, sql, texts, complaint)
    if not texts[1] then return end
    local params = lookup_units.params(texts)
    units[#units + 1] = { source = source, sql = sql, params = params, children = children, complaint = complaint }
  end
  for _, source in ipairs(sources) do
    local arrived = {}
    for _, other in ipairs(sources) do
      if other ~= source then add_missing(arrived, new[other], old[other]) end
    end
    add(source, children.any, arrived, ELSEWHERE)
    add(source, children.orphaned[source], add_missing({}, old[source], new[source]), LEFT_BEHIND)
  end
end

-- Under REPEATABLE READ, the queries above miss a child that was committed after the snapshot.
local function check_newer_children(dispatcher, units)
  if not (units[1] and dispatcher.transaction and dispatcher.transaction:keeps_snapshot()) then return end
  local queries = {}
  for i, unit in ipairs(units) do
    queries[i] = { source = unit.source, table = unit.children.table, sql = unit.children.any, params = unit.params }
  end
  if newer_rows.exist(dispatcher, queries) then
    errors.raise("serialization_failure", "could not serialize access due to a concurrent write of a child row")
  end
end

local function check(call, operator, list, returned, before)
  local dispatcher = call.session.dispatcher
  if operator.lookup then check_new_parents(dispatcher, operator, list, returned) end
  local units = {}
  for _, watched in ipairs(operator.keys) do
    local old = values_by_source(list, before[watched.before] or returned, watched.before and 1 or watched.old)
    add_child_queries(units, watched.children, values_by_source(list, returned, watched.new), old)
  end
  -- A row would have been taken with the children of its new key.
  if units[1] and call.takes_rows then
    errors.refuse("one UPDATE cannot move a row of %s past its foreign key and change the key that its children "
      .. "refer to: use two", units[1].children.parent_link.parent.name)
  end
  for i, answer in ipairs(units[1] and dispatcher:run(units) or NONE) do
    local row, unit = result.raw(answer).rows[1], units[i]
    local link = unit.children.parent_link
    if row then
      local key = lookup.shown(link, row[1] --[[@as string]])
      errors.refuse(unit.complaint, link.parent.name, link.parent_key, key, link.child.name, unit.source)
    end
  end
  check_newer_children(dispatcher, units)
end

local function ask(operator, call)
  return write.ask_for(call, operator.stored)
end

function parent_check.run(operator, call, walker)
  local places, returned = walker.places(call, operator), ask(operator, call)
  local before = read_before(call, operator, places, walker)
  local answer = walker.run(call, operator.inputs[1])
  check(call, operator, places, returned, before)
  return answer
end

parent_check.prepare = ask

return parent_check
