-- Adds a column to an INSERT ... VALUES, with a value for each row.

local function list_given_columns(ctx, insert, before)
  local names = {}
  for i, name in ipairs(insert.names) do
    names[i] = ctx:quote_name(name)
  end
  ctx:prepend(before, "(" .. table.concat(names, ", "))
end

---@param ctx moonshard.Context
---@param added { name: string, value: fun(call: moonshard.Call, row: integer): any }[] all at once
local function generate(ctx, added)
  local view, insert = ctx.statement, ctx.facts.insert
  local query = view.query --[[@as moonshard.Query]]
  local token = query.target.span.last + (query.node.relation.alias and 3 or 1)
  if query.node.cols then token = view.partner[token] end
  local before = { first = token, last = token }
  if not query.node.cols then list_given_columns(ctx, insert, before) end
  for _, column in ipairs(added) do
    ctx:prepend(before, ", " .. ctx:quote_name(column.name))
    table.insert(ctx:edit(insert.rows).extra, column.value)
  end
  if not query.node.cols then ctx:prepend(before, ") ") end
end

return { kind = "token_generator", name = "added_columns", generate = generate }
