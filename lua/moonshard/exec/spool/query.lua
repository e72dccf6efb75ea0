-- Has one server run a query over spooled rows. They go as arrays, or into temporary tables if a join would be slow.
local any = require("moonshard.util.collections").any
local ask = require "moonshard.exec.ask"
local buckets = require "moonshard.exec.spool.buckets"
local lossless = require "moonshard.exec.lossless"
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

local SURVEY = "SELECT " .. temp_tables.ARE_ALLOWED .. [[, pg_catalog.current_setting('jit'),
  pg_catalog.current_setting('default_statistics_target'), pg_catalog.current_setting('enable_nestloop')]]
local SET_LOCAL = [[
SELECT pg_catalog.set_config('jit', $1, true), pg_catalog.set_config('default_statistics_target', $2, true),
  pg_catalog.set_config('enable_nestloop', $3, true)]]
local STATISTICS_TARGET = "10"

---@class moonshard.FinishOptions
---@field source string where it runs
---@field lossless_rows? number how many rows to print without loss
---@field streams? boolean the answer may be fetched as it is read

local function has_spilled(input)
  return input.spool.table ~= nil
end

local function is_probed(input)
  return input.probed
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
  local survey = ask.rows(dispatcher, source, SURVEY)[1]
  local can_create, before = is_alone and survey[1] == "t", { unpack(survey, 2) }
  local is_large = any(inputs, has_spilled)
  -- Building an index on very many rows takes longer than a hash join of them. Only a correlated subquery needs one.
  local is_indexed = can_create and (not is_large or any(inputs, is_probed))
  -- Without statistics the planner takes a filtered input for one row, and would loop over the other for each.
  local settings = { "off", STATISTICS_TARGET, is_indexed and before[3] or "off" }
  local units, queries, tables = { { source = source, sql = SET_LOCAL, params = settings } }, {}, {}
  for i, input in ipairs(inputs) do
    local spool = input.spool
    local matters = spool.count >= MIN_STAGED_ROWS and not input.apart
    if matters and can_create and temp_tables.can_store(spool) then
      queries[i], tables[#tables + 1] = temp_tables.load(input, source, units, is_indexed)
    elseif matters and input.correlation then
      queries[i] = buckets.select(spool, input.names, input.correlation)
    else
      queries[i] = spool:select(input.names)
    end
  end
  local final, unit, restore = #units + 1, render(queries), { source = source, sql = SET_LOCAL, params = before }
  unit.has_rows = true
  if is_large and options.streams and not options.lossless_rows then
    dispatcher:run(units)
    local rows = dispatcher:stream({ unit })[1]
    dispatcher:run { restore }
    return rows
  end
  if options.lossless_rows then
    lossless.append(dispatcher, units, unit, options.lossless_rows)
  else
    units[final] = unit
  end
  units[#units + 1] = restore
  units[#units + 1] = tables[1] and { source = source, sql = "DROP TABLE " .. table.concat(tables, ", ") }
  local answer = dispatcher:run(units)[final]
  if options.lossless_rows then answer.exact_text = true end
  return answer
end

---@param dispatcher moonshard.Dispatcher
---@param inputs moonshard.FinishInput[]
---@param render fun(queries: moonshard.SqlPiece[][]): moonshard.SourceSql writes the statement around the queries
---@param options moonshard.FinishOptions
---@return moonshard.Cursor
function query.run(dispatcher, inputs, render, options)
  for _, input in ipairs(inputs) do input.spool:check_row_types(dispatcher, options.source) end
  if may_turn_quadratic(inputs) or any(inputs, has_spilled) then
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
