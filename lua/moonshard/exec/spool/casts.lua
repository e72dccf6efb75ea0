-- Writes the SQL that gives a spooled column's text its type and collation again.
local ask = require "moonshard.exec.ask"
local collections = require "moonshard.util.collections"
local errors = require "moonshard.util.errors"
local result = require "moonshard.pg.result"
local shape = require "moonshard.ffi.shape"
local types = require "moonshard.exec.spool.types"

local casts = {}

---@class moonshard.Casts
---@field columns moonshard.ResultColumn[]
---@field types moonshard.Type[]
---@field type_sql string[]
---@field typed string[]
---@field typed_if_inexact string[] without the columns whose text may have lost information

local DEFAULT_COLLATION = '"default"'
local UNREADABLE = 'column "%s" must pass from the shards to one server, and type %s cannot be read back from text'
local EXACT_WHEN = { DateStyle = "ISO", extra_float_digits = "1 or more" }

-- A cast checks the constraints again, so a domain is left out if stored values may break one: it was never
-- validated, or is not immutable.
local SOUND_DOMAINS = [[
WITH RECURSIVE chain(whole, part) AS (
  SELECT oid, oid FROM pg_catalog.pg_type WHERE oid = ANY ($1::pg_catalog.oid[]) AND typtype = 'd'
    AND pg_catalog.has_schema_privilege(typnamespace, 'USAGE')
  UNION ALL SELECT whole, typbasetype FROM chain JOIN pg_catalog.pg_type ON oid = part AND typtype = 'd'
)
SELECT whole, pg_catalog.format_type(whole, -1) FROM chain LEFT JOIN pg_catalog.pg_constraint ON contypid = part
GROUP BY whole HAVING pg_catalog.bool_and(conbin IS NULL OR convalidated
  AND conbin::pg_catalog.text !~ 'SQLVALUEFUNCTION' AND NOT EXISTS (
    SELECT FROM pg_catalog.regexp_matches(conbin::pg_catalog.text, 'funcid ([0-9]+)', 'g') AS called(id)
    JOIN pg_catalog.pg_proc p ON p.oid = id[1]::pg_catalog.oid WHERE provolatile <> 'i'))]]

local TYPE_NAMES = [[
SELECT pg_catalog.format_type(($1::pg_catalog.oid[])[i], ($2::pg_catalog.int4[])[i])
FROM pg_catalog.generate_subscripts($1::pg_catalog.oid[], 1) AS i ORDER BY i]]

local function collation_of(name, column_type)
  return column_type.collation and "pg_catalog.pg_collation_for(" .. name .. ")" or "NULL"
end

local function type_of(name)
  return "pg_catalog.pg_typeof(" .. name .. ")::pg_catalog.oid"
end

-- Asks about a query's columns what RowDescription does not say, such as their collations. LIMIT 0 reads no row.
local function probe_columns(dispatcher, origin, column_types, question)
  local names, targets = {}, {}
  for i, column_type in ipairs(column_types) do
    names[i] = "c" .. i
    targets[i] = question(names[i], column_type)
  end
  local span = shape.split(origin.sql)[1]
  local sql = ("SELECT %s FROM (SELECT) AS one LEFT JOIN (SELECT * FROM (%s\n) AS origin LIMIT 0) AS none(%s) ON false")
    :format(table.concat(targets, ", "), origin.sql:sub(span.start + 1, span.stop), table.concat(names, ", "))
  local probe = { source = origin.source, sql = sql, params = origin.params, types = origin.types }
  return result.raw(dispatcher:run({ probe })[1]).rows[1]
end

local function probe_domains(dispatcher, origin, column_types)
  local oids, named = probe_columns(dispatcher, origin, column_types, type_of), {}
  local params = { "{" .. table.concat(oids, ",") .. "}" }
  for _, row in ipairs(ask.rows(dispatcher, origin.source, SOUND_DOMAINS, params)) do named[row[1]] = row[2] end
  return collections.map(oids, function(oid) return named[oid] end)
end

-- A column keeps its modifier through the last step, as in numeric(12,2), since the result describes it.
local function modified_types(dispatcher, source, columns)
  local oids, typmods, is_needed = {}, {}, false
  for i, column in ipairs(columns) do
    oids[i], typmods[i] = column.type, column.typmod or -1
    is_needed = is_needed or typmods[i] >= 0
  end
  if not is_needed then return {} end
  return result.first_column(dispatcher:run({ { source = source, sql = TYPE_NAMES, params = { oids, typmods } } })[1])
end

local function cast(position, column_type, type_sql, probed, domain)
  -- Only as an array's element does every type go through its input function.
  local form = column_type.has_cast and "(ARRAY[moonshard_rows.c%d]::text::%s[])[1]" or "moonshard_rows.c%d::%s"
  local sql = form:format(position, type_sql)
  local collation = type(probed) == "string" and probed or column_type.collation
  if domain then
    -- An outer join gives NULL even in a domain that forbids it. Only as an element does it keep the type unchecked.
    sql = ("(CASE WHEN moonshard_rows.c%d IS NOT NULL THEN ARRAY[(%s)::%s] END)[1]"):format(position, sql, domain)
    return collation and sql .. " COLLATE " .. collation or sql
  end
  -- Left alone, a cast takes the collation of the text or that of the type, depending on the kind of type.
  if collation == column_type.collation and (collation or DEFAULT_COLLATION) == DEFAULT_COLLATION then return sql end
  return sql .. " COLLATE " .. collation
end

-- A list of casts in which reading a missing entry refuses the statement, and says why that column has none.
local function refusing_gaps(columns, column_types)
  return setmetatable({}, { __index = function(_, position)
    local column, column_type = columns[position], column_types[position]
    if not column then return nil end
    if column_type.unreadable then
      local failure = errors.new(errors.sqlstate.refused, UNREADABLE:format(column.name, column_type.sql))
      failure.uncarried = true
      error(failure, 0)
    end
    errors.refuse('column "%s" of type %s must pass from the shards to one server as text, which is exact only '
      .. "while %s is %s", column.name, column_type.sql, column_type.lossy_under, EXACT_WHEN[column_type.lossy_under])
  end })
end

local function build(columns, options)
  local dispatcher, origin = options.dispatcher, options.origin
  local column_types = types.of(dispatcher, origin.source, columns)
  local probed = options.collations and collections.any(column_types, function(each) return each.collation end)
    and probe_columns(dispatcher, origin, column_types, collation_of)
  local domains = options.domains and columns[1] and probe_domains(dispatcher, origin, column_types) or {}
  local modified = modified_types(dispatcher, origin.source, columns)
  local found = {
    columns = columns, types = column_types, type_sql = {},
    typed = refusing_gaps(columns, column_types), typed_if_inexact = refusing_gaps(columns, column_types),
  }
  for i, column_type in ipairs(column_types) do
    found.type_sql[i] = column_type.sql
    if not column_type.unreadable then
      found.typed[i] = cast(i, column_type, modified[i] or column_type.sql, probed and probed[i], domains[i])
      if not column_type.lossy_under then found.typed_if_inexact[i] = found.typed[i] end
    end
  end
  return found
end

local function same_types(ours, theirs)
  if ours == theirs then return true end
  for i = 1, math.max(#ours, #theirs) do
    local a, b = ours[i], theirs[i]
    if not (a and b and a.type == b.type and a.typmod == b.typmod) then return false end
  end
  return true
end

---Asks the origin's source on first use, and again when the columns have changed.
---@param columns moonshard.ResultColumn[]
---@param options moonshard.SpoolOptions
---@return moonshard.Casts
function casts.of(columns, options)
  local memo, source = options.memo, options.origin.source
  memo.casts = memo.casts or {}
  local found = memo.casts[source]
  if not (found and same_types(found.columns, columns)) then
    found = build(columns, options)
    memo.casts[source] = found
  end
  return found
end

return casts
