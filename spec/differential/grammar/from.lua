-- FROM clauses. An item is { sql, columns, star, identity, rows }: `star` is what * gives, and `rows` an estimate.
local lists = require "spec.differential.lists"

local rules = {}

-- Joining stops at this many estimated rows, which keeps every query quick.
local MAX_ROWS = 2000

local function item_of(sql, alias, outputs, rows, names)
  local columns = lists.times(#outputs, function(i)
    local output, name = outputs[i], names and names[i] or outputs[i].name
    return { sql = alias .. "." .. name, name = name, type = output.type, domain = output.domain, key = output.key }
  end)
  return { sql = sql, columns = columns, star = columns, identity = columns, rows = rows, alias = alias }
end

local function names_repeat(outputs)
  for _, output in ipairs(outputs) do
    if not output.name or #lists.having(outputs, "name", output.name) > 1 then return true end
  end
  return false
end

-- Returns a list of column aliases and its text, where `outputs` need one and at times where they do not.
function rules.column_aliases(g, outputs)
  if not (g:chance(8) or names_repeat(outputs)) then return nil, "" end
  local names = lists.times(#outputs, function() return g:fresh_name("k") end)
  return names, " (" .. lists.commas(names) .. ")"
end

local function aliased(g, sql, outputs, rows)
  local alias = g:fresh_name("t")
  local names, list = g:column_aliases(outputs)
  return item_of(sql .. g:pick { " ", " AS " } .. alias .. list, alias, outputs, rows, names)
end

function rules.base_table(g)
  local source = g:pick(g.on_keys and lists.having(g.data.weighted, "related", true) or g.data.weighted)
  local name, rows = (g:chance(5) and "public." or "") .. source.name, g.data.sizes[source.name]
  local view = g.data.views and g.data.views[source.name]
  if view and g:chance(20) then return aliased(g, view, source, rows) end
  local item
  if g:chance(25) and not g.unaliased[source] then
    g.unaliased[source] = true
    item = item_of(name, source.name, source, rows)
  else
    item = aliased(g, name, source, rows)
  end
  item.is_table = true
  for i, column in ipairs(source) do
    if column.name == source.primary then
      item.identity, item.columns[i].determines = { item.columns[i] }, item.columns
    end
  end
  return item
end

local function without_table(g, beside)
  local number = { { type = "int", domain = "customer" } }
  local arrays = lists.having(beside and beside.columns or {}, "type", "array")
  if #arrays > 0 then return aliased(g, "unnest(" .. g:pick(arrays).sql .. ")", number, 3) end
  if g:chance(50) then return aliased(g, "generate_series(1, " .. g:value { 2, 3, 5 } .. ")", number, 4) end
  local rows = lists.times(g:between(1, 3), function()
    return ("(%d, %s)"):format(g:value { 1, 2, 3, 4, 7 }, g:constant { type = "text", domain = "state" })
  end)
  return aliased(g, "(VALUES " .. lists.commas(rows) .. ")", { number[1], { type = "text", domain = "state" } }, 3)
end

-- `beside` is the item to the left, if this one may be lateral.
function rules.from_item(g, context, beside)
  if g:chance(55) and #context.ctes > 0 then
    local cte = g:pick(context.ctes)
    return aliased(g, cte.name, cte.columns, cte.rows)
  elseif g:chance(beside and 25 or 16) and g:may_nest(context) then
    local lateral = beside and beside.rows < 200 and g:chance(55)
    local outer = lateral and { columns = beside.columns, ctes = context.ctes, depth = context.depth, identity = {} }
    local query = g:query({ ctes = context.ctes, depth = context.depth + 1, outer = outer or context.outer },
      { correlated = lateral })
    local item = aliased(g, (lateral and "LATERAL (" or "(") .. query.sql .. ")", query.columns, query.rows)
    item.lateral = lateral
    return item
  elseif g:chance(5) then
    return without_table(g, beside)
  end
  return g:base_table()
end

-- The columns that USING could name, and whether they are all that the two sides have in common.
local function common_columns(left, right)
  local usable, all = {}, true
  for _, column in ipairs(left.star) do
    local others = lists.having(right.star, "name", column.name)
    if #others == 1 and others[1].type == column.type and #lists.having(left.star, "name", column.name) == 1 then
      usable[#usable + 1] = column
    elseif #others > 0 then
      all = false
    end
  end
  return usable, all
end

local function merge_columns(joined, using)
  local merged = lists.times(#using, function(i)
    local column = using[i]
    return { sql = column.name, name = column.name, type = column.type, domain = column.domain, key = column.key }
  end)
  joined.star = lists.join(merged, lists.filter(joined.star, function(column)
    return #lists.having(using, "name", column.name) == 0
  end))
end

function rules.join(g, context, left)
  local kind = g:pick { "JOIN", "JOIN", "INNER JOIN", "LEFT JOIN", "LEFT JOIN", "LEFT OUTER JOIN", "RIGHT JOIN",
    "FULL JOIN" }
  local right = g:from_item(context, not (kind:find "RIGHT" or kind:find "FULL") and left or nil)
  if g:chance(10) and not right.lateral and left.rows < 100 then
    right = g:join(context, right)
    if right.is_join then right.sql = "(" .. right.sql .. ")" end
  end
  local product = left.rows * right.rows
  local dispatcher, sparsity = g:dispatcher(left.columns, right.columns)
  local rows = math.max(left.rows, product / (sparsity or 1))
  if rows > MAX_ROWS then return left end
  local joined = { columns = lists.join(left.columns, right.columns), star = lists.join(left.star, right.star),
    identity = lists.join(left.identity, right.identity), rows = rows, is_join = true }
  local scope = setmetatable({ columns = joined.columns, identity = joined.identity }, { __index = context })
  local using, natural = common_columns(left, right)
  local loose = product <= MAX_ROWS and kind ~= "FULL JOIN"
  if g:chance(g.on_keys and 20 or 30) and #using > 0 then
    natural = natural and g:chance(30)
    if g:chance(g.on_keys and 20 or 50) and not natural then using = { g:pick(using) } end
    joined.sql = natural and ("%s NATURAL %s %s"):format(left.sql, kind, right.sql)
      or ("%s %s %s USING (%s)"):format(left.sql, kind, right.sql, lists.commas(using, "name"))
    merge_columns(joined, using)
  elseif dispatcher and not (loose and g:chance(right.lateral and 70 or 12)) then
    -- PostgreSQL refuses a FULL JOIN whose equality it has folded away, which depends on its plan.
    local extra = g:chance(30) and " AND " .. g:predicate(scope, 1) or ""
    joined.sql = ("%s %s %s ON %s%s"):format(left.sql, kind, right.sql, dispatcher, extra)
  else
    joined.rows = product
    joined.sql = loose and g:chance(65)
      and ("%s %s %s ON %s"):format(left.sql, kind, right.sql, g:chance(50) and g:predicate(scope, 1) or "true")
      or left.sql .. " CROSS JOIN " .. right.sql
  end
  if g:chance(7) then return aliased(g, "(" .. joined.sql .. ")", joined.star, joined.rows) end
  return joined
end

-- Returns the whole clause as one item, and the conditions that its comma joins need in WHERE.
function rules.from(g, context)
  local item, conditions = g:from_item(context), {}
  for _ = 1, g:pick(context.depth == 0 and { 0, 0, 0, 1, 1, 1, 2, 3 } or { 0, 0, 0, 0, 1 }) do
    item = g:join(context, item)
  end
  if g:chance(10) then
    local other = g:from_item(context, item)
    local dispatcher, sparsity = g:dispatcher(item.columns, other.columns)
    local rows = item.rows * other.rows / (sparsity or 1)
    if rows <= MAX_ROWS then
      conditions[1] = dispatcher
      item = { sql = item.sql .. ", " .. other.sql, columns = lists.join(item.columns, other.columns),
        star = lists.join(item.star, other.star), identity = lists.join(item.identity, other.identity),
        rows = rows }
    end
  end
  -- A column that USING merged has no table, so it can be named only while nothing else has its name.
  item.columns = lists.join(item.columns, lists.filter(item.star, function(column)
    return column.sql == column.name and #lists.having(item.star, "name", column.name) == 1
  end))
  return item, conditions
end

return rules
