-- A table whose `id serial` has a sequence on each node gets one for all nodes here, starting above its rows.
-- A shell table gets a new sequence. Where a node has the logical name, that node's is used, and a comment on it
-- records that this was done.
local ask = require "moonshard.exec.ask"
local collections = require "moonshard.util.collections"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"
local shell = require "moonshard.topology.shell"

local adopt = {}

local MARK = "moonshard:1 numbers the rows of all nodes"
adopt.MARK = MARK

local function has_mark(oid)
  return ("coalesce(pg_catalog.strpos(pg_catalog.obj_description(%s, 'pg_class'), '%s') > 0, false)"):format(oid, MARK)
end

-- Writes the statement that adds the mark to the comment on the sequence $1. Only its owner may, so another role leaves
-- it unmarked, and the next process compares it with the rows again.
local MARKING = [[
SELECT pg_catalog.format('COMMENT ON SEQUENCE %s IS %L', oid::pg_catalog.regclass,
  pg_catalog.concat_ws(' ', pg_catalog.obj_description(oid, 'pg_class'), ']] .. MARK .. [['))
FROM pg_catalog.pg_class WHERE oid = $1::pg_catalog.regclass AND pg_catalog.pg_has_role(relowner, 'USAGE')
  AND NOT ]] .. has_mark "oid"

-- The columns of the table $1 that draw from a sequence.
-- A short sequence counts as CACHE 1, since drawing ahead could pass its end.
local COLUMNS = [[
SELECT a.attname AS name, a.attidentity::pg_catalog.text AS identity, e.text AS default,
  s.seqrelid::pg_catalog.regclass::pg_catalog.text AS sequence,
  a.attidentity <> ''
    OR e.text ~ $re$^nextval\(+'([^']|'')*'(::text\))?::regclass\)$$re$ AS is_plain,
  s.seqrelid = e.owned AS is_owned, ]] .. has_mark "s.seqrelid" .. [[ AS is_marked,
  a.atttypid IN (20, 21, 23, 1700) AS is_number, s.seqincrement > 0 AS rises,
  CASE WHEN s.seqmax::pg_catalog.numeric - s.seqmin > 1e6 * pg_catalog.abs(s.seqincrement)
    THEN LEAST(s.seqcache, 1000000) ELSE 1 END::pg_catalog.int4 AS cache,
  s.seqtypid::pg_catalog.regtype::pg_catalog.text AS type,
  pg_catalog.format('INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %s', s.seqincrement, s.seqmin, s.seqmax,
    s.seqstart, s.seqcache, CASE WHEN s.seqcycle THEN 'CYCLE' END) AS options,
  n.nspname AS schema
FROM pg_catalog.pg_attribute a
JOIN pg_catalog.pg_class c ON c.oid = a.attrelid JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
JOIN pg_catalog.pg_type t ON t.oid = a.atttypid
LEFT JOIN pg_catalog.pg_attrdef d ON d.adrelid = a.attrelid AND d.adnum = a.attnum
CROSS JOIN LATERAL (SELECT coalesce(pg_catalog.pg_get_expr(d.adbin, d.adrelid), t.typdefault) AS text,
  coalesce((SELECT objid FROM pg_catalog.pg_depend WHERE refclassid = c.tableoid AND refobjid = c.oid
      AND refobjsubid = a.attnum AND classid = c.tableoid AND deptype = 'i'),
    pg_catalog.pg_get_serial_sequence($1, a.attname)::pg_catalog.regclass::pg_catalog.oid) AS owned) e
LEFT JOIN pg_catalog.pg_sequence s ON s.seqrelid = CASE WHEN a.attidentity <> '' THEN e.owned
  ELSE pg_catalog.to_regclass(pg_catalog.replace(
    pg_catalog.substring(e.text, $re$nextval\(+'((?:[^']|'')*)'$re$), $$''$$, $$'$$)) END
WHERE a.attrelid = pg_catalog.to_regclass($1) AND a.attnum > 0 AND NOT a.attisdropped
  AND (a.attidentity <> '' OR pg_catalog.strpos(e.text, 'nextval(') > 0)
ORDER BY a.attnum]]

-- The furthest of a column's values and of the value that the node's own sequence gave last.
local FURTHEST = "SELECT %s(pg_catalog.%s(%s), pg_catalog.pg_sequence_last_value("
  .. "pg_catalog.pg_get_serial_sequence($1, $2)::pg_catalog.regclass))::pg_catalog.int8 FROM %s"

-- It never sets the sequence back, and stays within its bounds.
local ADVANCE = [[
SELECT pg_catalog.setval(seqrelid, LEAST(GREATEST(v, seqmin), seqmax))
FROM pg_catalog.pg_sequence, pg_catalog.pg_sequence_last_value(seqrelid) AS last,
  LATERAL (SELECT CASE WHEN seqincrement > 0 THEN pg_catalog.max(x) ELSE pg_catalog.min(x) END
    FROM pg_catalog.unnest($2::pg_catalog.int8[]) AS x) AS furthest (v)
WHERE seqrelid = $1::pg_catalog.regclass
  AND CASE WHEN seqincrement > 0 THEN coalesce(v > last, v >= seqstart) ELSE coalesce(v < last, v <= seqstart) END]]

local EXISTS = "SELECT pg_catalog.to_regclass($1) IS NOT NULL"

local function run_on(dispatcher, source, sql, params, writes)
  return dispatcher:run({ { source = source, sql = sql, params = params } }, writes)[1]
end

---@param dispatcher moonshard.Dispatcher
---@param source string
---@param schema string|nil
---@param name string of a physical table
---@return table columns those that draw from a sequence, in order and by name
function adopt.columns(dispatcher, source, schema, name)
  local columns = {}
  for i, row in ipairs(result.keyed(run_on(dispatcher, source, COLUMNS, { quote.qualified(schema, name) }))) do
    for field, value in pairs(row) do
      if type(value) == "userdata" or type(value) == "cdata" then row[field] = nil end
    end
    columns[i], columns[row.name] = row, row
  end
  return columns
end

---Records that a node's own sequence serves the whole table.
---@param dispatcher moonshard.Dispatcher
---@param source string
---@param sequence string its quoted name
function adopt.mark(dispatcher, source, sequence)
  local sql = ask.value(dispatcher, source, MARKING, { sequence })
  if sql then run_on(dispatcher, source, sql, nil, true) end
end

local function is_unmarked(column)
  return column.is_owned and not column.is_marked
end

---Whether a node's own sequence is to serve the whole table, and has not been set for that yet.
---@param rules moonshard.Rules
---@param logical moonshard.Table
---@param columns table of the table on the default source
---@return boolean
function adopt.is_due(rules, logical, columns)
  return collections.any(not shell.is_wanted(rules, logical) and logical.nodes[2] and columns or {}, is_unmarked)
end

local function existing_nodes(dispatcher, logical, schema)
  local units, nodes = {}, {}
  for i, node in ipairs(logical.nodes) do
    units[i] = { source = node.source, sql = EXISTS, params = { quote.qualified(schema, node.table) } }
  end
  for i, answer in ipairs(dispatcher:run(units)) do
    if result.first_column(answer)[1] == "t" then nodes[#nodes + 1] = logical.nodes[i] end
  end
  return nodes
end

local function advance(dispatcher, home, schema, nodes, column)
  if not (column.is_plain and column.is_number and column.sequence) then return end
  local units, found = {}, {}
  for i, node in ipairs(nodes) do
    local name = quote.qualified(schema, node.table)
    units[i] = { source = node.source, params = { name, column.name }, sql = FURTHEST:format(
      column.rises and "GREATEST" or "LEAST", column.rises and "max" or "min", quote.name(column.name), name) }
  end
  for _, answer in ipairs(dispatcher:run(units)) do
    local value = result.first_column(answer)[1]
    found[#found + 1] = type(value) == "string" and value or nil
  end
  run_on(dispatcher, home, ADVANCE, { column.sequence, "{" .. table.concat(found, ",") .. "}" }, true)
end

-- The sequence must belong to the table's owner, and whoever may insert rows must be able to draw from it.
local OWNERSHIP = [[
SELECT pg_catalog.format('ALTER SEQUENCE %s OWNER TO %s', $2::pg_catalog.text, relowner::pg_catalog.regrole)
FROM pg_catalog.pg_class WHERE oid = $1::pg_catalog.regclass
UNION ALL
SELECT pg_catalog.format('GRANT USAGE ON SEQUENCE %s TO %s', $2::pg_catalog.text,
  CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::pg_catalog.regrole::pg_catalog.text END)
FROM pg_catalog.pg_class, pg_catalog.aclexplode(relacl)
WHERE oid = $1::pg_catalog.regclass AND privilege_type = 'INSERT' AND grantee <> relowner]]

-- Gives the shell's column what the node's has.
local function define(dispatcher, home, name, column)
  local shell_name, column_name = quote.qualified(column.schema, name), quote.name(column.name)
  local alter = ("ALTER TABLE %s ALTER COLUMN %s "):format(shell_name, column_name)
  local function run(sql, params) return run_on(dispatcher, home, sql, params, true) end
  if not column.is_owned then
    local is_here = column.sequence == nil or result.first_column(run(EXISTS, { column.sequence }))[1] == "t"
    if is_here then run(alter .. "SET DEFAULT " .. column.default) end
    return
  end
  local is_identity = column.identity ~= ""
  local sequence = quote.qualified(column.schema, ("%s_%s_seq"):format(name, column.name))
  if is_identity then
    run(("%sADD GENERATED %s AS IDENTITY (%s)"):format(alter, column.identity == "a" and "ALWAYS" or "BY DEFAULT",
      column.options))
    sequence = result.first_column(run("SELECT pg_catalog.pg_get_serial_sequence($1, $2)",
      { shell_name, column.name }))[1] --[[@as string]]
  else
    run(("CREATE SEQUENCE IF NOT EXISTS %s AS %s %s"):format(sequence, column.type, column.options))
  end
  for i, sql in ipairs(result.first_column(run(OWNERSHIP, { shell_name, sequence }))) do
    if i > 1 or not is_identity then run(sql) end
  end
  if is_identity then return end
  run(("ALTER SEQUENCE %s OWNED BY %s.%s"):format(sequence, shell_name, column_name))
  local first, last = column.default:find(quote.string(column.sequence), 1, true)
  run(alter .. "SET DEFAULT " .. column.default:sub(1, first - 1) .. quote.string(sequence)
    .. column.default:sub(last + 1))
end

local function has_all(columns, wanted)
  return collections.all(wanted, function(column) return columns[column.name] end)
end

---Call in a transaction, once the default source has a table of the logical name. It does nothing a second time.
---@param dispatcher moonshard.Dispatcher
---@param rules moonshard.Rules
---@param schema string|nil
---@param name string
function adopt.run(dispatcher, rules, schema, name)
  local logical, home = rules:table(schema, name), rules.default_source
  local has_shell, first = shell.is_wanted(rules, logical), (logical.nodes_on[home] or logical.nodes)[1]
  local of_node = adopt.columns(dispatcher, first.source, schema, first.table)
  if not (has_shell or adopt.is_due(rules, logical, of_node)) then return end
  if has_shell and has_all(adopt.columns(dispatcher, home, schema, name), of_node) then return end
  local nodes = existing_nodes(dispatcher, logical, schema)
  -- This lock keeps out other hosts that do the same, and no reader or writer.
  run_on(dispatcher, home, ("LOCK TABLE %s IN SHARE UPDATE EXCLUSIVE MODE"):format(quote.qualified(schema, name)), nil,
    true)
  local before = adopt.columns(dispatcher, home, schema, name)
  for _, column in ipairs(has_shell and of_node or {}) do
    if not before[column.name] then define(dispatcher, home, name, column) end
  end
  for _, column in ipairs(has_shell and adopt.columns(dispatcher, home, schema, name) or before) do
    if has_shell and not before[column.name] then
      advance(dispatcher, home, schema, nodes, column)
    elseif not has_shell and is_unmarked(column) then
      advance(dispatcher, home, schema, nodes, column)
      adopt.mark(dispatcher, home, column.sequence)
    end
  end
end

return adopt
