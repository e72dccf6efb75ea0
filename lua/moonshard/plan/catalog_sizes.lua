-- Has pg_table_size and its like, `reltuples` and `relpages` give the size of a logical table: that of all its nodes.
--   pg_table_size(c.oid)  ->  (SELECT CASE WHEN sizes ? oid THEN sizes ->> oid ELSE pg_table_size(oid) END ...)
-- `sizes` is a JSON object that each call fills in: see exec/catalog/sizes.lua. A source hint leaves it empty.
local json = require "cjson"
local quote = require "moonshard.sql.quote"

local catalog_sizes = {}

local BEFORE = "(SELECT CASE WHEN sizes OPERATOR(pg_catalog.?) relation::pg_catalog.oid::pg_catalog.text "
  .. "THEN (sizes ->> relation::pg_catalog.oid::pg_catalog.text)::pg_catalog.int8 "
  .. "ELSE pg_catalog.%s(relation) END AS %s FROM (SELECT ("
local AFTER = "::pg_catalog.jsonb) AS moonshard_measured(relation, sizes))"
local TYPE_OF = { reltuples = "float4", relpages = "int4" }

local function sizes_hole(measure, only)
  local function sizes(call)
    if not call.measure_tables or call.hint and call.hint.source then return nil end
    return { quote.string(json.encode(call.measure_tables(call, measure, only))) }
  end
  return { as = "sql", otherwise = { "'{}'" }, fill = sizes }
end

---@param context moonshard.Context of a read
---@param node moonshard.Node a call with one argument
---@param measure string the function's name
---@param only? moonshard.Table the table that the argument names, if that is known
function catalog_sizes.rewrite(context, node, measure, only)
  local statement = context.statement
  local first = statement.token_at[node.location]
  local open = first + 2 * #node.funcname - 1
  context:replace({ first = first, last = open }, BEFORE:format(measure, measure))
  context:add("replace", { first = statement.partner[open], last = statement.partner[open] },
    { ")::pg_catalog.regclass, ", sizes_hole(measure, only), AFTER })
end

---@param context moonshard.Context of a read
---@param node moonshard.Node a reference to `reltuples` or `relpages`
---@param item moonshard.Item its pg_class
function catalog_sizes.rewrite_estimate(context, node, item)
  local column = node.fields[#node.fields].sval
  local lookup = "::pg_catalog.jsonb ->> %s.oid::pg_catalog.text)::pg_catalog.%s, "
  context:add("prepend", node,
    { "(SELECT coalesce((", sizes_hole(column), lookup:format(quote.name(item.name), TYPE_OF[column]) })
  context:append(node, (") AS %s)"):format(column))
end

return catalog_sizes
