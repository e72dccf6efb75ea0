-- Lists the relations of every data source, and says what each one is to the logical database.
local common_sql = require "moonshard.admin.common_sql"
local errors = require "moonshard.util.errors"
local json = require "cjson"
local physical = require "moonshard.topology.physical"
local quote = require "moonshard.sql.quote"
local shell_sql = require "moonshard.exec.catalog.shell_sql"

local inventory = {}

---@class moonshard.DumpRelation
---@field source string
---@field schema string
---@field name string
---@field sql string its qualified name
---@field oid string
---@field kind string its relkind
---@field is_shell boolean
---@field is_populated boolean
---@field columns string[] without the generated ones
---@field parts string[] the names of its indexes and constraints
---@field drawn integer how many of its columns draw from a sequence
---@field owned_by? string the oid of a sequence's table
---@field logical moonshard.Table
---@field is_defining? boolean the dump has its definition
---@field is_replaced? boolean it is the shell of a single table, or its sequence; the dump has the real one
---@field nodes? moonshard.DumpRelation[] of a defining table: where its rows are

---@alias moonshard.Inventory table<string, moonshard.DumpRelation[]> by data source

local RELATIONS = [[
SELECT json_strip_nulls(json_build_object('schema', nspname, 'name', relname, 'oid', c.oid::text, 'kind', relkind,
  'is_shell', ]] .. shell_sql.is_shell:format "c.oid" .. [[, 'is_populated', relispopulated,
  'columns', ARRAY(SELECT attname FROM pg_attribute
    WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum),
  'parts', ARRAY(SELECT conname FROM pg_constraint WHERE conrelid = c.oid
    UNION SELECT x.relname FROM pg_index JOIN pg_class x ON x.oid = indexrelid WHERE indrelid = c.oid),
  'drawn', (SELECT count(*) FROM pg_attribute LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum
    WHERE attrelid = c.oid AND NOT attisdropped AND (attidentity <> '' OR pg_get_expr(adbin, adrelid) ~ 'nextval[(]')),
  'owned_by', (SELECT refobjid::text FROM pg_depend WHERE relkind = 'S' AND classid = c.tableoid AND objid = c.oid
    AND refclassid = c.tableoid AND deptype IN ('a', 'i'))))
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'p', 'v', 'm', 'f', 'S')
  AND ]] .. common_sql.IS_USER_SCHEMA .. "\n" .. [[
  AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e')
ORDER BY relkind = 'S', nspname, relname]]

local function list(rules, source, ask)
  local relations = {}
  for i, row in ipairs(ask(source, RELATIONS)) do
    local each = json.decode(row[1])
    each.source, each.sql = source, quote.qualified(each.schema, each.name)
    each.logical = each.kind ~= "S" and physical.owner(rules, each.schema, each.name)
      or rules:table(each.schema, each.name)
    relations[i], relations[each.sql], relations[each.oid] = each, each, each
  end
  return relations
end

local function is_node(each)
  local logical = each.logical
  return not each.is_shell and logical.nodes_on[each.source] ~= nil
    and (logical.node_at[each.source][each.name] ~= nil or logical.dynamic ~= nil and each.name ~= logical.name)
end

local function add_node(all, rules, node)
  local logical = node.logical
  local name = quote.qualified(node.schema, logical.name)
  local defining = logical.kind == "single" and node or all[rules.default_source][name]
  if not (defining and (defining.is_shell or is_node(defining)) and defining.drawn >= node.drawn
    and #defining.columns == #node.columns) then
    errors.refuse('table %s has no shell on data source "%s" that matches its node %s: run the dump as the '
      .. "tables' owner, and see docs/catalog.md", name, rules.default_source, node.sql)
  end
  defining.is_defining, defining.nodes = true, defining.nodes or {}
  if logical.kind ~= "broadcast" or not defining.nodes[1] then table.insert(defining.nodes, node) end
end

local function check_nodes(all, defining)
  for _, node in ipairs(defining.logical.kind == "sharded" and defining.logical.nodes or {}) do
    if not all[node.source][quote.qualified(defining.schema, node.table)] then
      errors.refuse('table %s lacks its node "%s" on data source "%s"', defining.sql, node.table, node.source)
    end
  end
end

-- A sequence goes with the table that owns it. The shell of a single table has an unused twin of that table's.
local function place_sequence(all, sequence)
  local owner = all[sequence.source][sequence.owned_by or false]
  if not owner then
    sequence.is_defining = is_node(sequence)
  elseif owner.is_replaced then
    sequence.is_replaced = all[owner.logical.sources[1]][sequence.sql] ~= nil
    sequence.is_defining = not sequence.is_replaced
  else
    sequence.is_defining = owner.is_defining
  end
end

---@param rules moonshard.Rules
---@param ask fun(source: string, sql: string): string[][]
---@param warn fun(message: string)
---@return moonshard.Inventory
function inventory.read(rules, ask, warn)
  local all = {}
  for _, source in ipairs(rules.source_names) do all[source] = list(rules, source, ask) end
  for _, source in ipairs(rules.source_names) do
    for _, each in ipairs(all[source]) do
      if each.kind ~= "S" and is_node(each) then
        add_node(all, rules, each)
      elseif each.is_shell and each.logical.kind == "single" then
        each.is_replaced = all[each.logical.sources[1]][each.sql] ~= nil and each.logical.sources[1] ~= source
      end
    end
  end
  for _, source in ipairs(rules.source_names) do
    for _, each in ipairs(all[source]) do
      if each.kind == "S" then
        place_sequence(all, each)
      elseif each.is_defining then
        check_nodes(all, each)
      elseif not (each.is_replaced or is_node(each)) then
        warn(('%s on data source "%s" is left out: the rules do not place it there'):format(each.sql, source))
      end
    end
  end
  return all
end

return inventory
