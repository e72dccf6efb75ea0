-- Prepares the queries that ask PostgreSQL about tables: they must find the shell tables, and no physical ones.
local any = require("moonshard.util.collections").any
local Rules = require "moonshard.topology.rules"
local catalog_columns = require "moonshard.plan.catalog_columns"
local catalog_listing = require "moonshard.plan.catalog_listing"
local catalog_references = require "moonshard.plan.catalog_references"
local catalog_session = require "moonshard.plan.catalog_session"
local catalog_sizes = require "moonshard.plan.catalog_sizes"
local derived_table = require "moonshard.rewrite.derived_table"
local physical = require "moonshard.topology.physical"
local references = require "moonshard.sql.references"
local sequences = require "moonshard.plan.analysis.sequences"
local shell = require "moonshard.topology.shell"
local tree = require "moonshard.sql.tree"
local word_set = require("moonshard.util.collections").word_set

local catalog_queries = {}

local TAKES_TABLE_NAME = word_set [[to_regclass regclass to_regtype pg_get_serial_sequence has_table_privilege
  has_column_privilege has_any_column_privilege]]
local MEASURES = word_set "pg_relation_size pg_table_size pg_indexes_size pg_total_relation_size"
local ESTIMATES = word_set "reltuples relpages"
local SIZE_REFUSAL = "the size of a logical table is that of its physical tables: measure each, with a hint for its "
  .. "data source, or call pg_table_size or its like with one argument, in a query of the catalogs alone"

local STATISTICS_REFUSAL = "the statistics of a logical table are those of its physical tables: read them with a hint "
  .. "for each data source"
local NAME_COLUMNS = word_set "relid indexrelid schemaname relname indexrelname"
local TABLE_COLUMNS = word_set "oid relid relname"

local function asks_catalog(node)
  if node.tag == "RangeVar" then return Rules.is_system(node.schemaname or node.relname) end
  local names = node.tag == "FuncCall" and node.funcname or node.tag == "TypeName" and node.names
  local name = names and tree.builtin_name(names)
  return TAKES_TABLE_NAME[name] or MEASURES[name]
end

local function has_shells(rules)
  return any(rules.spellings, function(logical) return shell.is_wanted(rules, logical) end)
end

local function is_spread(rules, logical)
  return logical.kind == "sharded" or shell.is_wanted(rules, logical)
end

local function reads_users_table(statement)
  return any(statement.tables, function(item) return not asks_catalog(item.node) end)
end

-- Rewrites a call such as pg_table_size(oid), or gives the refusal. Only a query of the catalogs alone is rewritten,
-- since no other is sure to run whole on the default source.
local function measure(context, node, name)
  local rules, statement = context.rules, context.statement
  local written = sequences.written_name(statement, node.args[1])
  local named = written and rules:table(references.split_name(written))
  -- A name that is in no rule may be that of an index.
  local relation = written and named and named.implicit and context.catalog:get(references.split_name(written))
  local only = named and (not named.implicit or relation and relation.kind == "r") and named or nil
  if not any(only and { only } or rules.spellings, function(logical) return is_spread(rules, logical) end) then
    return nil
  end
  if node.args[2] or catalog_listing.is_in_from(statement, node) or reads_users_table(statement) then
    return SIZE_REFUSAL
  end
  catalog_sizes.rewrite(context, node, name, only)
end

-- Whether a condition such as `relname = 'setting'` or `oid = 'setting'::regclass` picks a table that is whole on the
-- default source. The catalog's figures for that table are right.
local function picks_whole_table(context, item, condition)
  local is_equality = condition.kind == "AEXPR_OP" and tree.builtin_name(condition.name) == "="
  local compared = is_equality and condition.lexpr and condition.lexpr.column
  local column = compared and compared.item == item and compared.name
  local written = TABLE_COLUMNS[column] and sequences.written_name(context.statement, condition.rexpr)
  if not written then return false end
  local schema, name = nil, written
  if column ~= "relname" then schema, name = references.split_name(written) end
  local logical, rules = context.rules:table(schema, name), context.rules
  if is_spread(rules, logical) or physical.owner(rules, schema, name) then return false end
  -- It might be the name of a shell's index.
  local relation = context.catalog:get(schema, name)
  return relation and relation.kind == "r" or false
end

local function may_describe_shell(context, item)
  local where = item.query.node.whereClause
  return has_shells(context.rules) and not any(where and tree.conjuncts(where, {}) or {}, function(condition)
    return picks_whole_table(context, item, condition)
  end)
end

local function reads_shell_from(context, catalog_name)
  return any(context.statement.tables, function(item)
    return item.node.relname == catalog_name and may_describe_shell(context, item)
  end)
end

local function is_star(node)
  return node.tag == "ColumnRef" and not node.fields[#node.fields].sval
end

-- Its alias hides the names of its tables.
local function is_aliased_join(node)
  return node.tag == "JoinExpr" and node.alias
end

-- Rewrites a reference to pg_class.reltuples or relpages, or gives the refusal.
local function estimate(context, node)
  local item = node.column and node.column.item
  local is_stored = item and item.kind == "table"
  -- In ORDER BY or an outer query, it may name an output. That has been rewritten, unless a star made it.
  local is_lost = not is_stored and tree.find(context.statement.root, is_star)
  if is_lost or tree.find(context.statement.root, is_aliased_join) or reads_users_table(context.statement) then
    return reads_shell_from(context, "pg_class") and SIZE_REFUSAL
  end
  if is_stored and catalog_listing.name_of(item) == "pg_catalog.pg_class" and may_describe_shell(context, item) then
    catalog_sizes.rewrite_estimate(context, node, item)
  end
end

-- pg_stat_user_tables, pg_statio_all_indexes and their like.
local function counts_use_of_tables(name)
  local scope, objects = name:match "^pg_stat%l*_([%l_]+)_(%l+)$"
  return (objects == "tables" or objects == "indexes") and not scope:find "sys$"
end

-- Some tools only list tables from these views, and that answer is right. Any other column may be a counter.
local function may_read_counters(statement)
  local found = false
  tree.walk(statement.root, function(node)
    found = found or node.tag == "ColumnRef" and not NAME_COLUMNS[node.fields[#node.fields].sval]
  end)
  return found
end

-- A shell has the table's definition, but neither its size nor the state of a single table's sequence.
local function refusal_for(context, node)
  if node.tag == "FuncCall" and MEASURES[tree.builtin_name(node.funcname)] and node.args then
    return measure(context, node, tree.builtin_name(node.funcname))
  elseif node.tag == "ColumnRef" and ESTIMATES[node.fields[#node.fields].sval] then
    return estimate(context, node)
  elseif node.tag == "RangeVar" and counts_use_of_tables(node.relname) then
    return may_read_counters(context.statement) and reads_shell_from(context, node.relname) and STATISTICS_REFUSAL
  elseif node.tag == "RangeVar" then
    local owner = sequences.owner(context, node.schemaname, node.relname)
    local source = owner and owner.table.kind == "single" and owner.table.sources[1]
    return source and source ~= context.rules:table(node.schemaname, node.relname).sources[1]
      and ('sequence "%s" is on data source "%s": read it with a hint for that source'):format(node.relname, source)
  end
end

---@param context moonshard.Context of a read
---@return string? refusal for a call without a source hint
function catalog_queries.prepare(context)
  local live, asks, refusal = context.catalog --[[@as moonshard.LiveCatalog]], false, nil
  tree.walk(context.statement.root, function(node)
    asks, refusal = asks or asks_catalog(node), refusal or refusal_for(context, node)
  end)
  if asks and live.make_shells then
    live:make_shells()
    catalog_listing.restrict(context)
    catalog_columns.rewrite(context)
    if catalog_session.rewrite(context) or next(context.rules.encrypted) then derived_table.mend(context) end
    catalog_references.rewrite(context)
  end
  return refusal or nil
end

return catalog_queries
