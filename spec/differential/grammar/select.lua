-- One SELECT up to its ORDER BY: select list, FROM, WHERE, GROUP BY, HAVING and WINDOW.
local lists = require "spec.differential.lists"

local rules = {}

local WINDOWED = { "int", "int", "numeric", "text" }
local SETS = { "ROLLUP (%s)", "CUBE (%s)", "GROUPING SETS ((%s), ())" }

-- Returns the scope above GROUP BY, and the keys.
function rules.grouping(g, scope, whole)
  local sets = g:chance(12) and g:pick(SETS)
  local keys = lists.times(whole and 0 or g:pick { 1, 1, 1, 2, 2, 3, 0 }, function()
    local sharding = lists.having(scope.columns, "key", true)
    local column = g:pick(g:chance(g.on_keys and 60 or 0) and #sharding > 0 and sharding or scope.columns)
    if not g:chance(25) then return column end
    if not sets then return g:expression(scope, nil, 1) end
    -- In a grouping set, PostgreSQL's own answer depends on its plan once a key folds to a constant or another key.
    return column.type == "int" and { sql = "(" .. column.sql .. " % 2)", type = "int", domain = "int" } or column
  end)
  keys.sets = #keys > 0 and sets
  local columns = lists.join(keys)
  for _, key in ipairs(keys) do
    if key.determines and not keys.sets then columns = lists.join(columns, key.determines) end
  end
  local grouped = { columns = columns, identity = keys.sets and {} or keys, grouped = scope }
  return setmetatable(grouped, { __index = scope }), keys
end

function rules.group_by(g, keys, outputs)
  local written = lists.times(#keys, function(i)
    for position, output in ipairs(outputs) do
      if output.sql == keys[i].sql and g:chance(40) then
        return g:chance(50) and output.fresh and output.name or tostring(position)
      end
    end
    return keys[i].sql
  end)
  return " GROUP BY " .. (keys.sets or "%s"):format(lists.commas(written))
end

local function output_term(g, scope, wanted, position, windows)
  local type = wanted.types and wanted.types[position]
  local alike = position == 1 and lists.having(scope.columns, "domain", wanted.domain) or {}
  if g:chance(windows.share) then return g:window(scope, type or g:pick(WINDOWED), windows) end
  if not g:chance(25) and #alike > 0 then return g:pick(alike) end
  if scope.grouped and not type then
    if g:chance(15) and wanted.outermost then return g:final_aggregate(scope.grouped) end
    if not g:chance(40) and scope.columns[position] then return scope.columns[position] end
    if g:chance(70) then return g:expression(scope, g:pick { "int", "int", "numeric" }) end
  end
  return g:expression(scope, type)
end

function rules.output(g, scope, wanted, position, windows)
  local term = output_term(g, scope, wanted, position, windows)
  local output = { sql = term.sql, item = term.sql, name = term.name, type = term.type, domain = term.domain,
    key = term.key, aggregate = term.aggregate }
  if g:chance(term.name and 20 or 65) then
    -- An alias that hides an input column's name tests which of the two each clause means.
    local hidden = g:chance(12) and #scope.columns > 0 and g:pick(scope.columns).name
    output.name, output.fresh = hidden or g:fresh_name("c"), not hidden
    output.item = term.sql .. " AS " .. output.name
  end
  return output
end

-- An output that travels badly: a set, a value with no type yet, a whole row.
function rules.odd_output(g, scope, from, wanted)
  local form, type = g:between(1, 4), "text"
  local sql
  if form == 1 then
    sql, type, scope.identity = g:fill("unnest(ARRAY[<int>, 2])", scope, 0), "int", {}
  elseif form == 2 or not wanted.outermost then
    sql = g:constant { type = "text", domain = "state" }
  elseif form == 3 and from.alias and not scope.grouped then
    sql = g:pick { "%s", "%s::text", "to_jsonb(%s)" }:format(from.alias)
  else
    sql = g:fill("ROW(<int>, <text>)", scope, 0)
  end
  local name = g:fresh_name("c")
  return { sql = sql, item = sql .. " AS " .. name, name = name, type = type, domain = type }
end

-- Returns { list, body, columns, scope, rows, positional, one_group, unsortable }.
function rules.select(g, context, wanted)
  local from, conditions = g:from(context)
  local scope = { columns = from.columns, identity = from.identity, rows = from.rows }
  setmetatable(scope, { __index = context })
  if wanted.correlated and context.outer then
    conditions[#conditions + 1] = g:dispatcher(from.columns, context.outer.columns)
  end
  if g:chance(context.depth == 0 and 65 or 45) then conditions[#conditions + 1] = g:predicate(scope, 2) end
  local body = " FROM " .. from.sql .. (#conditions > 0 and " WHERE " .. table.concat(conditions, " AND ") or "")

  local keys, outputs, list
  local windows = { share = g:chance(10) and 50 or 0 }
  if g:chance(wanted.one_row and 65 or 35) then scope, keys = g:grouping(scope, wanted.one_row) end
  -- Above grouping sets, PostgreSQL 15 does not sort on a key that an equality fixed, though it may now be null.
  local unsortable = keys and keys.sets and (conditions[1] or not from.is_table)
  if unsortable then windows.share = 0 end
  if g:chance(12) and not keys and not wanted.types then
    local star = from.alias and g:chance(40) and from.alias .. ".*" or "*"
    outputs, list = lists.join(from.star), star
  else
    outputs = lists.times(wanted.types and #wanted.types or g:between(1, 4), function(position)
      return g:output(scope, wanted, position, windows)
    end)
    if keys and keys.sets and g:chance(40) and not wanted.types then
      local sql = "grouping(" .. keys[1].sql .. ")"
      outputs[#outputs + 1] = { sql = sql, item = sql, type = "int", domain = "int" }
    end
    if g:chance(10) and not wanted.types then outputs[#outputs + 1] = g:odd_output(scope, from, wanted) end
    list = lists.commas(outputs, "item")
  end
  if keys and #keys > 0 then body = body .. g:group_by(keys, outputs) end
  if keys and g:chance(25) then body = body .. " HAVING " .. g:predicate(scope, 1) end
  if #windows > 0 then body = body .. " WINDOW " .. lists.commas(windows) end
  return { list = list, body = body, columns = outputs, scope = scope, positional = windows.positional,
    rows = keys and math.min(from.rows, 1 + 10 * #keys) or from.rows, one_group = keys and #keys == 0,
    unsortable = unsortable }
end

return rules
