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
  return needed and " OVERRIDING SYSTEM VALUE" or ""
end

local function list_column(ctx, insert)
  local view, query = ctx.statement, ctx.statement.query
  local column, listed = ctx:quote_name(insert.generated.column), query.node.cols
  local clause = overriding(query, insert.generated.column)
  if listed then
    local close = view.partner[view.enclosing[view.token_at[listed[1].location]]]
    if clause ~= "" then ctx:append({ first = close, last = close }, clause) end
    return ctx:prepend({ first = close, last = close }, ", " .. column)
  end
  local names = {}
  for i, name in ipairs(insert.names) do
    names[i] = ctx:quote_name(name)
  end
  local body = query.target.span.last + (query.node.relation.alias and 3 or 1)
  ctx:prepend({ first = body, last = body }, "(" .. table.concat(names, ", ") .. ", " .. column .. ")" .. clause .. " ")
end

---@param ctx moonshard.Context
local function generate(ctx)
  local insert = ctx.facts.insert
  if not insert.generated or insert.from_query then return end
  if not insert.rows then
    local first = word_from(ctx.statement, ctx.statement.query.target.span.last + 1, "default")
    local column = insert.generated.column
    local head = "(" .. ctx:quote_name(column) .. ")" .. overriding(ctx.statement.query, column) .. " VALUES ("
    ctx:replace({ first = first, last = first + 1 }, head, ctx:hole(only_key, { as = "literal" }), ")")
  elseif insert.generated.cell then
    ctx:edit(insert.rows).cells[insert.generated.cell] = row_key
  else
    list_column(ctx, insert)
    table.insert(ctx:edit(insert.rows).extra, row_key)
  end
end

return { kind = "token_generator", name = "generated_keys", generate = generate }
