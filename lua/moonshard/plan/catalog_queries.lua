-- Prepares the queries that ask PostgreSQL about tables: they must find the shell tables, and no physical ones.
local Rules = require "moonshard.topology.rules"
local catalog_listing = require "moonshard.plan.catalog_listing"
local references = require "moonshard.sql.references"
local shell = require "moonshard.topology.shell"
local tree = require "moonshard.sql.tree"
local word_set = require("moonshard.util.collections").word_set

local catalog_queries = {}

local TAKES_TABLE_NAME = word_set [[to_regclass regclass to_regtype pg_get_serial_sequence has_table_privilege
  has_column_privilege has_any_column_privilege]]
local MEASURES = word_set "pg_relation_size pg_table_size pg_indexes_size pg_total_relation_size"

local function asks_catalog(node)
  if node.tag == "RangeVar" then return Rules.is_system(node.schemaname or node.relname) end
  local names = node.tag == "FuncCall" and node.funcname or node.tag == "TypeName" and node.names
  return names and TAKES_TABLE_NAME[tree.builtin_name(names)]
end

-- `pg_table_size('t_order')` would measure the empty shell.
local function measured_shell(context, node)
  local argument = node.tag == "FuncCall" and MEASURES[tree.builtin_name(node.funcname)] and node.args and node.args[1]
  while argument and argument.tag == "TypeCast" do argument = argument.arg end
  local written = argument and argument.tag == "A_Const" and argument.sval and argument.sval.sval
  if not written then return nil end
  local statement = context.statement
  statement:pin(statement.tokens.slot[statement.token_at[argument.location]] --[[@as integer]])
  local logical = context.rules:table(references.split_name(written))
  return shell.is_wanted(context.rules, logical) and logical.name or nil
end

---@param context moonshard.Context of a read
---@return string? refusal for a call without a source hint
function catalog_queries.prepare(context)
  local live, asks, measured = context.catalog --[[@as moonshard.LiveCatalog]], false, nil
  tree.walk(context.statement.root, function(node)
    asks, measured = asks or asks_catalog(node), measured or measured_shell(context, node)
  end)
  if asks and live.make_shells then
    live:make_shells()
    catalog_listing.restrict(context)
  end
  return measured and ("the size of %s is that of its physical tables: measure each, with a hint for its data source")
    :format(measured)
end

return catalog_queries
