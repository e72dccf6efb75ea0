-- Has the shards group a gathered table by the columns that the rest of the query needs (eager aggregation).
-- That holds if the table alone feeds the query's aggregates, or if repeated rows cannot matter, as under EXISTS.
--
--   before:     SELECT u.city, sum(o.amount) FROM t_user u JOIN t_order o ON o.qty = u.user_id GROUP BY 1
--   each node:  SELECT o.qty, sum(o.amount) FROM t_order_0 AS o GROUP BY o.qty
--   then:       SELECT u.city, sum(moonshard_2_1) FROM <rows of t_user> u JOIN <those rows> o ON o.qty = u.user_id ...
--
-- In a correlated subquery, those columns are the ones that it compares with the outer row. The subquery then looks up
-- a few partial aggregates by them (correlation.lua), in place of the table's rows.
local clone = require "table.clone"
local collections = require "moonshard.util.collections"
local column_uses = require "moonshard.plan.distributed.column_uses"
local duplicates = require "moonshard.plan.distributed.duplicates"
local equality = require "moonshard.sql.equality"
local fetch = require "moonshard.plan.distributed.fetch"
local filters = require "moonshard.plan.distributed.filters"
local is_reference = require("moonshard.sql.tree").is_reference
local items = require "moonshard.sql.items"
local layout = require "moonshard.sql.layout"
local partial_aggregates = require "moonshard.plan.distributed.partial_aggregates"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"

local pre_aggregate = { matches = { gather = true } }

---How the shards group the rows of a fetched table.
---@class moonshard.Grouping
---@field keys table<moonshard.Column, true> the only columns that are fetched
---@field partials { name: string, pieces: moonshard.Piece[] }[] the aggregates that follow them
---@field type_holes table<integer, moonshard.Hole> by place among the partials
---@field rewrites moonshard.Token[] make the final query read these rows

local ARITHMETIC = { ["+"] = true, ["-"] = true, ["*"] = true, ["/"] = true }

-- The column of `JOIN ... USING (id)` may have another type than the table's.
local function reads_merged_column(node)
  local column = node.column
  while column and not column.sides do column = column.from end
  return column ~= nil
end

-- Whether the shards can compute an expression from this table alone.
local function write(context, item, node, overrides)
  local name_of = fetch.column_names(context, item)
  return not tree.find(node, reads_merged_column) and filters.write(context.statement, node, function(column)
    return column.item == item and name_of(column) or nil
  end, overrides)
end

-- Whether an expression is NULL when all its columns are.
local function is_strict(node)
  if not node then return false end
  if node.kind ~= "AEXPR_OP" then return is_reference(node) end
  return ARITHMETIC[tree.builtin_name(node.name)] and (is_strict(node.lexpr) or is_strict(node.rexpr))
end

-- The row of NULLs that an outer join adds has no partial aggregates. That is right for `sum(o.amount)`, which skips
-- the row anyway, and is mended for `count(*)`. It would be wrong for `sum(coalesce(o.amount, 1))`.
local function can_push(context, item, call, overrides)
  if call.agg_distinct or not partial_aggregates.name_of(call) or tree.find(call, tree.is_collate) then return false end
  if duplicates.ignored_by_aggregate(call) and not tree.find(call, is_reference) then return false end
  local argument, filter, tokens = call.args and call.args[1], call.agg_filter, {}
  if items.is_nullable(item.query.from, item) and not is_strict(argument) and (argument or filter) then return false end
  if argument and not write(context, item, argument, tokens) then return false end
  if filter and not write(context, item, filter, tokens) then return false end
  table.move(tokens, 1, #tokens, #overrides + 1, overrides)
  return true
end

-- The aggregates that the shards can start, or nil if another one needs every row.
local function pushed_aggregates(context, item, overrides, state)
  local query, pushed = item.query, {}
  if not query.properties.grouped then return duplicates.ignored_in_from(query) and pushed or nil end
  if query.properties.hoisted or query.open then return nil end
  for _, call in ipairs(query.properties.aggregates) do
    if not state.is_split[call] and can_push(context, item, call, overrides) then
      pushed[#pushed + 1] = call
    elseif not duplicates.ignored_by_aggregate(call) then
      return nil
    end
  end
  return pushed
end

-- The conditions that the shards apply whole (push_filters.lua). The final query can do without them, and so without
-- their columns. `a = b` stays, as other rules may take either column for the other.
local function applied_conditions(context, input)
  local found = {}
  for _, condition in ipairs(input.conditions) do
    local node = condition.node
    local equates = node.lexpr and node.lexpr.column and node.rexpr.column and tree.builtin_name(node.name) == "="
    if not (condition.needs_strict or equates) and tree.find(node, is_reference) then
      found[#found + 1] = write(context, input.item, node, {}) and node or nil
    end
  end
  return found
end

local function split_calls(statement, item, calls, grouping)
  local function select(...)
    local position = #grouping.partials + 1
    local name = ("moonshard_%d_%d"):format(item.index, position)
    grouping.partials[position] = { name = name, pieces = { ... } }
    return name, position
  end
  local combined = {}
  for i, call in ipairs(calls) do
    -- SELECT DISTINCT and ORDER BY must still see that two aggregates are the same.
    for j = 1, i - 1 do
      combined[i] = combined[i] or equality.same(statement, calls[j], call) and combined[j]
    end
    if not combined[i] and call.agg_star and items.is_nullable(item.query.from, item) then
      combined[i] = { ("CAST(coalesce(sum(coalesce(%s, 1)), 0) AS bigint)"):format((select("count(*)"))) }
    end
    combined[i] = combined[i] or partial_aggregates.split(statement, call, select, grouping.type_holes)
    table.insert(grouping.rewrites, template.token("replace", statement:span(call), unpack(combined[i])))
  end
end

-- `count(*)` becomes a sum, and must keep its name.
local function keep_names(context, query, rewrites, state)
  local spans = layout.targets(context.statement, query)
  local function is_split(node) return state.is_split[node] end
  for i, target in ipairs(query.node.targetList or {}) do
    for _, output in ipairs(query.outputs) do
      if output.target == target and not (target.name or state.is_named[target]) and tree.find(target, is_split) then
        state.is_named[target] = true
        table.insert(rewrites, template.token("append", spans[i], " AS " .. context:quote_name(output.name)))
      end
    end
  end
end

local function group(context, input, state)
  local statement, item, overrides = context.statement, input.item, {}
  if item.open or item.by_position or item.whole_row or item.query.kind ~= "select" then return end
  local calls = pushed_aggregates(context, item, overrides, state)
  if not calls then return end
  local applied = applied_conditions(context, input)
  local keys, shows_all = column_uses.of(statement, item, table.move(calls, 1, #calls, #applied + 1, clone(applied)))
  if not keys or (shows_all and calls[1]) or duplicates.are_impossible(item, keys) then return end
  for column in pairs(keys) do
    if not duplicates.can_group_by(column) then return end
  end
  local grouping = { keys = keys, partials = {}, type_holes = {}, rewrites = {} }
  for i, node in ipairs(applied) do grouping.rewrites[i] = template.token("replace", statement:span(node), "(true)") end
  for _, call in ipairs(calls) do state.is_split[call] = true end
  split_calls(statement, item, calls, grouping)
  if calls[1] then keep_names(context, item.query, grouping.rewrites, state) end
  table.move(overrides, 1, #overrides, #input.overrides + 1, input.overrides)
  input.grouping, statement.aggregates_early = grouping, statement.aggregates_early or calls[1] ~= nil
end

local function used_columns(input)
  return #collections.filter(input.item.columns, function(column) return column.used end)
end

local function has_fewer_columns(a, b)
  if used_columns(a) ~= used_columns(b) then return used_columns(a) < used_columns(b) end
  return a.item.index < b.item.index
end

---@param context moonshard.Context
---@param node moonshard.LogicalGather
function pre_aggregate.apply(context, node)
  if context.statement.unpushed or node.query.target or node.query.properties.volatile then return end
  local state = { is_split = {}, is_named = {} }
  local tables = collections.filter(node.inputs, function(input)
    return input.kind == "table" and not input.keeps_rows
  end)
  -- Any one table can give `count(*)`. That with the fewest columns in use is likely to shrink most.
  table.sort(tables, has_fewer_columns)
  for _, input in ipairs(tables) do group(context, input, state) end
end

return pre_aggregate
