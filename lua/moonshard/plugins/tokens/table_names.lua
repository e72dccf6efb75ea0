-- Writes each sharded table's physical name. If the statement also uses the name, it stays on as an alias.
--   SELECT * FROM t_order               ->  SELECT * FROM t_order_0
--   SELECT t_order.status FROM t_order  ->  SELECT t_order.status FROM t_order_0 AS t_order
local plugin = require "moonshard.plugin"

local function is_renamed(item)
  return item.table and item.table.kind == "sharded"
end

local function names_in(statement)
  local names = {}
  for i = 1, statement.tokens.n do
    local name = statement:word(i) or statement.tokens.kind[i] == "quoted" and statement:token_text(i):sub(2, -2)
    names[#names + 1] = name or nil
  end
  return names
end

-- In `FROM t_order, other AS t_order_0`, the physical name would clash with the alias. It needs an alias of its own.
local function may_clash(item, names)
  for _, name in ipairs(names) do
    if name ~= item.node.relname and item.table.nodes_named[name] then return true end
  end
  return false
end

-- After `WITH t_order_0 AS (...)`, only `public.t_order_0` still means the table.
local function schema_prefix(ctx, item)
  if not item.relation then plugin.refuse("a WITH query has the name of a physical table of %s", item.table.name) end
  return ctx:quote_name(item.relation.schema) .. "."
end

local function rename(ctx, item, names)
  local statement, name = ctx.statement, item.name_span
  local own = { first = statement:word(name.last - 1) == "uescape" and name.last - 2 or name.last, last = name.last }
  if item.captured then
    ctx:replace(own, schema_prefix(ctx, item), ctx:physical_name(item))
  else
    ctx:replace(own, ctx:physical_name(item))
  end
  if item.hidden and item.named_bare then
    plugin.refuse("%s shares its name with another item of FROM: give it an alias", item.table.name)
  end
  if not item.node.alias and not item.hidden and (item.named or may_clash(item, names)) then
    ctx:append(item.span, " AS " .. ctx:quote_name(item.node.relname))
  end
end

-- `public.t_order.status` becomes `t_order.status`, since an alias has no schema. If only the schema tells two tables
-- of one name apart, there is no alias, and it becomes `public.t_order_0.status`.
local function requalify(ctx, reference)
  local span = ctx.statement:span(reference)
  if reference.item.hidden then
    ctx:replace({ first = span.last - 2, last = span.last - 2 }, ctx:physical_name(reference.item))
  else
    ctx:replace({ first = span.first, last = span.last - 3 }, "")
  end
end

---@param ctx moonshard.PluginContext
local function generate(ctx)
  local names = names_in(ctx.statement)
  for _, item in ipairs(ctx.statement.tables) do
    if is_renamed(item) then rename(ctx, item, names) end
  end
  for _, reference in ipairs(ctx.statement.references) do
    if reference.item and is_renamed(reference.item) and #reference.fields > 2 then requalify(ctx, reference) end
  end
end

return { kind = "token_generator", name = "table_names", generate = generate }
