-- INSERT, UPDATE and DELETE, alone or inside WITH. What each does is determined, whatever order it meets its rows in.
--
-- A write is { sql, columns, sorted, targets }, where `columns` are those of RETURNING.
local lists = require "spec.differential.lists"
local model = require "spec.differential.model"
local quote = require "moonshard.sql.quote"
local tables = require "spec.differential.writes.tables"
local views = require "spec.differential.writes.views"

local rules = {}

local WEIGHTED, NUMBERS = {}, lists.times(300, function(i) return i end)
for _, source in ipairs(tables.all) do
  for _ = 1, source.weight do WEIGHTED[#WEIGHTED + 1] = source end
end

local function columns_as(source, alias)
  return lists.times(#source, function(i)
    return setmetatable({ sql = alias .. "." .. source[i].name }, { __index = source[i] })
  end)
end

local function scope_of(context, columns)
  return setmetatable({ columns = columns, identity = {} }, { __index = context })
end

local function is_key(source, column)
  return tables.keys[source.name][column.name] ~= nil
end

-- Which of two writes to one table comes first is not determined.
function rules.target(g, taken, may_be_view)
  local source = g:pick(lists.filter(WEIGHTED, function(each) return each ~= taken end))
  local relation = may_be_view and g:chance(25) and views.written[source.name] or source.name
  local alias = g:chance(40) and g:fresh_name("w")
  local name = g:pick { "%s", "%s", "%s", '"%s"', 'public.%s' }:format(relation)
  g.unaliased[source] = true
  return {
    source = source, sql = alias and name .. " AS " .. alias or name, alias = alias or relation,
    columns = columns_as(source, alias or relation),
  }
end

function rules.returning(g, context, target, others)
  if not (context.inside_with or g:chance(55)) then return "", {} end
  if g:chance(35) then return " RETURNING " .. (others and target.alias .. ".*" or "*"), target.columns end
  local scope = scope_of(context, lists.join(target.columns, others or {}))
  local outputs = lists.times(g:between(1, 3), function()
    local term, name = g:expression(scope, nil, 1), g:fresh_name("r")
    return { item = term.sql .. " AS " .. name, name = name, type = term.type, domain = term.domain }
  end)
  return " RETURNING " .. lists.commas(outputs, "item"), outputs
end

-- A sharding column is written back, set to a constant, or moved. Moved ids would collide by the order of rows.
function rules.new_key(g, target, column)
  local is_primary = target.source.primary == column.name
  if g:chance(40) or (is_primary and #lists.having(target.columns, "key", true) > 1) then return column.sql end
  if is_primary or column.type ~= "int" or g:chance(40) then return g:constant(column) end
  return column.sql .. " + " .. g:value { 2, 4, 1 }
end

function rules.assignments(g, scope, target, proposed)
  local names, values = {}, {}
  for i, column in ipairs(target.columns) do
    if is_key(target.source, column) then
      if g:chance(12) then
        names[#names + 1] = column.name
        values[#names] = proposed and g:chance(60) and proposed[i].sql or g:new_key(target, column)
      end
    elseif g:chance(40) or (i == #target.columns and not names[1]) then
      names[#names + 1] = column.name
      values[#names] = proposed and g:chance(50) and proposed[i].sql or g:chance(8) and "DEFAULT"
        or g:chance(35) and g:constant(column) or g:expression(scope, column.type).sql
    end
  end
  if g:chance(12) then return ("(%s) = ROW(%s)"):format(lists.commas(names), lists.commas(values)) end
  return lists.commas(lists.times(#names, function(i) return names[i] .. " = " .. values[i] end))
end

function rules.on_conflict(g, context, target)
  local primary = target.source.primary
  if not primary or g:chance(30) then return "" end
  local arbiter = g:pick { "(%s)", "(%s)", "ON CONSTRAINT " .. target.source.name .. "_pkey" }:format(primary)
  if g:chance(35) then return " ON CONFLICT " .. (g:chance(50) and arbiter .. " " or "") .. "DO NOTHING" end
  local proposed = columns_as(target.source, "excluded")
  local scope = scope_of(context, lists.join(target.columns, proposed))
  return (" ON CONFLICT %s DO UPDATE SET %s%s"):format(arbiter, g:assignments(scope, target, proposed),
    g:chance(35) and " WHERE " .. g:predicate(scope, 1) or "")
end

-- The kind of a plain cell changes with the variant, so that one cached plan meets several.
function rules.cell(g, context, column, key, is_plain)
  local value = key and tostring(key) or g:value(g.data.values[column.domain])
  local literal, cast = quote.string(value), model.casts[column.type] or column.type
  local is_number = column.type == "int" or column.type == "numeric"
  if g:chance(g.parameter_share) then
    return g:parameter(key and column.name .. g:fresh_name "" or column.domain, value)
      .. (not is_plain and g:chance(30) and "::" .. cast or "")
  elseif is_plain or g:chance(50) then
    local forms = { is_number and value or literal, is_number and value or literal, literal }
    if key and is_number then forms[#forms + 1] = value .. ".2" end
    return g:value(key and forms or lists.join(forms, { "NULL", "DEFAULT" }))
  elseif key then
    return g:pick { "%s::%s", "(SELECT %s::%s)", "coalesce(NULL, %s::%s)", "CAST(%s AS %s)" }:format(literal, cast)
  end
  return g:expression(scope_of(context, {}), column.type, 1).sql
end

function rules.values_list(g, context, target, columns)
  local is_plain, count = g:chance(55), g:pick { 1, 1, 2, 3, 5 }
  local rows = lists.times(is_plain and 7 or count, function()
    local keys = tables.key_values(target.source.name, g:value(NUMBERS) % g:value { 12, 300, 300 })
    -- The same id under the next customer belongs on another node than the row that has it.
    if (keys.sale_id and keys.customer_id) and g:value { false, true } then keys.customer_id = keys.customer_id + 1 end
    return "(" .. lists.commas(lists.times(#columns, function(i)
      return g:cell(context, columns[i], keys[columns[i].name], is_plain)
    end)) .. ")"
  end)
  return "VALUES " .. table.concat(rows, ", ", 1, is_plain and g:value { 1, 1, 2, 3, 4, 7 } or count)
end

-- Sorted on all columns, so that DO NOTHING keeps the same row of two.
function rules.selected_rows(g, context, target, columns)
  local from, conditions = g:from(context)
  local scope = scope_of(context, from.columns)
  scope.rows, conditions[#conditions + 1] = from.rows, g:chance(80) and g:predicate(scope, 1) or "true"
  local number = ("(abs(coalesce(%s, %d)) %% 600)::int"):format(g:expression(scope, "int", 0).sql, g:pick { 0, 301 })
  if g:chance(50) then number = "(" .. number .. " + 300)" end
  local keys, order = tables.keys[target.source.name], {}
  local list = lists.times(#columns, function(i)
    local key = keys[columns[i].name]
    if not key and g:chance(25) then return g:constant(columns[i]) end
    order[#order + 1] = i
    return key and (key:gsub("#", function() return number end)) or g:expression(scope, columns[i].type, 1).sql
  end)
  return ("SELECT %s FROM %s WHERE %s ORDER BY %s%s"):format(lists.commas(list), from.sql,
    table.concat(conditions, " AND "), lists.commas(order), g:chance(60) and " LIMIT " .. g:value { 1, 2, 4, 9 } or "")
end

function rules.insert(g, context, target)
  local columns, listed = target.columns, ""
  if g:chance(75) then
    columns = {}
    for _, column in ipairs(target.columns) do
      local is_listed = is_key(target.source, column) or g:chance(60)
      if is_listed then table.insert(columns, g:between(1, #columns + 1), column) end
    end
    listed = " (" .. lists.commas(columns, "name") .. ")"
  end
  local rows = (g:chance(35) and g.selected_rows or g.values_list)(g, context, target, columns)
  local conflict = g:on_conflict(context, target)
  local returning, outputs = g:returning(context, target)
  return "INSERT INTO " .. target.sql .. listed .. " " .. rows .. conflict .. returning, outputs
end

-- Returns { from?, where, others? }. The other tables' columns are usable if each row meets one row at most.
function rules.chosen_rows(g, context, target)
  local other, conditions, usable = nil, {}, {}
  if g:chance(22) then
    other = g:base_table()
    local primary = #other.identity == 1 and other.identity[1]
    local alike = primary and lists.having(target.columns, "domain", primary.domain) or {}
    conditions[1] = primary and g:dispatcher(alike[1] and alike or target.columns, { primary })
    usable = conditions[1] and other.columns or usable
    conditions[1] = conditions[1] or nil
  elseif g:chance(22) then
    other, conditions = g:from(context)
  end
  if other and (not usable[1] or g:chance(40)) then
    conditions[#conditions + 1] = g:dispatcher(target.columns, other.columns)
  end
  local scope = scope_of(context, lists.join(target.columns, other and other.columns or {}))
  if g:chance(30) then
    for _, key in ipairs(lists.having(target.columns, "key", true)) do
      conditions[#conditions + 1] = key.sql .. " = " .. g:constant(key)
    end
  elseif g:chance(85) then
    conditions[#conditions + 1] = g:predicate(scope, 1)
  end
  local where = conditions[1] and " WHERE " .. table.concat(conditions, " AND ") or ""
  return { from = other and other.sql, where = where, others = other and usable or nil }
end

function rules.update(g, context, target)
  local chosen = g:chosen_rows(context, target)
  local set = g:assignments(scope_of(context, lists.join(target.columns, chosen.others or {})), target)
  local returning, outputs = g:returning(context, target, chosen.others)
  local from = chosen.from and " FROM " .. chosen.from or ""
  return "UPDATE " .. target.sql .. " SET " .. set .. from .. chosen.where .. returning, outputs
end

function rules.delete(g, context, target)
  local chosen = g:chosen_rows(context, target)
  local returning, outputs = g:returning(context, target, chosen.others)
  local using = chosen.from and " USING " .. chosen.from or ""
  return "DELETE FROM " .. target.sql .. using .. chosen.where .. returning, outputs
end

function rules.plain_write(g, context, targets)
  local is_merge = not context.inside_with and g:chance(10)
  local target = g:target(targets[1], not is_merge)
  local kind = g:pick { "insert", "insert", "insert", "update", "update", "delete" }
  -- MERGE takes no view and no broadcast table.
  if is_merge and target.source.name ~= "state" then kind = "merge" end
  targets[#targets + 1] = target.source
  local sql, columns = g[kind](g, context, target)
  local in_order = kind == "insert" and lists.times(#columns, function(i) return i end)
  return { sql = sql, columns = columns, sorted = in_order or {} }
end

function rules.write(g)
  local ctes, targets = {}, {}
  -- A step that runs early may fail before a mistake in a later one is found.
  g.mistake_wanted = false
  if g:chance(12) then ctes[1] = g:cte { ctes = {}, depth = 1 } end
  if g:chance(18) then
    local name = g:fresh_name("changed")
    local inner = g:plain_write({ ctes = lists.join(ctes), depth = 1, inside_with = true }, targets)
    ctes[#ctes + 1] = { name = name, sql = name .. " AS (" .. inner.sql .. ")", columns = inner.columns, rows = 20 }
  end
  local context = { ctes = ctes, depth = 1 }
  local reads = targets[1] and g:chance(50)
  local write = reads and g:simple_query(context, { outermost = true }) or g:plain_write(context, targets)
  local with = ctes[1] and "WITH " .. (ctes[1].recursive and "RECURSIVE " or "") .. lists.commas(ctes, "sql") .. " "
  return { sql = (with or "") .. write.sql, sorted = write.sorted, targets = targets }
end

return rules
