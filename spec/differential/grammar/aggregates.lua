-- Aggregate and window calls whose result does not depend on the order in which rows arrive.
local lists = require "spec.differential.lists"

local rules = {}

local EXTREMES = { "min(<@>)", "max(<@>)" }
local PLAIN = {
  int = { "count(*)", "count(*)", "count(<text>)", "count(<int>)", "sum(<int>)", "sum(<int>)", "min(<int>)",
    "max(<int>)", "bit_or(<int>::bigint)", "bit_and(<int>::bigint)" },
  numeric = { "sum(<numeric>)", "min(<numeric>)", "max(<numeric>)" },
  bool = { "bool_and(<bool>)", "bool_or(<bool>)", "every(<bool>)" },
}
-- Their scale varies with the input, so they appear only in the outermost select list.
local FINAL = { "avg(<int>)", "avg(<numeric>)", "avg(<int>)", "avg(DISTINCT <int>)", "stddev(<int>)",
  "var_pop(<numeric>)", "avg(<real>)", "sum(<real>)" }

local function plain_call(g, scope, type)
  return g:fill(g:pick(PLAIN[type] or EXTREMES):gsub("@", type), scope, 1)
end

local function filter(g, scope)
  return g:chance(15) and " FILTER (WHERE " .. g:predicate(scope, 1) .. ")" or ""
end

local function ordered_call(g, scope, type)
  local value, direction = g:expression(scope, type, 1).sql, g:direction()
  if type == "text" and g:chance(70) then
    if g:chance(30) then return ("string_agg(DISTINCT %s, ',' ORDER BY %s%s)"):format(value, value, direction) end
    return ("string_agg(%s, ',' ORDER BY %s%s, %s)"):format(value, g:expression(scope).sql, direction, value)
  end
  return ("%s WITHIN GROUP (ORDER BY %s%s)"):format(g:pick { "percentile_disc(0.5)", "mode()" }, value, direction)
end

function rules.aggregate(g, scope, type)
  local call
  if type == "array" then
    local value = g:fill("(<int> % 99)::int", scope, 1)
    call = ("array_agg(%s ORDER BY %s%s)"):format(value, value, g:direction())
  elseif g:chance(type == "text" and 25 or 4) then
    call = ordered_call(g, scope, type)
  elseif type == "int" and g:chance(15) then
    call = g:fill(g:pick { "count(DISTINCT <int>)", "count(DISTINCT <text>)", "sum(DISTINCT <int>)" }, scope, 1)
  elseif type == "numeric" and g:chance(30) then
    local average = g:fill(g:pick { "avg(<int>)", "avg(<numeric>)" }, scope, 1) .. filter(g, scope)
    return { sql = "round(" .. average .. ", 2)", type = type, domain = type }
  else
    call = plain_call(g, scope, type)
  end
  return { sql = call .. filter(g, scope), type = type, domain = type, aggregate = true }
end

function rules.final_aggregate(g, scope)
  return { sql = g:fill(g:pick(FINAL), scope, 1) .. filter(g, scope), type = "numeric", domain = "numeric" }
end

local PEER_FRAMES = { "", "", " RANGE BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING",
  " GROUPS BETWEEN 1 PRECEDING AND CURRENT ROW", " GROUPS UNBOUNDED PRECEDING EXCLUDE GROUP" }

-- A call that counts rows. Rows that tie on the scope's identity are interchangeable, but only for one such call.
local function positional(g, scope, type)
  local value = g:expression(scope, type, 0).sql
  if type == "int" and g:chance(60) then return g:pick { "row_number()", "ntile(3)" }, "" end
  if g:chance(40) then return plain_call(g, scope, type), " ROWS BETWEEN 2 PRECEDING AND 1 FOLLOWING" end
  return g:pick { "lag(%s)", "lead(%s, 2)", "first_value(%s)" }:format(value), ""
end

-- `windows` collects the select's WINDOW clause.
function rules.window(g, scope, type, windows)
  local partition = g:chance(60) and "PARTITION BY " .. g:expression(scope, g:any_type(scope), 1).sql or ""
  local order = lists.times(g:between(0, 2), function() return g:expression(scope, nil, 1).sql .. g:direction() end)
  local call, frame
  if g:chance(40) and #scope.identity > 0 and not windows.positional then
    windows.positional = true
    order[#order + 1] = lists.commas(scope.identity, "sql")
    call, frame = positional(g, scope, type)
  elseif type == "int" and g:chance(40) then
    call, frame = g:pick { "rank()", "dense_rank()" }, ""
  else
    call, frame = plain_call(g, scope, type), #order > 0 and g:pick(PEER_FRAMES) or ""
  end
  local over = "(" .. partition .. (#order > 0 and " ORDER BY " .. lists.commas(order) or "") .. frame .. ")"
  if g:chance(20) then
    local name = g:fresh_name("w")
    windows[#windows + 1], over = name .. " AS " .. over, name
  end
  return { sql = call .. " OVER " .. over, type = type, domain = type }
end

return rules
