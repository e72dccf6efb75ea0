-- Turns a view's query, as PostgreSQL prints it, into text that means the same inside another statement.
local any = require("moonshard.util.collections").any
local columns = require "moonshard.sql.columns"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"
local tree = require "moonshard.sql.tree"

local query_text = {}

local function replace(statement, edits, span, sql)
  edits[#edits + 1] = { start = statement:start_of(span.first), stop = statement:stop_of(span.last), sql = sql }
end

-- In `WITH t AS (...) SELECT * FROM v`, the view's `t` is still the table.
local function qualify_tables(statement, edits, rules, cte_names)
  for _, item in ipairs(statement.tables) do
    local name = item.node.relname
    if not item.node.schemaname and cte_names[name] then
      local qualified = item.relation and rules:table(item.relation.schema, name)
      local is_same = qualified == item.table
        or qualified and qualified.implicit and item.table.implicit and qualified.sources[1] == item.table.sources[1]
      if not is_same then errors.refuse('the WITH query "%s" hides a table that a view uses: rename it', name) end
      replace(statement, edits, item.name_span, quote.qualified(item.relation.schema, name))
    end
  end
end

local function is_stored_in(rule, name)
  return any(rule and rule.stored or {}, function(stored) return stored.column == name end)
end

-- The encrypted table of a subquery that only gives its columns their logical names.
local function renamed_table(query, rules)
  local item, holder = query.from[1], query.holder
  local encrypted = holder and item and item.kind == "table"
    and rules:encrypted_columns(item.node.schemaname, item.node.relname)
  if not (encrypted and holder) or holder.whole_row or #query.node ~= #query.outputs + 1 then return nil end
  if holder.node.lateral or holder.node.alias.colnames or item.sample or query.node.distinctClause then return nil end
  for _, output in ipairs(query.outputs) do
    local stored = output.from and output.from.item == item and output.from.stored
    if stored ~= output.name and not is_stored_in(encrypted.named[output.name], stored) then return nil end
  end
  return item
end

---@param item moonshard.Item an encrypted table
---@param rules moonshard.Rules
---@return boolean is_renamed it is already inside such a subquery, as in a view that comes from a dump
function query_text.is_renamed(item, rules)
  return renamed_table(item.query, rules) == item
    and any(item.query.outputs, function(output) return output.from.stored ~= output.name end)
end

-- The stored view has `(SELECT id, card_cipher AS card FROM t) t` where the user wrote `t` (plan/ddl/from_query.lua).
local function restore_encrypted_tables(statement, edits, rules)
  for _, query in ipairs(statement.queries) do
    local item = renamed_table(query, rules)
    if item then
      local open = statement.enclosing[item.span.first]
      replace(statement, edits, { first = open, last = item.span.first - 1 }, "")
      replace(statement, edits, { first = item.span.last + 1, last = statement.partner[open] }, " ")
    end
  end
end

-- `k = 'a'` on a varchar is printed as `(k)::text = 'a'::text`, in which the planner would not see a key.
local function drop_implicit_casts(statement, edits)
  tree.walk(statement.root, function(node)
    local operator = node.tag == "A_Expr" and tree.builtin_name(node.name)
    for _, side in ipairs((operator == "=" or operator == "<>") and { node.lexpr, node.rexpr } or {}) do
      local type_name = side.tag == "TypeCast" and not side.typeName.arrayBounds and side.typeName
      local column = type_name and tree.builtin_name(type_name.names) == "text" and columns.of(side.arg)
      if column and column.definition and column.definition.type == "varchar" and not column.definition.domain then
        replace(statement, edits, statement:span(side), statement:text_of(statement:span(side.arg)))
      end
    end
  end)
end

local function edited(statement, span, edits)
  table.sort(edits, function(a, b) return a.start < b.start end)
  local parts, from = {}, statement:start_of(span.first)
  for i, edit in ipairs(edits) do
    parts[i], from = statement.text:sub(from + 1, edit.start) .. edit.sql, edit.stop
  end
  return table.concat(parts) .. statement.text:sub(from + 1, statement:stop_of(span.last))
end

---@param statement moonshard.Statement a view's query, resolved
---@param rules moonshard.Rules
---@param cte_names table<string, true> the WITH queries of the statement that uses the view
---@return string sql
function query_text.of(statement, rules, cte_names)
  local edits = {}
  qualify_tables(statement, edits, rules, cte_names)
  restore_encrypted_tables(statement, edits, rules)
  drop_implicit_casts(statement, edits)
  return edited(statement, statement:whole(), edits)
end

---@param statement moonshard.Statement a view's query, resolved, with one table and no subquery
---@param alias string SQL for another name of that table
---@return string? sql its WHERE condition
function query_text.condition(statement, alias)
  local condition, edits = assert(statement.query).node.whereClause, {}
  if not condition then return nil end
  tree.walk(condition, function(node)
    if node.tag == "ColumnRef" then
      replace(statement, edits, statement:span(node), alias .. "." .. quote.name(assert(node.column).stored))
    end
  end)
  return edited(statement, statement:span(condition), edits)
end

return query_text
