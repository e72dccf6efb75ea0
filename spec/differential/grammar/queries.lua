-- Whole queries: WITH, set operations, DISTINCT, ORDER BY and paging. Rows are cut off only under a total order.
--
-- A query is { sql, columns, rows, sorted }, where `sorted` lists the columns whose sequence is determined.
local lists = require "spec.differential.lists"

local rules = {}

function rules.direction(g)
  local direction = g:pick { "", "", " DESC", " DESC", " ASC", "", " DESC", " USING >" }
  return direction .. g:pick { "", "", "", " NULLS FIRST", " NULLS LAST" }
end

local function count(g, values)
  local value = g:value(values)
  if g:chance(g.parameter_share) then return g:parameter("count", tostring(value)) end
  return g:pick { "%d", "%d", "%d", "%d", "%d", "(%d + 1)", "'%d'" }:format(value)
end

function rules.page(g)
  local limit, offset = count(g, { 1, 2, 3, 5, 8, 20, 0, 4, 3 }), count(g, { 0, 1, 2, 3, 7 })
  return (g:pick { " LIMIT <n>", " LIMIT <n>", " LIMIT <n> OFFSET <m>", " LIMIT <n> OFFSET <m>", " OFFSET <m>",
    " OFFSET <m> LIMIT <n>", " FETCH FIRST <n> ROWS ONLY", " OFFSET <m> ROWS FETCH NEXT <n> ROWS ONLY",
    " FETCH FIRST ROW ONLY", " LIMIT ALL OFFSET <m>", " LIMIT NULL", " OFFSET <m> FETCH FIRST <n> ROWS WITH TIES",
  }:gsub("<(.)>", { n = limit, m = offset }))
end

-- Returns a key, and its position if it is an output. Without a scope it is always one.
function rules.sort_key(g, outputs, scope)
  if scope and g:chance(45) then
    local term = g:expression(scope, nil, 1)
    local collation = term.type == "text" and g:chance(30) and g:pick { ' COLLATE "C"', ' COLLATE "sv-x-icu"' }
    return term.sql .. (collation or "")
  end
  local position = g:between(1, #outputs)
  local output = outputs[position]
  if g:chance(50) and output.name and #lists.having(outputs, "name", output.name) == 1 then
    return output.name, position
  end
  return scope and g:chance(40) and output.sql:find "%." and output.sql or tostring(position), position
end

-- Adds ORDER BY and paging. `keys` are the sort keys that must come first, as DISTINCT ON's do.
local function finish(g, query, wanted, scope, keys)
  local one_row = wanted.one_row and not (query.one_group and query.columns[1].aggregate)
  local total = g:chance(wanted.outermost and 55 or 22) or one_row or #keys > 0
  query.sorted = {}
  if not (total or g:chance(wanted.outermost and 35 or 4)) then return query end
  local visible = true
  for _ = 1, g:between(1, 2) do
    local key, position = g:sort_key(query.columns, scope)
    keys[#keys + 1], visible = key .. g:direction(), visible and position
    query.sorted[#query.sorted + 1] = visible or nil
  end
  local page = ""
  if total then
    local by_identity = g:chance(50) and scope and #scope.identity > 0 and not query.positional
      and #lists.filter(scope.identity, function(term) return not term.sql:find "^[%w_]+%.[%w_]+$" end) == 0
    for i = 1, by_identity and #scope.identity or #query.columns do
      keys[#keys + 1] = (by_identity and scope.identity[i].sql or i) .. (g:chance(25) and g:direction() or "")
    end
    query.sorted = lists.times(#query.columns, function(i) return i end)
    page = one_row and " LIMIT 1" or g:chance(wanted.outermost and 55 or 85) and g:page() or ""
  elseif g:chance(35) then
    page = " FETCH FIRST " .. count(g, { 1, 2, 5 }) .. " ROWS WITH TIES"
  end
  -- PostgreSQL 15 can fail with 21000 on a lone min or max under WITH TIES.
  if query.one_group then page = page:gsub("WITH TIES", "ONLY") end
  query.sql = query.sql .. " ORDER BY " .. lists.commas(keys) .. page
  return query
end

function rules.simple_query(g, context, wanted)
  local query = g:select(context, wanted)
  local distinct, scope, keys = "", query.scope, {}
  if query.unsortable then
    query.sql, query.sorted = "SELECT " .. query.list .. query.body, {}
    return query
  elseif g:chance(9) then
    distinct, scope = "DISTINCT ", nil
  elseif g:chance(6) and not query.positional then
    keys = lists.times(g:between(1, 2), function() return (g:sort_key(query.columns, scope)) end)
    distinct = "DISTINCT ON (" .. lists.commas(keys) .. ") "
    for i, key in ipairs(keys) do keys[i] = key .. g:direction() end
  end
  query.sql = "SELECT " .. distinct .. query.list .. query.body
  -- A key that is not selected could tell apart the tied rows that a positional window numbered at will.
  return finish(g, query, wanted, not query.positional and scope or nil, keys)
end

local function types_of(query)
  return lists.times(#query.columns, function(i) return query.columns[i].type end)
end

function rules.set_operation(g, context, wanted)
  local inner = setmetatable({ depth = context.depth + 1 }, { __index = context })
  local function arm(types)
    local query = g:query(inner, { types = types, domain = wanted.domain, correlated = wanted.correlated })
    local enclose = g:chance(20) or query.sql:find "ORDER BY" or query.sql:find "^WITH"
    return query, enclose and "(" .. query.sql .. ")" or query.sql
  end
  local left, left_sql = arm(wanted.types)
  local right, right_sql = arm(types_of(left))
  local operator = g:pick { "UNION ALL", "UNION ALL", "UNION", "UNION", "INTERSECT", "EXCEPT", "INTERSECT ALL",
    "EXCEPT ALL" }
  local sql = ("%s %s %s"):format(left_sql, operator, right_sql)
  return finish(g, { sql = sql, columns = left.columns, rows = left.rows + right.rows }, wanted, nil, {})
end

-- Walks a table from a few of its rows, for at most three steps.
function rules.recursive_cte(g, context, name)
  local first, next = g:base_table(), g:base_table()
  local scope = setmetatable({ columns = first.columns, identity = first.identity }, { __index = context })
  local start = g:pick(first.columns)
  local steps = lists.having(next.columns, "type", start.type)
  local step = #steps > 0
    and ("SELECT %s, r.depth + 1 FROM %s r JOIN %s ON %s = r.node"):format(
      g:pick(steps).sql, name, next.sql, g:pick(steps).sql)
    or ("SELECT r.node, r.depth + 1 FROM %s r"):format(name)
  local sql = ("%s (node, depth) AS (SELECT %s, 1 FROM %s WHERE %s UNION %s WHERE r.depth < 3)"):format(
    name, start.sql .. (start.type == "int" and "::bigint" or ""), first.sql, g:predicate(scope, 1), step)
  local columns = { { name = "node", type = start.type, domain = start.domain },
    { name = "depth", type = "int", domain = "int" } }
  return { name = name, sql = sql, columns = columns, rows = first.rows, recursive = true }
end

function rules.cte(g, context)
  local name = g:fresh_name("cte")
  if g:chance(18) then return g:recursive_cte(context, name) end
  local query = g:query(context, {})
  local names, list = g:column_aliases(query.columns)
  local columns = lists.times(#query.columns, function(i)
    return setmetatable({ name = names and names[i] }, { __index = query.columns[i] })
  end)
  local sql = ("%s%s AS %s(%s)"):format(name, list, g:pick { "", "", "MATERIALIZED ", "NOT MATERIALIZED " }, query.sql)
  return { name = name, sql = sql, columns = columns, rows = query.rows }
end

-- `wanted` may hold: types, domain (of the first column), one_row, correlated, outermost.
function rules.query(g, context, wanted)
  local own = {}
  if g:chance(context.depth == 0 and 12 or 3) and g:may_nest(context) then
    for i = 1, g:between(1, 2) do
      own[i] = g:cte { ctes = context.ctes, depth = context.depth + 1, outer = context.outer }
      context = { ctes = lists.join(context.ctes, { own[i] }), depth = context.depth, outer = context.outer }
    end
  end
  local combined = g:chance(9) and g:may_nest(context)
  local query = combined and g:set_operation(context, wanted) or g:simple_query(context, wanted)
  if #own > 0 then
    local recursive = #lists.having(own, "recursive", true) > 0 and "RECURSIVE " or ""
    query.sql = "WITH " .. recursive .. lists.commas(own, "sql") .. " " .. query.sql
  end
  return query
end

-- A query inside an expression of `scope`.
function rules.subquery(g, scope, wanted)
  local visible = lists.filter(scope.columns, function(column) return column.sql:find "^[%w_]+%.[%w_]+$" end)
  local outer = { columns = visible, identity = {}, ctes = scope.ctes, depth = math.huge }
  if wanted.correlated == nil then wanted.correlated = g:chance(45) end
  return g:query({ ctes = scope.ctes, depth = scope.depth + 1, outer = wanted.correlated and outer or nil }, wanted)
end

return rules
