-- Adds the generated key to an INSERT that leaves its column out or says DEFAULT.
--   INSERT INTO t DEFAULT VALUES                ->  INSERT INTO t (id) VALUES (1001)
--   INSERT INTO t (id, a) VALUES (DEFAULT, 1)   ->  INSERT INTO t (id, a) VALUES (1001, 1)
--   INSERT INTO t (a) VALUES (1)                ->  INSERT INTO t (a, id) VALUES (1, 1001)

local function word_from(statement, first, word)
  while statement:word(first) ~= word do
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

---@param ctx moonshard.PluginContext
local function generate(ctx)
  local insert, query = ctx:insert(), assert(ctx.statement.query)
  local key = insert and insert.key
  if not insert or not key then return end
  local clause = overriding(query, key.column)
  if not insert.rows then
    local first = word_from(ctx.statement, query.target.span.last + 1, "default")
    local value = ctx:hole(function(call) return key.value(call, 0) end, { as = "literal" })
    local head = "(" .. ctx:quote_name(key.column) .. ") " .. clause .. "VALUES ("
    ctx:replace({ first = first, last = first + 1 }, head, value, ")")
  elseif key.cell then
    ctx:replace_cells(insert.rows, key.cell, key.value)
  else
    ctx:use("added_columns", { { name = key.column, value = key.value } })
    local keyword = insert.rows.span.first - 1
    if clause ~= "" then ctx:replace({ first = keyword, last = keyword }, clause .. "VALUES") end
  end
end

return { kind = "token_generator", name = "generated_keys", uses = "added_columns", generate = generate }
