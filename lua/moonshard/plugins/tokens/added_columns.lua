-- Adds a column to an INSERT ... VALUES, with a value for each row.

-- Gives the pieces of the one token that names the new columns; they go before the last piece.
local function names_token(ctx, insert)
  local view, names = ctx.statement, {}
  local query = view.query --[[@as moonshard.Query]]
  local at = query.target.span.last + (query.node.relation.alias and 3 or 1)
  if query.node.cols then
    ctx:prepend({ first = view.partner[at], last = view.partner[at] }, "")
  else
    for i, name in ipairs(insert.names) do
      names[i] = ctx:quote_name(name)
    end
    ctx:prepend({ first = at, last = at }, "(" .. table.concat(names, ", "), ") ")
  end
  return ctx.tokens[#ctx.tokens].pieces
end

---@param ctx moonshard.Context
---@param added { name: string, value: fun(call: moonshard.Execution, row: integer): any }[]
local function generate(ctx, added)
  local insert = ctx.facts.insert
  insert.added_names = insert.added_names or names_token(ctx, insert)
  for _, column in ipairs(added) do
    table.insert(insert.added_names, #insert.added_names, ", " .. ctx:quote_name(column.name))
    table.insert(ctx:edit(insert.rows).extra, column.value)
  end
end

return { kind = "token_generator", name = "added_columns", generate = generate }
