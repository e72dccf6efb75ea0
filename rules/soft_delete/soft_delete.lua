-- Turns DELETE into an UPDATE that stamps the rows, and hides stamped rows unless `session.vars.with_deleted` is set.
local plugin = require "moonshard.plugin"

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

-- A condition that holds if the statement may see the row.
local function is_visible(ctx, item, column)
  local is_live = ctx:column(item, column) .. " IS NULL"
  return ctx:hole(true_if_all_are_shown, { as = "literal", otherwise = { is_live } })
end

-- The names of the columns that a new row must overwrite: all but the key that it shares with the stamped row.
local function overwritten_columns(item, key)
  local names, is_key = {}, {}
  for _, name in ipairs(key) do is_key[name] = true end
  for _, column in ipairs(item.relation.columns) do
    if not (is_key[column.name] or column.generated) then names[#names + 1] = column.name end
  end
  return names
end

local function key_of(item, conflict)
  if not conflict.infer then return item.relation.primary_key or plugin.refuse "ON CONFLICT must name its columns" end
  local names = {}
  for _, element in ipairs(conflict.infer.indexElems or {}) do names[#names + 1] = element.name end
  return names
end

-- DO NOTHING  ->  DO UPDATE SET body = excluded.body, deleted_at = excluded.deleted_at WHERE NOT (deleted_at IS NULL)
local function overwrite_instead_of_nothing(ctx, item, conflict, column)
  local key, at = assert(key_of(item, conflict)), item.span.last
  repeat at = at + 1 until ctx.statement:word(at) == "do" and ctx.statement:word(at + 1) == "nothing"
  local assignments, quoted_key = {}, {}
  for i, name in ipairs(overwritten_columns(item, key)) do
    assignments[i] = ("%s = excluded.%s"):format(ctx:quote_name(name), ctx:quote_name(name))
  end
  for i, name in ipairs(key) do quoted_key[i] = ctx:quote_name(name) end
  ctx:replace({ first = at, last = at + 1 }, conflict.infer and "" or "(" .. table.concat(quoted_key, ", ") .. ") ",
    "DO UPDATE SET ", table.concat(assignments, ", "), " WHERE NOT (", is_visible(ctx, item, column), ")")
end

-- DO UPDATE SET body = x  ->  DO UPDATE SET body = CASE WHEN deleted_at IS NULL THEN x ELSE excluded.body END, ...
local function overwrite_instead_of_update(ctx, item, conflict, column)
  local is_assigned, others = {}, {}
  for _, assignment in ipairs(conflict.targetList) do is_assigned[assignment.name] = true end
  for _, name in ipairs(overwritten_columns(item, key_of(item, conflict))) do
    local quoted = ctx:quote_name(name)
    local pieces = { ", " .. quoted .. " = CASE WHEN ", is_visible(ctx, item, column),
      (" THEN %s ELSE excluded.%s END"):format(ctx:column(item, name), quoted) }
    if not is_assigned[name] then table.move(pieces, 1, #pieces, #others + 1, others) end
  end
  for i, assignment in ipairs(conflict.targetList) do
    local value = assignment.val
    if assignment.indirection or value.tag == "MultiAssignRef" or value.tag == "SetToDefault" then
      plugin.refuse("an upsert of %s must set each column as column = expression", item.table.name)
    end
    ctx:prepend(value, "CASE WHEN ", is_visible(ctx, item, column), " THEN ")
    local ending = (" ELSE excluded.%s END"):format(ctx:quote_name(assignment.name))
    ctx:append(value, ending, unpack(i == 1 and others or {}))
  end
  if conflict.whereClause then
    ctx:prepend(conflict.whereClause, "CASE WHEN ", is_visible(ctx, item, column), " THEN ")
    ctx:append(conflict.whereClause, " ELSE true END")
  end
end

-- A stamped row still holds its key. An upsert that meets one must store the new row, as if the old one were gone.
local function overwrite_stamped(ctx, item, conflict, column)
  if not item.relation then plugin.refuse("an upsert needs the columns of %s to be known", item.table.name) end
  local overwrite = conflict.targetList and overwrite_instead_of_update or overwrite_instead_of_nothing
  overwrite(ctx, item, conflict, column)
end

local function new(props)
  local is_listed = {}
  for name in props.tables:gmatch "[^,%s]+" do is_listed[name] = true end

  local function decorate(ctx)
    for _, item in ipairs(ctx.statement.tables) do
      if is_listed[item.table.name] then
        local query = item.query
        if item == query.target and query.kind == "delete" then
          stamp_instead(ctx, query, props.column)
          ctx:restrict(item, ctx:column(item, props.column), " IS NULL")
        elseif item == query.target and query.node.onConflictClause then
          overwrite_stamped(ctx, item, query.node.onConflictClause, props.column)
        else
          ctx:restrict(item, is_visible(ctx, item, props.column))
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
