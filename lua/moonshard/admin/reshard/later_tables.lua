-- The later tables of an INTERVAL rule with no datetime-upper. The rules do not list them, so the old ones are those
-- that exist. The new rules get one for each period that has a row, or that an old table was made for.
local collections = require "moonshard.util.collections"
local dynamic_nodes = require "moonshard.topology.dynamic_nodes"

local later_tables = {}

local STAGED = "SELECT relname FROM pg_catalog.pg_class WHERE relnamespace = pg_catalog.to_regnamespace($1) "
  .. "AND relkind = 'r' ORDER BY 1"

---@param logical moonshard.Table
---@param name string of a physical table
---@return string? suffix if that is the name of one of its later tables
function later_tables.suffix_of(logical, name)
  return logical.dynamic and dynamic_nodes.suffix_of(logical, name)
end

---@param logical moonshard.Table
---@param source string
---@param suffix string
---@return moonshard.DataNode
function later_tables.node(logical, source, suffix)
  dynamic_nodes.add(logical, { { source = source, suffix = suffix } })
  return logical.node_at[source][dynamic_nodes.name_of(logical, suffix)]
end

---@param job moonshard.ReshardJob
---@param move moonshard.ReshardMove
---@param logical moonshard.Table its old or its new rule
---@return moonshard.ReshardRelation[] relations those that exist, and that this rule takes for later tables
function later_tables.existing(job, move, logical)
  local found = {}
  for _, source in ipairs(logical.dynamic and logical.sources or {}) do
    for _, relation in ipairs(job.relations[source]) do
      local is_later = relation.stored == move.schema_on(source) and later_tables.suffix_of(logical, relation.name)
      found[#found + 1] = is_later and relation or nil
    end
  end
  return found
end

local function add_new_node(move, source, suffix)
  local node = later_tables.node(move.new, source, suffix)
  local place = move.place_at(source, node.table)
  move.place_of[node], place.is_new, place.node = place, true, node
end

-- Without a database strategy, a name may exist on only one source.
local function sources_for(logical, suffix, preferred)
  if logical.database then return logical.sources end
  local known = logical.nodes_named[dynamic_nodes.name_of(logical, suffix)]
  local listed = collections.filter(logical.nodes, function(node) return not node.dynamic end)
  return { known and known[1].source or logical.nodes_on[preferred or ""] and preferred or listed[#listed].source }
end

---Gives a table, and those that are bound to it, their nodes for a period. It stages none of them.
---@param job moonshard.ReshardJob
---@param move moonshard.ReshardMove
---@param suffix string
---@param preferred? string the data source that has the period now
function later_tables.add(job, move, suffix, preferred)
  for _, source in ipairs(sources_for(move.new, suffix, preferred)) do
    for _, each in ipairs(job.moves) do
      local is_bound = each.new.dynamic and each.new.binding == move.new.binding and each.schema == move.schema
      if is_bound and each.is_read then add_new_node(each, source, suffix) end
    end
  end
end

-- An empty t_event_202503 has been made for writes that are yet to come, and so has a partition event_p202503.
-- Neither is for the year 2503.
local function period_of(logical, name)
  for first = 1, #name do
    local suffix = logical.dynamic.later.suffix(name:sub(first))
    if suffix and not name:sub(1, first - 1):find "%d$" then return suffix end
  end
end

---Adds the new later tables that are known before any row is read, with those that an earlier run has staged.
---@param job moonshard.ReshardJob
---@param move moonshard.ReshardMove with its origins
---@param is_changed boolean its rule is
function later_tables.plan(job, move, is_changed)
  local logical = move.new
  if not logical.dynamic then return end
  if not is_changed then
    for _, relation in ipairs(later_tables.existing(job, move, move.old)) do
      add_new_node(move, relation.source, assert(later_tables.suffix_of(logical, relation.name)))
    end
    return
  end
  for _, source in ipairs(logical.sources) do
    for _, row in ipairs(job.readers[source]:run({ STAGED }, { move.place_of[logical.nodes_on[source][1]].staging })) do
      local suffix = later_tables.suffix_of(logical, row[1])
      if suffix then later_tables.add(job, move, suffix, source) end
    end
  end
  for _, origin in ipairs(move.origins) do
    local suffix = period_of(logical, origin.name)
    if suffix then later_tables.add(job, move, suffix, origin.source) end
  end
end

---@param job moonshard.ReshardJob
---@return (fun(relation: moonshard.ReshardRelation): boolean)? is_later nil if no table that moves can have later ones
function later_tables.recogniser(job)
  local rules = {}
  for _, move in ipairs(job.moves) do
    collections.add(rules, move.old.dynamic and move.old, move.new.dynamic and move.new)
  end
  return rules[1] and function(relation)
    return collections.any(rules, function(logical) return later_tables.suffix_of(logical, relation.name) end)
  end
end

return later_tables
