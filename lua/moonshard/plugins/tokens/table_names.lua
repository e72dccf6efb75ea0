-- Writes each sharded table's physical name.
-- Where the statement also uses the name, as a qualifier or a row, it stays on as an alias.

local function is_renamed(item)
  return item.kind == "table" and item.table.kind == "sharded"
end

local function rename(ctx, item)
  local view, name = ctx.statement, item.name_span
  local own = { first = view:word(name.last - 1) == "uescape" and name.last - 2 or name.last, last = name.last }
  ctx:replace(own, ctx:physical_name(item))
  if item.named and not item.node.alias then ctx:append(item.span, " AS " .. ctx:quote_name(item.node.relname)) end
end

-- An alias cannot be qualified by a schema.
local function drop_schema(ctx, reference)
  local span = ctx.statement:span(reference)
  ctx:replace({ first = span.first, last = span.last - 3 }, "")
end

---@param ctx moonshard.Context
local function generate(ctx)
  for _, item in ipairs(ctx.statement.tables) do
    if is_renamed(item) then rename(ctx, item) end
  end
  for _, reference in ipairs(ctx.statement.references) do
    if reference.item and is_renamed(reference.item) and #reference.fields > 2 then drop_schema(ctx, reference) end
  end
end

return { kind = "token_generator", name = "table_names", generate = generate }
