-- Adds the generated key to an INSERT that leaves its column out or says DEFAULT.

local function row_key(call, row)
  return call.row_keys[row]
end

local function only_key(call)
  return call.row_keys[0]
end

local function word_from(view, first, word)
  while view:word(first) ~= word do
    first = first + 1
  end
  return first
end

-- A column that is GENERATED ALWAYS takes our key only with this clause.
local function overriding(query, column)
  local definition = query.target.relation and query.target.relation.column_named[column]
  local needed = definition and definition.identity and query.node.override == "OVERRIDING_NOT_SET"
  return needed and "OVERRIDING SYSTEM VALUE " or ""
end

---@param ctx moonshard.Context
local function generate(ctx)
  local insert = ctx.facts.insert
  if not insert.generated or insert.from_query then return end
  if not insert.rows then
    local first = word_from(ctx.statement, ctx.statement.query.target.span.last + 1, "default")
    local column = insert.generated.column
    local head = "(" .. ctx:quote_name(column) .. ") " .. overriding(ctx.statement.query, column) .. "VALUES ("
    ctx:replace({ first = first, last = first + 1 }, head, ctx:hole(only_key, { as = "literal" }), ")")
  elseif insert.generated.cell then
    ctx:edit(insert.rows).cells[insert.generated.cell] = row_key
  else
    ctx:use("added_columns", { { name = insert.generated.column, value = row_key } })
    local keyword, clause = insert.rows.span.first - 1, overriding(ctx.statement.query, insert.generated.column)
    if clause ~= "" then ctx:replace({ first = keyword, last = keyword }, clause .. "VALUES") end
  end
end

return { kind = "token_generator", name = "generated_keys", generate = generate }
