-- After `SET extra_float_digits = 0` or `SET DateStyle = German`, printed values may not read back the same. This
-- computes a query's rows under the session's settings, but has them printed exactly, for use on another server.
local shape = require "moonshard.ffi.shape"

local lossless = {}

-- The condition is worked out once, before the first row is printed and after the last is computed.
local WRAPPED = [[
WITH moonshard_exact AS MATERIALIZED (SELECT * FROM (%s
) AS q LIMIT %.0f) SELECT * FROM moonshard_exact WHERE (SELECT pg_catalog.set_config('DateStyle', 'ISO', true)
  || pg_catalog.set_config('extra_float_digits', '3', true) FROM (SELECT pg_catalog.count(*) FROM moonshard_exact) AS n
  WHERE count >= 0) IS NOT NULL]]
local RESTORE = "SELECT pg_catalog.set_config('DateStyle', $1, true), "
  .. "pg_catalog.set_config('extra_float_digits', $2, true)"

---Adds a query to a pipeline, followed by what brings the settings back.
---@param dispatcher moonshard.Dispatcher
---@param units moonshard.SourceSql[]
---@param unit moonshard.SourceSql
---@param max_rows number one row more is read, so that the caller meets its limit
function lossless.append(dispatcher, units, unit, max_rows)
  local span, value_of = shape.split(unit.sql)[1], dispatcher.settings.value_of
  local wrapped = { source = unit.source, params = unit.params, types = unit.types, nodes = unit.nodes }
  wrapped.has_rows, wrapped.snapshot = true, unit.snapshot
  wrapped.sql = WRAPPED:format(unit.sql:sub(span.start + 1, span.stop), math.min(max_rows + 1, 2 ^ 53))
  local before = { n = 2, value_of.datestyle, value_of.extra_float_digits }
  table.insert(units, wrapped)
  table.insert(units, { source = unit.source, sql = RESTORE, params = before })
end

---@param dispatcher moonshard.Dispatcher
---@param queries moonshard.SourceSql[]
---@param max_rows number for each
---@return moonshard.Cursor[] cursors one for each query
function lossless.run(dispatcher, queries, max_rows)
  local units, cursors = {}, {}
  for _, unit in ipairs(queries) do lossless.append(dispatcher, units, unit, max_rows) end
  local answers = dispatcher:run(units)
  for i = 1, #queries do
    cursors[i] = answers[2 * i - 1]
    cursors[i].exact_text = true
  end
  return cursors
end

return lossless
