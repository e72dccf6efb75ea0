-- Conditions, leaning towards the tests on keys that narrow a route.
local array = require "moonshard.sql.array"
local lists = require "spec.differential.lists"
local quote = require "moonshard.sql.quote"

local rules = {}

local COMPARISONS = { "=", "<>", "<", "<=", ">", ">=", ">=", "<>" }

local function subject(g, scope, size)
  local keys = lists.having(scope.columns, "key", true)
  if g:chance(g.on_keys and 70 or 45) and #keys > 0 then return g:mention(scope, g:pick(keys)) end
  return g:expression(scope, nil, size)
end

local function constants(g, like)
  return lists.commas(lists.times(g:between(1, 6), function() return g:constant(like) end))
end

local function array_of(g, like)
  if g:chance(35) then
    local cast = like.type == "int" and g:pick { "", "::bigint[]" } or "::" .. like.type .. "[]"
    return "ARRAY[" .. constants(g, like) .. "]" .. cast
  end
  local text = array.format(lists.times(g:between(0, 5), function() return g:value(g.data.values[like.domain]) end))
  return g:chance(g.parameter_share) and g:parameter(like.domain .. "[]", text) or quote.string(text)
end

function rules.test(g, scope, size)
  local term = subject(g, scope, size)
  local sql, form = term.sql, g:between(1, 20)
  if form <= 3 then return sql .. " = " .. g:constant(term) end
  if form <= 7 then return ("%s %s %s"):format(sql, g:pick(COMPARISONS), g:constant(term)) end
  if form == 8 then return ("%s %s %s"):format(g:constant(term), g:pick(COMPARISONS), sql) end
  if form <= 12 then return ("%s %sIN (%s)"):format(sql, g:chance(20) and "NOT " or "", constants(g, term)) end
  if form <= 14 and term.type ~= "array" then
    local operator = g:pick { "= ANY", "= ANY", "= ANY", "<> ALL", "> ANY", "= ALL" }
    return ("%s %s (%s)"):format(sql, operator, array_of(g, term))
  end
  if form <= 16 then
    local between = g:pick { "BETWEEN", "BETWEEN SYMMETRIC", "NOT BETWEEN" }
    return ("%s %s %s AND %s"):format(sql, between, g:constant(term), g:constant(term))
  end
  if form == 17 then return sql .. g:pick { " IS NULL", " IS NOT NULL", " IS NOT NULL" } end
  if form == 18 then return sql .. g:pick { " IS DISTINCT FROM ", " IS NOT DISTINCT FROM " } .. g:constant(term) end
  if form == 19 then
    local other = subject(g, scope, 0)
    local function row() return ("(%s, %s)"):format(g:constant(term), g:constant(other)) end
    if g:chance(50) then return ("(%s, %s) IN (%s)"):format(sql, other.sql, lists.commas(lists.times(3, row))) end
    return ("(%s, %s) %s %s"):format(sql, other.sql, g:pick(COMPARISONS), row())
  end
  if term.type == "text" and g:chance(50) then return sql .. g:pick { " LIKE '%a%'", " NOT ILIKE 'b%'" } end
  return ("%s %s %s"):format(sql, g:pick(COMPARISONS), g:expression(scope, term.type, size).sql)
end

-- Equates a column of each list, most often two of one domain. Returns nil if no two have the same type.
-- The second result is about how many pairs of rows there are for each that passes.
function rules.dispatcher(g, left, right)
  local keyed, alike, typed = {}, {}, {}
  for _, a in ipairs(left) do
    for _, b in ipairs(lists.having(right, "type", a.type)) do
      local pair = { a.sql, b.sql }
      typed[#typed + 1] = pair
      if a.domain == b.domain then alike[#alike + 1] = pair end
      if a.domain == b.domain and a.key and b.key then keyed[#keyed + 1] = a.sql .. " = " .. b.sql end
    end
  end
  if g:chance(g.on_keys and 90 or 40) and #keyed > 0 then
    return table.concat(keyed, " AND ", 1, math.min(#keyed, 3)), 25
  end
  if #typed == 0 then return nil end
  local pair = g:pick((g:chance(15) or #alike == 0) and typed or alike)
  return g:chance(50) and pair[2] .. " = " .. pair[1] or pair[1] .. " = " .. pair[2], 8
end

function rules.subquery_test(g, scope)
  if g:chance(40) then
    return g:pick { "EXISTS (%s)", "NOT EXISTS (%s)" }:format(g:subquery(scope, { correlated = g:chance(85) }).sql)
  end
  local term = subject(g, scope, 0)
  local wanted = { types = { term.type }, domain = term.domain }
  if g:chance(30) then
    wanted.one_row = true
    return ("%s %s (%s)"):format(term.sql, g:pick(COMPARISONS), g:subquery(scope, wanted).sql)
  end
  if g:chance(15) then
    local other = subject(g, scope, 0)
    wanted.types[2] = other.type
    return ("(%s, %s) %s (%s)"):format(term.sql, other.sql, g:pick { "IN", "NOT IN" }, g:subquery(scope, wanted).sql)
  end
  local operator = g:pick { "IN", "IN", "IN", "NOT IN", "= ANY", "> ALL", "<= ANY" }
  return ("%s %s (%s)"):format(term.sql, operator, g:subquery(scope, wanted).sql)
end

function rules.predicate(g, scope, size)
  if size > 0 and g:chance(40) then
    local form = g:pick { "(%s OR %s)", "%s AND %s", "(%s OR %s)", "%s AND %s", "NOT (%s AND %s)", "NOT (%s OR %s)" }
    return form:format(g:predicate(scope, size - 1), g:predicate(scope, size - 1))
  end
  if g:chance(6) then return g:pick { "NOT (%s)", "(%s) IS NOT TRUE", "(%s) IS NULL" }:format(g:test(scope, 0)) end
  if g:chance(18) and g:may_nest(scope) then return g:subquery_test(scope) end
  if g:chance(8) and scope.outer and #scope.outer.columns > 0 then return g:test(scope.outer, 0) end
  return g:test(scope, math.min(size, 1))
end

return rules
