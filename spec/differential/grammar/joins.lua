-- Joins as applications write them: equal keys, a selective condition, and plain aggregates. The general grammar
-- seldom makes a query that is plain enough for the rules that cut down what a join fetches.
--
-- A relation is { sql, columns, keys, rows }. `keys` are the columns to join on, and `rows` is an estimate.
local lists = require "spec.differential.lists"

local rules = {}

-- Joining stops at this many estimated rows, and a subquery is run for at most this many pairs of rows.
local MAX_ROWS, MAX_PAIRS = 8000, 150000
local MAX_DEPTH = 2

local KINDS = { "JOIN", "JOIN", "JOIN", ",", ",", "LEFT JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN" }
local AGGREGATES = {
  int = { "sum(%s)", "count(%s)", "max(%s)", "min(%s)", "sum(%s)", "count(DISTINCT %s)", "round(avg(%s), 2)" },
  numeric = { "sum(%s)", "round(avg(%s), 2)", "max(%s)" },
  other = { "max(%s)", "min(%s)", "count(%s)", "count(DISTINCT %s)" },
}

local function qualified(alias, columns)
  return lists.times(#columns, function(i)
    local column = columns[i]
    return { sql = alias .. "." .. column.name, name = column.name, type = column.type, domain = column.domain,
      key = column.key }
  end)
end

-- A scope for the general grammar, in which it nests no query and always names a column's table.
local function flat(columns)
  local terms = lists.times(#columns, function(i) return setmetatable({ name = false }, { __index = columns[i] }) end)
  return { columns = terms, identity = {}, ctes = {}, depth = math.huge }
end

function rules.stored_relation(g, wanted)
  local source, alias = wanted or g:pick(g.data.weighted), g:fresh_name("t")
  local columns = qualified(alias, source)
  return { sql = source.name .. " " .. alias, columns = columns, rows = g.data.sizes[source.name], source = source,
    keys = lists.join(columns, qualified(alias, source.join_only or {})) }
end

local function derived(g, sql, query)
  local alias = g:fresh_name("t")
  local columns = qualified(alias, query.columns)
  return { sql = sql .. " " .. alias, columns = columns, keys = columns, rows = query.rows }
end

-- `beside` is the relation to the left, if this one may be lateral.
function rules.relation(g, depth, beside)
  if g:chance(40) and g.shared then return derived(g, "shared", g.shared) end
  if depth >= MAX_DEPTH or not g:chance(beside and 22 or 12) then return g:stored_relation() end
  local outer = g:chance(50) and beside and beside.rows <= 400 and beside or nil
  local query = g:join_query(depth + 1, { outer = outer })
  local relation = derived(g, (outer and "LATERAL (" or "(") .. query.sql .. ")", query)
  relation.lateral = outer
  return relation
end

-- Equates columns of one domain. The second result is about how many pairs of rows there are for each that passes.
function rules.key_match(g, left, right, is_strict)
  local alike, keyed = {}, {}
  for _, a in ipairs(left.keys) do
    for _, b in ipairs(lists.having(right.keys, "domain", a.domain)) do
      if a.type == b.type then table.insert(a.key and b.key and keyed or alike, { a, b }) end
    end
  end
  local all = lists.join(keyed, keyed, alike)
  if not all[1] then return nil end
  local a, b = unpack(g:pick(all))
  local form = "%s = %s"
  if g:chance(12) and not is_strict then
    form = g:pick { "%s IS NOT DISTINCT FROM %s", a.type == "int" and "%s + 1 = %s" or "%s = %s",
      a.type == "text" and "lower(%s) = %s" or "%s = %s", a.type == "text" and '%s COLLATE "C" = %s' or "%s = %s" }
  end
  local sparsity = a.domain == "post" and 250 or a.domain == "account" and 12 or 6
  if g:chance(50) then a, b = b, a end
  local sql = form:format(a.sql, b.sql)
  if g:chance(15) then
    a, b = unpack(g:pick(all))
    sql = ("%s AND %s %s %s"):format(sql, a.sql, g:pick { "=", "=", "=", "<>", "<" }, b.sql)
  end
  return sql, sparsity
end

function rules.selection(g, relation)
  if g:chance(25) then return g:predicate(flat(relation.columns), 1) end
  local column = g:pick(relation.columns)
  if g:chance(20) then return ("%s IN (%s, %s)"):format(column.sql, g:constant(column), g:constant(column)) end
  return ("%s %s %s"):format(column.sql, g:pick { "=", "=", "<", ">", "<>", ">=", "<=" }, g:constant(column))
end

-- (a.x = 1 AND b.y = 2 OR a.x = 3 AND b.y = 4), from which a condition on each table follows.
function rules.alternatives(g, members)
  local first, second = g:pick(members), g:pick(members)
  local common = g:chance(30) and first ~= second and g:key_match(first, second)
  return "(" .. table.concat(lists.times(g:between(2, 3), function()
    local arm = g:selection(first) .. (g:chance(15) and "" or " AND " .. g:selection(second))
    return common and common .. " AND " .. arm or arm
  end), " OR ") .. ")"
end

-- A test of one table against another on their keys, so that the two often lie on the same node.
function rules.partner_test(g, member)
  local partner = g:stored_relation(g:chance(50) and member.source or nil)
  local own, theirs = {}, {}
  for _, a in ipairs(member.keys) do
    for _, b in ipairs(a.key and lists.having(partner.keys, "domain", a.domain) or {}) do
      if b.key and a.type == b.type then own[#own + 1], theirs[#theirs + 1] = a, b end
    end
  end
  if not own[1] then return nil end
  local left, right, condition = lists.commas(own, "sql"), lists.commas(theirs, "sql"), g:selection(partner)
  if g:chance(40) then
    return ("(%s) %s (SELECT %s FROM %s WHERE %s)"):format(left, g:pick { "IN", "IN", "NOT IN" }, right, partner.sql,
      condition)
  end
  local matches = lists.times(#own, function(i) return own[i].sql .. " = " .. theirs[i].sql end)
  return ("%s (SELECT FROM %s WHERE %s AND %s)"):format(g:pick { "EXISTS", "NOT EXISTS" }, partner.sql,
    table.concat(matches, " AND "), condition)
end

function rules.nested_test(g, from, depth)
  local outer = from.rows <= 1500 and from or nil
  local form = g:between(1, 10)
  if form <= 4 and outer then
    return g:pick { "EXISTS (%s)", "NOT EXISTS (%s)" }:format(g:join_query(depth + 1, { outer = outer }).sql)
  end
  local column = g:pick(g:chance(15) and from.keys or from.columns)
  if form <= 8 then
    local wanted = { like = { column }, outer = g:chance(15) and outer or nil }
    local tested = column.sql
    if g:chance(12) then
      wanted.like[2] = g:pick(from.columns)
      tested = ("(%s, %s)"):format(tested, wanted.like[2].sql)
    end
    local operator = g:pick { "IN", "IN", "IN", "NOT IN", "NOT IN", "= ANY" }
    return ("%s %s (%s)"):format(tested, operator, g:join_query(depth + 1, wanted).sql)
  end
  local scalar = g:join_query(depth + 1, { like = { column }, outer = outer, one_row = true })
  return ("%s %s (%s)"):format(column.sql, g:pick { ">", "=", "<=" }, scalar.sql)
end

-- Adds a relation to `from`, unless it has no key in common with it or would make too many rows.
function rules.add_relation(g, from, depth)
  -- A JOIN after a comma cannot see the tables before the comma.
  local kind = from.has_comma and "," or g:pick(KINDS)
  local right = g:relation(depth, not (kind:find "RIGHT" or kind:find "FULL") and from or nil)
  local match, sparsity = g:key_match(from, right, kind == "FULL JOIN")
  if right.lateral then match, sparsity = "true", 12 end
  if not match or from.rows * right.rows / sparsity > MAX_ROWS then return end
  if kind == "," then
    from.sql, from.has_comma = from.sql .. ", " .. right.sql, true
    table.insert(from.conditions, match)
  else
    local extra = g:chance(25) and " AND " .. g:selection(g:chance(30) and from or right) or ""
    local test = g:chance(5) and g:partner_test(g:chance(30) and from.members[1] or right)
    if test then extra = extra .. " AND " .. test end
    from.sql = ("%s %s %s ON %s%s"):format(from.sql, kind, right.sql, match, extra)
  end
  from.rows = math.max(from.rows, right.rows, from.rows * right.rows / sparsity)
  from.columns, from.keys = lists.join(from.columns, right.columns), lists.join(from.keys, right.keys)
  table.insert(from.members, right)
end

function rules.joined_rows(g, depth, outer)
  local first = g:relation(depth)
  if outer and first.rows * outer.rows > MAX_PAIRS then first = g:stored_relation() end
  local from = { sql = first.sql, columns = first.columns, keys = first.keys, rows = first.rows, members = { first },
    conditions = {} }
  local joins = g:pick(depth == 0 and { 0, 1, 1, 1, 1, 2, 2, 3 } or { 0, 0, 0, 1 })
  for _ = 1, outer and outer.rows > 400 and 0 or joins do g:add_relation(from, depth) end
  local conditions = from.conditions
  if outer then conditions[#conditions + 1] = g:key_match(from, outer) end
  for _ = 1, g:pick { 0, 0, 1, 1, 1, depth == 0 and 2 or 0 } do
    conditions[#conditions + 1] = g:selection(g:pick(from.members))
  end
  if g:chance(15) and from.members[2] then conditions[#conditions + 1] = g:alternatives(from.members) end
  if g:chance(15) and from.members[2] then conditions[#conditions + 1] = g:partner_test(g:pick(from.members)) or nil end
  if g:chance(depth > 0 and 8 or from.members[2] and 20 or 75) and depth < MAX_DEPTH and not outer then
    local test = g:nested_test(from, depth)
    conditions[#conditions + 1] = g:chance(12) and ("(%s OR %s)"):format(test, g:selection(from)) or test
  end
  from.sql = " FROM " .. from.sql .. (conditions[1] and " WHERE " .. table.concat(conditions, " AND ") or "")
  return from
end

-- A column that can be compared with `like`, or any column.
function rules.plain_output(g, from, like)
  if not like then return g:pick(from.columns) end
  local typed = lists.having(from.columns, "type", like.type)
  local alike = lists.having(typed, "domain", like.domain)
  if typed[1] then return g:pick(alike[1] and alike or typed) end
  return { sql = g:typed_constant(like.type), type = like.type, domain = like.domain }
end

function rules.aggregate_output(g, from, like)
  if not g:chance(75) and (not like or like.type == "int") then
    return { sql = "count(*)", type = "int", domain = "int" }
  end
  if g:chance(12) and not like then return g:aggregate(flat(from.columns), g:pick { "int", "numeric", "text" }) end
  local column = g:plain_output(from, like)
  local form = g:pick(AGGREGATES[column.type] or AGGREGATES.other)
  local type = form:find "^count" and "int" or form:find "avg" and "numeric" or column.type
  if like and type ~= like.type and not (like.type == "int" and type == "numeric") then
    form, type = "max(%s)", like.type
  end
  return { sql = form:format(column.sql), type = type, domain = form:find "^m" and column.domain or type }
end

local function named(g, outputs)
  return lists.times(#outputs, function(i)
    local output, name = outputs[i], g:fresh_name("c")
    return { sql = output.sql, item = output.sql .. " AS " .. name, name = name, type = output.type,
      domain = output.domain }
  end)
end

function rules.join_select(g, depth, wanted)
  local from, like = g:joined_rows(depth, wanted.outer), wanted.like or {}
  local is_grouped = g:chance(wanted.one_row and 80 or wanted.like and 15 or 50)
  local keys = {}
  local key_count = is_grouped and not wanted.one_row and g:pick { 1, 0, 1, 2 } or 0
  local outputs = lists.times(wanted.like and #like or key_count + g:between(1, 3), function(i)
    if is_grouped and i > key_count then return g:aggregate_output(from, like[i]) end
    if g:chance(10) and depth == 0 and from.rows <= 1500 and not (is_grouped or like[i]) then
      local scalar = g:join_query(depth + 1, { like = { g:pick(from.columns) }, outer = from, one_row = true })
      return { sql = "(" .. scalar.sql .. ")", type = scalar.columns[1].type, domain = scalar.columns[1].domain }
    end
    keys[#keys + 1] = is_grouped and i or nil
    return g:plain_output(from, like[i])
  end)
  outputs = named(g, outputs)
  local sql = "SELECT " .. (g:chance(12) and "DISTINCT " or "") .. lists.commas(outputs, "item") .. from.sql
    .. (keys[1] and " GROUP BY " .. lists.commas(keys) or "")
  if g:chance(15) and is_grouped then sql = sql .. " HAVING count(*) > " .. g:value { 0, 1, 3, 10 } end
  return { sql = sql, columns = outputs, rows = is_grouped and math.min(from.rows, 1 + 40 * #keys) or from.rows,
    one_group = is_grouped and not keys[1] }
end

-- `wanted` may hold: outer (the relation to correlate with), like (columns to be comparable with), one_row.
function rules.join_query(g, depth, wanted)
  local query = g:join_select(depth, wanted)
  while g:chance(depth == 0 and 12 or 8) and not wanted.one_row do
    local arm = g:join_select(math.max(depth, 1), { like = query.columns, outer = wanted.outer })
    local operator = g:pick { "UNION ALL", "UNION", "UNION ALL", "UNION", "INTERSECT", "EXCEPT", "INTERSECT ALL",
      "EXCEPT ALL" }
    query.sql, query.rows = ("%s %s %s"):format(query.sql, operator, arm.sql), query.rows + arm.rows
    query.one_group = false
  end
  query.sorted = {}
  local is_cut = wanted.one_row and not query.one_group
  if not (g:chance(depth == 0 and 40 or 15) or is_cut) then return query end
  query.sorted = lists.times(#query.columns, function(i) return i end)
  local order = lists.times(#query.columns, function(i) return i .. g:pick { "", " DESC", " NULLS FIRST" } end)
  local page = is_cut and " LIMIT 1" or g:chance(75) and g:page():gsub("WITH TIES", "ONLY") or ""
  query.sql = query.sql .. " ORDER BY " .. lists.commas(order) .. page
  return query
end

function rules.join_statement(g)
  local shared = g:chance(8) and g:join_query(1, {})
  g.shared = shared
  local query = g:join_query(0, {})
  if shared then query.sql = ("WITH shared AS (%s) %s"):format(shared.sql, query.sql) end
  return query
end

return rules
