-- Splits aggregates into partial ones on the shards, which one server combines.
--
--   before:     SELECT status, avg(total) FROM t_order GROUP BY status
--   each node:  SELECT status, sum((total) * 1), count(total) FROM t_order_0 GROUP BY 1
--   then:       SELECT moonshard_1, sum(moonshard_2) / sum(moonshard_3) FROM <their rows> GROUP BY moonshard_1
local columns = require "moonshard.sql.columns"
local equality = require "moonshard.sql.equality"
local grouping_sets = require "moonshard.plan.distributed.grouping_sets"
local inputs = require "moonshard.plan.distributed.inputs"
local labels = require "moonshard.sql.labels"
local layout = require "moonshard.sql.layout"
local partial_aggregates = require "moonshard.plan.distributed.partial_aggregates"
local query_properties = require "moonshard.sql.query_properties"
local quote = require "moonshard.sql.quote"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"

local split_aggregates = { matches = { sharded = true } }

---The query being cut in two: what the shards select, and what replaces it in the final text.
local Split = {}
Split.__index = Split

function Split:select(is_key, ...)
  local position = #self.selected + 1
  self.selected[position] = { ... }
  if is_key then table.insert(self.grouped, position) end
  return "moonshard.moonshard_" .. position, position
end

function Split:replace(node, ...)
  table.insert(self.overrides, template.token("replace", self.statement:span(node), ...))
end

local function differs_when_repeated(node)
  return node.routine and (node.routine.returns_set or node.routine.volatile)
end

local function varies(node)
  return node.tag == "ColumnRef" or differs_when_repeated(node)
end

function Split:add_key(node)
  if node.likely_output then return false end
  local output = query_properties.output_of(self.statement, self.query, node)
  if (node.tag == "A_Const" and not output) or not inputs.can_carry(output and output.expression or node) then
    return false
  end
  local expression = output and output.expression or node
  local column = self:key_for(expression) or self:select(true, self.statement:span(expression))
  -- A constant key is not looked for in the other clauses, where the same constant may have another type.
  table.insert(self.keys, { node = expression, column = column, varies = tree.find(expression, varies) })
  self.has_unrepeatable_key = self.has_unrepeatable_key or tree.find(expression, differs_when_repeated)
  if not output then self:replace(node, column) end
  return true
end

function Split:key_for(node)
  for _, key in ipairs(self.keys) do
    if key.node == node or (key.varies and equality.same(self.statement, key.node, node)) then return key.column end
  end
end

-- For count(DISTINCT x), the shards group by x too. A row that fails FILTER gives NULL, which these aggregates skip.
function Split:distinct_aggregate(call, name)
  local argument = self.statement:span(call.args[1])
  local column = not call.agg_filter and self:key_for(call.args[1])
  if call.agg_filter then
    column = self:select(true, "CASE WHEN ", self.statement:span(call.agg_filter), " THEN ", argument, " END")
  end
  return { name .. "(DISTINCT " .. (column or self:select(true, argument)) .. ")" }
end

function Split:combination(call, name)
  if call.agg_distinct then return self:distinct_aggregate(call, name) end
  return partial_aggregates.split(self.statement, call, function(...) return self:select(false, ...) end,
    self.type_holes)
end

function Split:add_aggregate(call)
  local name = partial_aggregates.name_of(call)
  if not name then return false end
  for _, earlier in ipairs(self.aggregates) do
    if equality.same(self.statement, earlier.call, call) then
      self:replace(call, unpack(earlier.pieces))
      return true
    end
  end
  local pieces = self:combination(call, name)
  table.insert(self.aggregates, { call = call, pieces = pieces })
  self:replace(call, unpack(pieces))
  return true
end

-- A column outside GROUP BY is allowed when its table's primary key is in it.
function Split:add_dependent(reference)
  local column = reference.column and equality.unjoined(reference.column)
  if not column or not columns.depends_on_groups(self.statement, self.query, column) then return nil end
  if columns.lacks_equality(column) then return nil end
  local name = self:select(true, self.statement:span(reference))
  table.insert(self.keys, { node = reference, column = name, varies = true })
  table.insert(self.dependents, name)
  return name
end

-- XMLFOREST and XMLATTRIBUTES take a column's name for a tag.
function Split:keep_tags(node)
  for _, entry in ipairs(node.named_args or {}) do
    if not entry.name and entry.val.tag == "ColumnRef" then
      local label = " AS " .. quote.name((labels.of(entry)))
      table.insert(self.overrides, template.token("append", self.statement:span(entry.val), label))
    end
  end
end

-- In `SELECT total, a.total FROM a JOIN b USING (total) ... ORDER BY total`, PostgreSQL sees that both outputs are one
-- column. Over the shards' partial rows they would be two, and the name ambiguous.
function Split:is_shared_name(name)
  local first
  for _, output in ipairs(self.query.outputs) do
    if output.name == name then
      if first and not equality.same(self.statement, first.expression, output.expression) then return true end
      first = output
    end
  end
  return false
end

function Split:rewrite(node, is_operand)
  local column = node.tag and self:key_for(node)
  -- In `max(a COLLATE "C") < b` the explicit collation wins. As a column of the partial rows it would be implicit.
  if is_operand and (column or self.is_aggregate[node]) and tree.find(node, tree.is_collate) then return false end
  self:keep_tags(node)
  if not column and node.tag == "ColumnRef" then
    if node.output then return not self:is_shared_name(node.fields[1].sval) end
    column = self:add_dependent(node)
    if not column then return false end
  end
  if column then
    if is_operand then self.is_operand[column] = true end
    self:replace(node, column)
    return true
  end
  if self.is_aggregate[node] then return self:add_aggregate(node) end
  -- `random()` here may be the GROUP BY key `pg_catalog.random()` to PostgreSQL. We cannot tell, so gather.
  if self.has_unrepeatable_key and differs_when_repeated(node) then return false end
  if node.query then
    local stays = node.query.materialized or (inputs.stands_alone(node.query) and not inputs.reads_shards(node.query))
    return stays and (not node.testexpr or self:rewrite(node.testexpr, true))
  end
  for _, child in ipairs(node) do
    if not self:rewrite(child, node.tag ~= "ResTarget" and node.tag ~= "SortBy") then return false end
  end
  return true
end

function Split:rewrite_all()
  local node = self.query.node
  for _, key in ipairs(query_properties.group_keys(self.query)) do
    if not self:add_key(key) then return false end
  end
  for _, field in ipairs({ "targetList", "windowClause", "distinctClause", "sortClause" }) do
    for _, entry in ipairs(node[field] or {}) do
      if not self:rewrite(entry) then return false end
    end
  end
  for _, field in ipairs({ "havingClause", "limitCount", "limitOffset" }) do
    if node[field] and not self:rewrite(node[field]) then return false end
  end
  return self.selected[1] ~= nil
end

local function has_star(query)
  for _, target in ipairs(query.node.targetList or {}) do
    if tree.is_star(target.val) then return true end
  end
  return false
end

---@param context moonshard.Context
---@param node moonshard.LogicalSharded
---@return moonshard.LogicalAggregate? node nil when the aggregates have no partials
function split_aggregates.apply(context, node)
  local statement, query = context.statement, node.query
  local found = query.properties.grouped and layout.clauses(statement, query)
  if not found or found.scattered or found.lock or query.properties.hoisted or query.open or has_star(query) then
    return nil
  end
  local split = setmetatable({
    statement = statement, query = query, selected = {}, grouped = {}, keys = {}, aggregates = {}, dependents = {},
    overrides = {}, is_aggregate = {}, is_operand = {}, type_holes = {},
  }, Split)
  for _, call in ipairs(query.properties.aggregates) do
    split.is_aggregate[call] = true
  end
  if not split:rewrite_all() then return nil end
  if query_properties.has_grouping_sets(query) and grouping_sets.is_in_doubt(statement, split.keys,
    split.is_operand) then
    return nil
  end
  return {
    kind = "aggregate", query = query, branches = node.branches, selected = split.selected, grouped = split.grouped,
    dependents = split.dependents, type_holes = split.type_holes, overrides = split.overrides,
  }
end

return split_aggregates
