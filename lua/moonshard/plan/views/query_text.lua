-- Turns a view's query, as PostgreSQL prints it, into text that means the same inside another statement.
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

-- The stored view says `t.card_cipher AS card` (plan/ddl/from_query.lua), and the decorator wants `t.card`.
local function name_encrypted_columns(statement, edits, rules)
  for _, query in ipairs(statement.queries) do
    for _, output in ipairs(query.outputs) do
      local column = output.expression and output.from
      local node = column and column.stored and column.item.node
      local encrypted = node and rules:encrypted_columns(node.schemaname, node.relname)
      local rule = encrypted and encrypted.named[output.name]
      for _, stored in ipairs(rule and rule.stored or {}) do
        if stored.column == column.stored then
          local last = statement:span(output.expression).last
          replace(statement, edits, { first = last, last = last }, quote.name(rule.name))
        end
      end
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

---@param statement moonshard.Statement a view's query, resolved
---@param rules moonshard.Rules
---@param cte_names table<string, true> the WITH queries of the statement that uses the view
---@return string sql
function query_text.of(statement, rules, cte_names)
  local edits, parts, whole = {}, {}, statement:whole()
  qualify_tables(statement, edits, rules, cte_names)
  name_encrypted_columns(statement, edits, rules)
  drop_implicit_casts(statement, edits)
  table.sort(edits, function(a, b) return a.start < b.start end)
  local from = statement:start_of(whole.first)
  for i, edit in ipairs(edits) do
    parts[i], from = statement.text:sub(from + 1, edit.start) .. edit.sql, edit.stop
  end
  return table.concat(parts) .. statement.text:sub(from + 1, statement:stop_of(whole.last))
end

return query_text
