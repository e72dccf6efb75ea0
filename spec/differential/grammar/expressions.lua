-- Scalar expressions. None can fail at run time, and equal values of one type always print alike.
--
-- A term is { sql, type, domain, key?, name? }. A scope is { columns, identity, outer?, ctes, depth, grouped? }, where
-- `identity` lists terms that tell its rows apart and `grouped` is the scope that its aggregates read.
local lists = require "spec.differential.lists"
local model = require "spec.differential.model"
local null = require "moonshard.util.null"
local quote = require "moonshard.sql.quote"

local rules = {}

local TYPES = { "int", "int", "int", "text", "text", "numeric", "timestamp", "date", "real", "bool" }

-- <type> stands for an expression and #domain for a constant.
local FORMS = {
  int = { "(<int> % 3)", "(<int> + #int)", "(<int> - <int>)", "abs(<int>)", "length(<text>)", "(- <int>)",
    "extract(month FROM <timestamp>)::int", "cardinality(<array>)", "(<array>)[1]", "<int>::bigint", "(<int> % 2)" },
  text = { "lower(<text>)", "upper(<text>)", "(<text> || <text>)", "left(<text>, 1)", "<int>::text",
    '(<text> COLLATE "C")', "substring(<text> FROM 2 FOR 2)", "<text>::varchar(3)", "concat(<text>, '-', <int>)" },
  numeric = { "(<numeric> * 2)", "(<numeric> + <int>)", "(- <numeric>)", "CAST(<numeric> AS numeric(30, 2))" },
  timestamp = { "date_trunc('month', <timestamp>)", "(<timestamp> + interval '20 days')", "<date>::timestamp",
    "(<timestamptz> AT TIME ZONE 'UTC')" },
  date = { "<timestamp>::date", "(<date> + 1)" },
  timestamptz = { "date_trunc('day', <timestamptz>)" },
  real = { "abs(<real>)" },
  array = { "ARRAY[(<int> % 9)::int, 1]", "(<array> || 7)" },
}
local ANY_TYPE_FORMS = { "coalesce(<@>, <@>)", "nullif(<@>, <@>)", "greatest(<@>, <@>)",
  "CASE WHEN <bool> THEN <@> ELSE <@> END", "CASE WHEN <bool> THEN <@> END" }

function rules.any_type(g, scope)
  if #scope.columns == 0 or g:chance(25) then return g:pick(TYPES) end
  return g:pick(scope.columns).type
end

-- A literal or a $n, for a place where PostgreSQL can infer its type.
function rules.constant(g, like)
  local text = g:value(g.data.values[like.domain])
  if g:chance(3) then return g:chance(g.parameter_share) and g:parameter(like.domain, null) or "NULL" end
  if g:chance(g.parameter_share) then return g:parameter(like.domain, text) end
  if like.type == "int" and g:chance(8) then return g:pick { "'%s'", "(%s)::bigint", "(%s + 0)" }:format(text) end
  if like.type == "int" or like.type == "numeric" then return text end
  return quote.string(text) .. (g:chance(10) and "::" .. (model.casts[like.type] or like.type) or "")
end

function rules.typed_constant(g, type)
  return ("(%s)::%s"):format(g:constant { type = type, domain = type }, model.casts[type] or type)
end

-- A column as it is written: at times without its table, where no other column has its name.
function rules.mention(g, scope, column)
  local bare = g:chance(25) and column.name and #lists.having(scope.columns, "name", column.name) == 1
  return setmetatable({ sql = bare and column.name or column.sql }, { __index = column })
end

-- One fault a query, of a kind that PostgreSQL finds before it reads a row, so that the SQLSTATE is determined.
function rules.mistake(g, scope, type)
  g.mistake_wanted = false
  local ungrouped = scope.grouped and lists.having(scope.grouped.columns, "type", type)[1]
  local unknown = g:pick { "no_such_column", "nowhere.id", "no_such_function(1)" }
  return ungrouped or { sql = unknown, type = type, domain = type }
end

function rules.leaf(g, scope, type)
  local columns = lists.having(scope.columns, "type", type)
  if g.mistake_wanted and g:chance(20) then return g:mistake(scope, type) end
  if scope.grouped and (g:chance(55) or #columns == 0) then return g:aggregate(scope.grouped, type) end
  if #columns > 0 then return g:mention(scope, g:pick(columns)) end
  return { sql = g:typed_constant(type), type = type, domain = type }
end

-- Fills a form's <type> and #domain places.
function rules.fill(g, form, scope, size)
  return (form:gsub("([<#])(%l+)>?", function(mark, type)
    if mark == "#" then return g:constant { type = type, domain = type } end
    return g:expression(scope, type, size).sql
  end))
end

function rules.expression(g, scope, type, size)
  type, size = type or g:any_type(scope), size or 2
  local sql
  if type == "bool" and size > 0 then
    sql = "(" .. g:predicate(scope, size - 1) .. ")"
  elseif size <= 0 or not g:chance(30) then
    return g:leaf(scope, type)
  elseif type == "array" and g:chance(30) and g:may_nest(scope) then
    local numbers = g:subquery(scope, { types = { "int" } }).sql
    sql = ("ARRAY(SELECT (m %% 9)::int FROM (%s) AS numbers (m) ORDER BY 1)"):format(numbers)
  elseif g:chance(20) and g:may_nest(scope) then
    sql = "(" .. g:subquery(scope, { types = { type }, one_row = true }).sql .. ")"
  else
    sql = g:fill(g:pick(g:chance(35) and ANY_TYPE_FORMS or FORMS[type]):gsub("@", type), scope, size - 1)
  end
  return { sql = sql, type = type, domain = type }
end

return rules
