-- MERGE. Its source has the target's keys, made from distinct numbers, so that it hits some rows and misses others.
local lists = require "spec.differential.lists"
local tables = require "spec.differential.writes.tables"

local rules = {}

local function scope_of(context, columns)
  return setmetatable({ columns = columns, identity = {} }, { __index = context })
end

function rules.merged_numbers(g, context)
  if g:chance(30) then return ("generate_series(%d, 60, %d)"):format(g:value { 1, 20, 55 }, g:value { 3, 7, 20 }) end
  if g:chance(45) then
    local rows = lists.times(3, function(i) return ("(%d)"):format(g:value { 0, 3, 9, 30, 150 } + i) end)
    return "(VALUES " .. lists.commas(rows) .. ")"
  end
  local from, conditions = g:from(context)
  local scope = scope_of(context, from.columns)
  scope.rows, conditions[#conditions + 1] = from.rows, "true"
  return ("(SELECT DISTINCT (abs(coalesce(%s, 0)) %% 600)::int FROM %s WHERE %s)"):format(
    g:expression(scope, "int", 0).sql, from.sql, table.concat(conditions, " AND "))
end

function rules.when(g, kind, scope, is_last)
  return (" WHEN %s%s THEN "):format(kind, not (is_last and g:chance(60)) and " AND " .. g:predicate(scope, 1) or "")
end

function rules.merge(g, context, target)
  local keys, alias = tables.keys[target.source.name], g:fresh_name "m"
  local source = { { sql = alias .. ".number", name = "number", type = "int", domain = "int" } }
  local selected, equal, names, values = {}, {}, {}, {}
  for _, column in ipairs(target.columns) do
    if keys[column.name] then
      source[#source + 1] = setmetatable({ sql = alias .. "." .. column.name }, { __index = column })
      selected[#selected + 1] = keys[column.name]:gsub("#", "number") .. " AS " .. column.name
      equal[#equal + 1] = column.sql .. " = " .. source[#source].sql
      names[#names + 1], values[#values + 1] = column.name, g:pick { column.name, source[#source].sql }
    end
  end
  local both, source_only = scope_of(context, lists.join(target.columns, source)), scope_of(context, source)
  local sql = ("MERGE INTO %s USING (SELECT number, %s FROM %s AS numbers (number)) %s ON %s"):format(target.sql,
    lists.commas(selected), g:merged_numbers(context), alias, table.concat(equal, " AND "))
  local count = g:pick { 0, 1, 1, 2, 3 }
  for i = 1, count do
    sql = sql .. g:when("MATCHED", both, i == count)
      .. (g:chance(65) and "UPDATE SET " .. g:assignments(both, target) or g:pick { "DELETE", "DELETE", "DO NOTHING" })
  end
  if count > 0 and g:chance(35) then return sql, {} end
  for _, column in ipairs(target.columns) do
    if not keys[column.name] and g:chance(50) then
      names[#names + 1] = column.name
      values[#names] = g:chance(20) and "DEFAULT" or g:expression(source_only, column.type, 1).sql
    end
  end
  return ("%s%sINSERT (%s) VALUES (%s)"):format(sql, g:when("NOT MATCHED", source_only, true), lists.commas(names),
    lists.commas(values)), {}
end

return rules
