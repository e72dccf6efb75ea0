-- Finds the names in a statement that differ from node to node, besides those of the tables that a query reads:
-- row types, and the tables, indexes and constraints of DDL. The token generators write them.
local ddl_spans = require "moonshard.sql.ddl_spans"
local labels = require "moonshard.sql.labels"
local map = require("moonshard.util.collections").map
local object_names = require "moonshard.catalog.object_names"
local row_type = require "moonshard.sql.row_type"
local tree = require "moonshard.sql.tree"

local physical = {}

-- The column of `SELECT NULL::t_order` is named t_order.
local function outputs_named_by(statement, type_name)
  local found = {}
  for _, query in ipairs(statement.queries) do
    for _, output in ipairs(query.outputs) do
      if output.expression and labels.cast_named_by(output.expression) == type_name then found[#found + 1] = output end
    end
  end
  return found
end

---@class moonshard.RowType
---@field node moonshard.Node the TypeName
---@field table moonshard.Table
---@field span moonshard.Span the name, without its schema
---@field physical moonshard.Piece the name of a physical table on the unit's data source
---@field outputs moonshard.Column[] those that take their name from it, unless they have an AS

---@param context moonshard.Context
---@return moonshard.RowType[] types each place where a table's name serves as a type, as in `NULL::t_order`
function physical.row_types(context)
  local statement, found = context.statement, {}
  tree.walk(statement.root, function(node)
    local logical = node.tag == "TypeName" and node.location and row_type.table_of(context.rules, node)
    if not logical then return end
    local span = ddl_spans.part(statement, statement.token_at[node.location] + 2 * (#node.names - 1))
    found[#found + 1] = { node = node, table = logical, span = span, physical = context:row_type(logical, span),
      outputs = statement.queries and outputs_named_by(statement, node) or {} }
  end)
  return found
end

---Gives an output column an AS with the name that it has now, unless it has one.
---@param context moonshard.Context
---@param output moonshard.Column
function physical.keep_name(context, output)
  local statement, target = context.statement, output.target
  if not (target and output.expression) or target.name then return end
  -- The expression's span lacks the parentheses around it, and there are as many after it as before.
  local first, span = statement.token_at[target.location], statement:span(target.val)
  context:append({ first = first, last = span.last + span.first - first }, " AS " .. context:quote_name(output.name))
  -- The planner must not add a second AS.
  target.name = output.name
end

-- The constraints in `ON CONFLICT ON CONSTRAINT name`.
local function conflict_targets(statement)
  local uses = {}
  for _, query in ipairs(statement.queries or {}) do
    local infer = query.node.onConflictClause and query.node.onConflictClause.infer
    if infer and infer.conname then
      local target, written = query.target, query.target.node
      uses[#uses + 1] = {
        name = infer.conname,
        span = ddl_spans.part(statement, statement.token_at[infer.location] + 2),
        item = { index = target.index, table = target.table, schema = written.schemaname, name = written.relname },
      }
    end
  end
  return uses
end

---@param use moonshard.NameUse
---@return table<moonshard.DataNode, string>
local function names_by_node(context, use)
  local item, form, found = use.item, "bare", {}
  if use.name and item.table.kind == "sharded" then
    local keeps_name = not item.table.dynamic
    for _, node in ipairs(item.table.nodes) do keeps_name = keeps_name and node.table == item.name end
    local relation = context.catalog:get(item.schema, item.name) or nil
    form = object_names.form(use.name, item.name, relation, use.is_new, keeps_name)
  end
  for _, node in ipairs(item.table.nodes) do
    found[node] = use.name and object_names.on_node(use.name, form, item.name, node.table) or node.table
  end
  return found
end

local FACT_OF = { table = "table_names", index = "index_names", constraint = "constraint_names" }

---@class moonshard.ObjectName
---@field span moonshard.Span the name, without its schema
---@field item moonshard.DdlItem the table that it belongs to
---@field on table<moonshard.DataNode, string> the name on each node

---@param context moonshard.Context
---@param kind "table"|"index"|"constraint"
---@return moonshard.ObjectName[]
function physical.object_names(context, kind)
  if not FACT_OF[kind] then error('the kind is "table", "index" or "constraint"', 2) end
  local uses = context.facts[FACT_OF[kind]] or kind == "constraint" and conflict_targets(context.statement) or {}
  return map(uses, function(use) return { span = use.span, item = use.item, on = names_by_node(context, use) } end)
end

---@class moonshard.ListedObject
---@field span moonshard.Span the whole entry
---@field before string the SQL before its name, such as `ONLY public.`
---@field after string the SQL after it, such as a list of columns
---@field names table<string, string[]> its physical names, by data source

---@param context moonshard.Context
---@return moonshard.ListedObject[] objects those of DDL that lists several, such as `DROP TABLE a, b`
function physical.listed_objects(context)
  local statement, found = context.statement, {}
  for i, entry in ipairs(context.facts.object_list or {}) do
    local use, names = entry.use, {}
    local name_on = names_by_node(context, use)
    for _, node in ipairs(use.item.table.nodes) do
      names[node.source] = names[node.source] or {}
      if use.item.exists(node) then table.insert(names[node.source], name_on[node]) end
    end
    found[i] = {
      span = entry.whole, names = names,
      before = statement.text:sub(statement:start_of(entry.whole.first) + 1, statement:start_of(use.span.first)),
      after = statement.text:sub(statement:stop_of(use.span.last) + 1, statement:stop_of(entry.whole.last)),
    }
  end
  return found
end

return physical
