-- Adds up the sizes of the nodes of logical tables, and of their indexes.
local ask = require "moonshard.exec.ask"
local json = require "cjson"
local physical = require "moonshard.topology.physical"

local sizes = {}

-- Each data source may have a default schema of its own.
local TABLES = [[
SELECT c.oid, nspname, relname, CASE WHEN nspname = pg_catalog.current_schema() THEN '' ELSE nspname END
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'p') AND c.oid >= 16384]]

-- An index has another name on each node, so it is known by its definition, and by its place among equal ones.
local MEASURE = [[
SELECT owner, relation, %s,
  definition || pg_catalog.row_number() OVER (PARTITION BY owner, definition ORDER BY relation)
FROM (
  SELECT owner, owner, '' FROM pg_catalog.unnest($1::pg_catalog.oid[]) AS owner
  UNION ALL
  SELECT indrelid, indexrelid, indisunique || pg_catalog.substring(pg_catalog.pg_get_indexdef(indexrelid), ' USING .*')
  FROM pg_catalog.pg_index WHERE indrelid = ANY ($1::pg_catalog.oid[])
) AS relations(owner, relation, definition)]]
local ESTIMATES = {
  reltuples = "(SELECT reltuples::pg_catalog.int8 FROM pg_catalog.pg_class WHERE oid = relation)",
  relpages = "(SELECT relpages FROM pg_catalog.pg_class WHERE oid = relation)",
}
-- The `reltuples` of a table that has never been analysed.
local UNKNOWN = -1

local function add(total, size)
  if not total or total == UNKNOWN then return size end
  return total + math.max(size, 0)
end

-- The tables on one source that hold a logical table's rows, or that stand for it in the catalog.
local function find_tables(call, source, only)
  local rules, found, oids = call.session.generation.rules, {}, {}
  for _, row in ipairs(ask.rows(call.session.dispatcher, source, TABLES)) do
    ---@cast row string[]
    local oid, schema, name = row[1], row[2], row[3]
    local owner = physical.owner(rules, schema, name)
    local logical = owner or rules:table(schema, name)
    local is_node = (logical.node_at[source] or {})[name] or owner and owner.dynamic
    local is_shown = source == rules.default_source and name == logical.name
    local is_wanted = logical.kind ~= "broadcast" and not logical.implicit and logical == (only or logical)
    if is_wanted and (is_node or is_shown) then
      oids[#oids + 1] = oid
      found[oid] = { key = row[4] .. "\0" .. logical.name .. "\0", is_node = is_node, is_shown = is_shown }
    end
  end
  return found, oids
end

---@param call moonshard.Execution
---@param measure string the name of a function such as pg_table_size, or of a column of pg_class
---@param only? moonshard.Table
---@return table<string, any> sizes as text, by OID on the default source; null if no node has that relation
function sizes.of(call, measure, only)
  local totals, shown = {}, {}
  local sql = MEASURE:format(ESTIMATES[measure] or ("pg_catalog.%s(relation)"):format(measure))
  for _, source in ipairs(call.session.generation.rules.source_names) do
    local found, oids = find_tables(call, source, only)
    for _, row in ipairs(oids[1] and ask.rows(call.session.dispatcher, source, sql, { oids }) or {}) do
      -- What has been dropped meanwhile has no size.
      local owner, bytes = found[row[1]], tonumber(row[3])
      local key = bytes and owner.key .. tostring(row[4])
      if key and owner.is_node then totals[key] = add(totals[key], bytes) end
      if key and owner.is_shown then shown[row[2]] = key end
    end
  end
  for oid, key in pairs(shown) do shown[oid] = totals[key] and ("%d"):format(totals[key]) or json.null end
  return shown
end

return sizes
