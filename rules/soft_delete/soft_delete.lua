-- Turns DELETE into an UPDATE that stamps the rows, and hides stamped rows unless `session.vars.with_deleted` is set.

local function true_if_all_are_shown(call)
  return call.vars.with_deleted and true or nil
end

local function stamp_instead(ctx, query, column)
  local statement = ctx.statement
  local target = query.target.span
  ctx:replace({ first = target.first - 2, last = target.first - 1 }, "UPDATE ")
  local last = target.last
  if query.node.relation.alias then last = last + (statement:word(last + 1) == "as" and 2 or 1) end
  ctx:append({ first = target.first, last = last }, " SET ", ctx:quote_name(column), " = now() ")
  if statement:word(last + 1) == "using" then ctx:replace({ first = last + 1, last = last + 1 }, "FROM") end
end

local function new(props)
  local is_listed = {}
  for name in props.tables:gmatch "[^,%s]+" do is_listed[name] = true end

  local function decorate(ctx)
    for _, item in ipairs(ctx.statement.tables) do
      if is_listed[item.table.name] then
        local is_live = ctx:column(item, props.column) .. " IS NULL"
        if item.query.kind == "delete" and item == item.query.target then
          stamp_instead(ctx, item.query, props.column)
          ctx:restrict(item, is_live)
        else
          ctx:restrict(item, ctx:hole(true_if_all_are_shown, { as = "literal", otherwise = { is_live } }))
        end
      end
    end
  end

  return { decorate = decorate }
end

return {
  kind = "decorator",
  name = "soft_delete",
  props = { tables = { type = "string", required = true }, column = { type = "string", default = "deleted_at" } },
  new = new,
}
