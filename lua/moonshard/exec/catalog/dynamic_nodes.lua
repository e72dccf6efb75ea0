-- Finds the physical tables that exist beyond those that a rule lists, such as this month's under an INTERVAL rule.
local dynamic_nodes = require "moonshard.topology.dynamic_nodes"
local null = require "moonshard.util.null"
local result = require "moonshard.pg.result"

local node_discovery = {}

-- pg_class is read in the transaction's snapshot, which may be older than a table that it has written to.
-- So the names already known are tried as well, by to_regclass, which sees the present.
local EXISTING = [[
SELECT name FROM (
  SELECT relname::pg_catalog.text FROM pg_catalog.pg_class
  WHERE relname >= $1::pg_catalog.text::pg_catalog.name AND relname < ($1 || '~')::pg_catalog.name
    AND relkind IN ('r', 'p', 'f', 'v')
  UNION SELECT pg_catalog.unnest($2::pg_catalog.text[])) AS found (name)
WHERE pg_catalog.to_regclass(pg_catalog.concat(pg_catalog.quote_ident($3) || '.', pg_catalog.quote_ident(name)))
  IS NOT NULL
ORDER BY name]]

local function unit_for(logical, source, schema)
  local known, state = {}, logical.dynamic
  for _, node in ipairs(logical.nodes_on[source]) do known[#known + 1] = node.dynamic and node.table or nil end
  local params = { state.spell(state.later.prefix), known[1] and known or null, schema or null }
  return { source = source, sql = EXISTING, params = params }
end

---Adds newly found tables to `logical`, and puts each dynamic node that exists in `existing`.
---@param dispatcher moonshard.Dispatcher
---@param schema string|nil as the statement has it
---@param logical moonshard.Table
---@param existing table<moonshard.DataNode, true>
---@return boolean lost a table that existed before has been dropped
function node_discovery.find(dispatcher, schema, logical, existing)
  local units, places, found, lost = {}, {}, {}, false
  for i, source in ipairs(logical.sources) do units[i] = unit_for(logical, source, schema) end
  for i, answer in ipairs(dispatcher:run(units)) do
    for _, row in ipairs(result.keyed(answer)) do
      local suffix = dynamic_nodes.suffix_of(logical, row.name)
      places[#places + 1] = suffix and { source = logical.sources[i], suffix = suffix, name = row.name }
    end
  end
  dynamic_nodes.add(logical, places)
  for _, place in ipairs(places) do found[logical.node_at[place.source][place.name]] = true end
  for _, node in ipairs(logical.nodes) do
    if node.dynamic then
      lost = lost or not (node.absent or found[node])
      node.absent, existing[node] = not found[node], existing[node] or found[node]
    end
  end
  return lost
end

---Fills `call.existing`.
---@param call moonshard.Execution
---@param uses moonshard.TableUse[]
---@return boolean lost
function node_discovery.find_all(call, uses)
  local existing, lost = {}, false
  for _, use in ipairs(uses) do
    if use.table.dynamic and node_discovery.find(call.session.dispatcher, use.schema, use.table, existing) then
      lost = true
    end
  end
  call.existing = existing
  return lost
end

return node_discovery
