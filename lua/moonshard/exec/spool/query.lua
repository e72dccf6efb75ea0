-- Has one server run a query over spooled rows. They go as arrays, or into temporary tables if a join would be slow.
local buckets = require "moonshard.exec.spool.buckets"
local errors = require "moonshard.util.errors"
local lossless = require "moonshard.exec.lossless"
local result = require "moonshard.pg.result"
local temp_tables = require "moonshard.exec.spool.temp_tables"

local query = {}

---@class moonshard.FinishInput: moonshard.SpoolOperator
---@field spool moonshard.Spool the rows that it gave

-- Arrays have no statistics and no indexes, so any join of them may compare every pair of rows.
-- From here on that would take longer than loading tables does.
local MIN_PAIRS = 100000
-- What probes or joins an input may be a table on the server, whose size is not known here.
local ASSUMED_ROWS = 200
local MIN_STAGED_ROWS = 10

local SURVEY = [[
SELECT pg_catalog.current_setting('transaction_read_only') = 'off'
    AND pg_catalog.has_database_privilege(pg_catalog.current_database(), 'TEMPORARY'),
  pg_catalog.current_setting('jit'), pg_catalog.current_setting('default_statistics_target'),
  pg_catalog.current_setting('enable_nestloop')]]
local SET_LOCAL = [[
SELECT pg_catalog.set_config('jit', $1, true), pg_catalog.set_config('default_statistics_target', $2, true),
  pg_catalog.set_config('enable_nestloop', $3, true)]]
local TYPE_IS_MISSING = "SELECT pg_catalog.to_regtype($1) IS NULL"
local STATISTICS_TARGET = "10"

local function first_row(dispatcher, source, sql, params)
  return result.raw(dispatcher:run({ { source = source, sql = sql, params = params } })[1]).rows[1]
end

local function check_row_types(dispatcher, spool, source)
  for i, column_type in ipairs(spool.types) do
    local sql = column_type.sql
    if column_type.is_row and first_row(dispatcher, source, TYPE_IS_MISSING, { sql })[1] == "t" then
      errors.refuse('column "%s" holds rows of %s, a type that data source "%s" does not have',
        spool.columns[i].name, sql, source)
    end
  end
end

local function may_turn_quadratic(inputs)
  local largest, second, exposed = 0, 0, 0
  for _, input in ipairs(inputs) do
    local count = input.apart and 0 or input.spool.count
    largest, second = math.max(largest, count), math.max(second, math.min(largest, count))
    if input.probed or input.meets_tables then exposed = math.max(exposed, count) end
  end
  return largest * second >= MIN_PAIRS or exposed * ASSUMED_ROWS >= MIN_PAIRS
end

-- Everything happens in one transaction, whose end would drop the tables and undo the settings even if this did not.
local function run_prepared(dispatcher, inputs, render, options, is_alone)
  local source = options.source
  local survey = first_row(dispatcher, source, SURVEY)
  local can_create, before = is_alone and survey[1] == "t", { unpack(survey, 2) }
  -- Without statistics the planner takes a filtered input for one row, and would loop over the other for each.
  local settings = { "off", STATISTICS_TARGET, can_create and before[3] or "off" }
  local units, queries, tables = { { source = source, sql = SET_LOCAL, params = settings } }, {}, {}
  for i, input in ipairs(inputs) do
    local spool = input.spool
    local matters = spool.count >= MIN_STAGED_ROWS and not input.apart
    if matters and can_create and temp_tables.can_store(spool) then
      tables[#tables + 1] = "pg_temp.moonshard_rows_" .. i
      queries[i] = temp_tables.load(input, tables[#tables], source, units)
    elseif matters and input.correlation then
      queries[i] = buckets.select(spool, input.names, input.correlation)
    else
      queries[i] = spool:select(input.names)
    end
  end
  local final = #units + 1
  if options.lossless_rows then
    lossless.append(dispatcher, units, render(queries), options.lossless_rows)
  else
    units[final] = render(queries)
  end
  units[#units + 1] = { source = source, sql = SET_LOCAL, params = before }
  units[#units + 1] = tables[1] and { source = source, sql = "DROP TABLE " .. table.concat(tables, ", ") }
  local answer = dispatcher:run(units)[final]
  if options.lossless_rows then answer.exact_text = true end
  return answer
end

---@param dispatcher moonshard.Dispatcher
---@param inputs moonshard.FinishInput[]
---@param render fun(queries: moonshard.SqlPiece[][]): moonshard.SourceSql writes the statement around the queries
---@param options { source: string, lossless_rows: number? } where it runs, and how many rows to print without loss
---@return moonshard.Cursor
function query.run(dispatcher, inputs, render, options)
  local source = options.source
  for _, input in ipairs(inputs) do
    if input.spool.source ~= source then check_row_types(dispatcher, input.spool, source) end
  end
  if may_turn_quadratic(inputs) then
    -- A transaction that has used a temporary table cannot be prepared, so only one of its own may.
    local is_alone = not dispatcher.transaction or dispatcher.transaction.is_read
    return dispatcher:atomically(run_prepared, dispatcher, inputs, render, options, is_alone)
  end
  local queries = {}
  for i, input in ipairs(inputs) do queries[i] = input.spool:select(input.names) end
  local units = { render(queries) }
  if options.lossless_rows then return lossless.run(dispatcher, units, options.lossless_rows)[1] end
  return dispatcher:run(units)[1]
end

return query
