-- Lookup: asks which data source holds each of a batch of keys, and then runs its input.
-- `INSERT INTO shipment (sale_id) VALUES (4), (9)` first asks where the sales 4 and 9 lie.
local errors = require "moonshard.util.errors"
local lookup_units = require "moonshard.route.lookup_units"
local move_log = require "moonshard.exec.moves.log"
local new_table = require "table.new"
local protection = require "moonshard.topology.protection"
local result = require "moonshard.pg.result"
local rows = require "moonshard.route.rows"

local lookup = {}

---Locks the rows that it finds against deletion, so it must run inside the write's transaction.
---@param dispatcher moonshard.Dispatcher
---@param plan moonshard.Lookup
---@param texts string[] keys
---@param is_careful? boolean a row that is moving between nodes must not be missed
---@return table<string, string> source_of each key that was found
---@return table<string, string> other_source_of each key that a second source has too
function lookup.find(dispatcher, plan, texts, is_careful)
  local units, source_of, other_source_of = lookup_units.of(plan, texts), new_table(0, #texts), {}
  if not units[1] then return source_of, other_source_of end
  for i, answer in ipairs(is_careful and move_log.run(dispatcher, plan.table, units) or dispatcher:run(units)) do
    local source, asked = units[i].source, units[i].keys
    for _, found in ipairs(result.first_column(answer)) do
      local text = plan.by_position and asked[tonumber(found)] or found
      source_of[text] = source_of[text] or source
      if source_of[text] ~= source then other_source_of[text] = other_source_of[text] or source end
    end
  end
  return source_of, other_source_of
end

---@param link moonshard.ParentLink
---@param text string a join key
---@return string text for a message, hidden if either column is encrypted or masked
function lookup.shown(link, text)
  return protection.shown(link.child, link.join_key, protection.shown(link.parent, link.parent_key, text))
end

---@param dispatcher moonshard.Dispatcher
---@param plan moonshard.ParentLookup
---@param texts string[] join keys
---@return string[] sources of the one parent of each
function lookup.parents(dispatcher, plan, texts)
  local link, sources = plan.parent_link, new_table(#texts, 0)
  local source_of, other_source_of = lookup.find(dispatcher, plan, texts)
  for _, text in ipairs(texts) do
    if not source_of[text] then
      source_of, other_source_of = lookup.find(dispatcher, plan, texts, true)
      break
    end
  end
  for i, text in ipairs(texts) do
    if other_source_of[text] then
      errors.raise("ambiguous_parent", '%s.%s = %s has parents in %s.%s on two data sources, "%s" and "%s"',
        link.child.name, link.join_key, lookup.shown(link, text), link.parent.name, link.parent_key, source_of[text],
        other_source_of[text])
    end
    sources[i] = source_of[text] or errors.raise_about({ t = link.child.name }, "missing_parent",
      "%s.%s = %s has no parent in %s.%s", link.child.name, link.join_key, lookup.shown(link, text), link.parent.name,
      link.parent_key)
  end
  return sources
end

---@return string[]
local function join_keys(operator, call)
  return rows.join_keys(call, operator.insert) or call.is_explained and {}
    or errors.refuse(rows.UNKNOWN_KEY, operator.insert.target.table.name)
end

---@param operator moonshard.LookupOperator
function lookup.run(operator, call, walker)
  call.parent_sources = lookup.parents(call.session.dispatcher, operator.lookup, join_keys(operator, call))
  return walker.run(call, operator.inputs[1])
end

---@param operator moonshard.LookupOperator
function lookup.explain(operator, call, step)
  step.label, step.detail = "Lookup", operator.lookup.table.name
  step.units = lookup_units.of(operator.lookup, join_keys(operator, call))
end

return lookup
