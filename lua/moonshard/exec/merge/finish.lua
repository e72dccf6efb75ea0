-- Has one server run a statement over rows held from the shards.
local buckets = require "moonshard.exec.merge.buckets"
local errors = require "moonshard.errors"
local exact = require "moonshard.exec.merge.exact"
local result = require "moonshard.exec.result"
local staging = require "moonshard.exec.merge.staging"

local finish = {}

---@class moonshard.FinishInput
---@field held moonshard.Held
---@field names? string[]
---@field indexes? integer[][] the user's indexes, as positions among the held columns
---@field probed? boolean read once for each row of another input
---@field lookup? moonshard.Lookup of a probed input
---@field meets_tables? boolean may be joined with tables on the server
---@field apart? boolean joined with nothing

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

local function first_row(link, source, sql, params)
  return result.raw(link:run({ { source = source, sql = sql, params = params } })[1]).rows[1]
end

local function check_row_types(link, held, source)
  for i, column_type in ipairs(held.types) do
    local sql = column_type.sql
    if column_type.is_row and first_row(link, source, TYPE_IS_MISSING, { sql })[1] == "t" then
      errors.refuse('column "%s" holds rows of %s, a type that data source "%s" does not have',
        held.columns[i].name, sql, source)
    end
  end
end

local function may_turn_quadratic(inputs)
  local largest, second, exposed = 0, 0, 0
  for _, input in ipairs(inputs) do
    local count = input.apart and 0 or input.held.count
    largest, second = math.max(largest, count), math.max(second, math.min(largest, count))
    if input.probed or input.meets_tables then exposed = math.max(exposed, count) end
  end
  return largest * second >= MIN_PAIRS or exposed * ASSUMED_ROWS >= MIN_PAIRS
end

-- Everything happens in one transaction, whose end would drop the tables and undo the settings even if this did not.
local function run_prepared(link, inputs, render, options, is_alone)
  local source = options.source
  local survey = first_row(link, source, SURVEY)
  local can_create, before = is_alone and survey[1] == "t", { unpack(survey, 2) }
  -- Without statistics the planner takes a filtered input for one row, and would loop over the other for each.
  local settings = { "off", STATISTICS_TARGET, can_create and before[3] or "off" }
  local units, queries, tables = { { source = source, sql = SET_LOCAL, params = settings } }, {}, {}
  for i, input in ipairs(inputs) do
    local held = input.held
    local matters = held.count >= MIN_STAGED_ROWS and not input.apart
    if matters and can_create and staging.can_store(held) then
      tables[#tables + 1] = "pg_temp.moonshard_rows_" .. i
      queries[i] = staging.load(input, tables[#tables], source, units)
    elseif matters and input.lookup then
      queries[i] = buckets.select(held, input.names, input.lookup)
    else
      queries[i] = held:select(input.names)
    end
  end
  local final = #units + 1
  if options.exact_rows then
    exact.append(link, units, render(queries), options.exact_rows)
  else
    units[final] = render(queries)
  end
  units[#units + 1] = { source = source, sql = SET_LOCAL, params = before }
  units[#units + 1] = tables[1] and { source = source, sql = "DROP TABLE " .. table.concat(tables, ", ") }
  local answer = link:run(units)[final]
  if options.exact_rows then answer.exact_text = true end
  return answer
end

---@param link moonshard.Link
---@param inputs moonshard.FinishInput[]
---@param render fun(queries: moonshard.SqlPiece[][]): moonshard.Request writes the statement around the queries
---@param options { source: string, exact_rows: number? } where it runs, and how many rows to print without loss
---@return moonshard.Cursor
function finish.run(link, inputs, render, options)
  local source = options.source
  for _, input in ipairs(inputs) do
    if input.held.source ~= source then check_row_types(link, input.held, source) end
  end
  if may_turn_quadratic(inputs) then
    -- A transaction that has used a temporary table cannot be prepared, so only one of its own may.
    return link:atomically(run_prepared, link, inputs, render, options, not link.transaction)
  end
  local queries = {}
  for i, input in ipairs(inputs) do queries[i] = input.held:select(input.names) end
  local units = { render(queries) }
  return (options.exact_rows and exact.run(link, units, options.exact_rows) or link:run(units))[1]
end

return finish
