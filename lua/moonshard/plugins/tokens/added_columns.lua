-- Adds columns to an INSERT ... VALUES, with a value for each row. It may be used several times on one statement.
--   INSERT INTO t (a) VALUES (1), (2)  ->  INSERT INTO t (a, id) VALUES (1, 1001), (2, 1002)
--   INSERT INTO t VALUES (1)           ->  INSERT INTO t (a, id) VALUES (1, 1001)

local has_column_list = setmetatable({}, { __mode = "k" })

-- Gives the span that a further column's name is written before. A statement with no list of columns is given one.
local function end_of_columns(ctx, insert)
  local query = ctx.statement.query
  local at = query.target.span.last + (query.node.relation.alias and 3 or 1)
  if query.node.cols then return { first = ctx.statement.partner[at], last = ctx.statement.partner[at] } end
  -- What is written before a longer span comes first, so the names stay ahead of the closing parenthesis.
  local rest = { first = at, last = insert.rows.span.last }
  if not has_column_list[ctx] then
    local names = {}
    for i, name in ipairs(insert.names) do names[i] = ctx:quote_name(name) end
    ctx:prepend(rest, "(" .. table.concat(names, ", "))
    ctx:prepend({ first = at, last = at }, ") ")
    has_column_list[ctx] = true
  end
  return rest
end

---@param ctx moonshard.PluginContext
---@param added { name: string, value: moonshard.CellValue }[]
local function generate(ctx, added)
  local insert = assert(ctx:insert())
  local where = end_of_columns(ctx, insert)
  for _, column in ipairs(added) do
    ctx:prepend(where, ", " .. ctx:quote_name(column.name))
    ctx:add_cells(insert.rows, column.value)
  end
end

return { kind = "token_generator", name = "added_columns", generate = generate }
