-- Puts the small side of a join in temporary tables, once on each source whose nodes will join it.
--
-- Arrays have no statistics. In `<rows of vendor> v JOIN country c USING (country_id) JOIN line USING (vendor_id)`, a
-- server expects one vendor in 200 to have a country, and may then scan `line` once for each vendor.
-- Even with statistics it expects too few rows of inputs that have filtered each other, and so it loops over them.
-- The tables have indexes, to keep such a loop cheap.
local all = require("moonshard.util.collections").all
local any = require("moonshard.util.collections").any
local heavy_reads = require "moonshard.exec.heavy_reads"
local key_sets = require "moonshard.exec.key_sets"
local layout = require "moonshard.topology.layout"
local map = require("moonshard.util.collections").map
local result = require "moonshard.pg.result"
local temp_tables = require "moonshard.exec.spool.temp_tables"

local sent_tables = {}

-- Tables cost a few milliseconds and writes to the catalog, which a quick query must not pay. Below MIN_KEPT_ROWS any
-- plan is quick. Below MANY_ROWS the query is taken to be quick, unless it aggregates or has been slow.
local MIN_KEPT_ROWS, MIN_ROWS, MANY_ROWS = 20000, 20, 1000
-- A correlated subquery repeats a poor plan for each outer row, so it gets slow over far fewer.
local MIN_KEPT_ROWS_IF_PROBED = 2000

local function is_probed(input)
  return input.probed
end

local function is_worth_it(call, alternative, kept_rows)
  local sent, rows = alternative.sent, 0
  local repeats = any(sent, is_probed)
  if kept_rows < (repeats and MIN_KEPT_ROWS_IF_PROBED or MIN_KEPT_ROWS) then return false end
  -- The statistics of the tables that stay are enough for a join with one input alone.
  if not (sent[2] or sent[1].meets_tables) then return false end
  for _, input in ipairs(sent) do rows = rows + call.state[input].count end
  local may_be_heavy = repeats or alternative.root.kind == "finish" or heavy_reads.was_slow(call.distributed)
  return rows >= (may_be_heavy and MIN_ROWS or MANY_ROWS)
end

local function are_allowed(dispatcher, sources)
  local sql = "SELECT " .. temp_tables.ARE_ALLOWED
  local asked = map(sources, function(source) return { source = source, sql = sql } end)
  return all(dispatcher:run(asked), function(answer) return result.first_column(answer)[1] == "t" end)
end

---Sets `everywhere` on the Spools' rows, if tables are worth it and possible. They end with the read's own transaction.
---@param call moonshard.Execution
---@param alternative moonshard.Alternative whose `sent` have run
---@param kept_rows number an estimate of the side that stays
function sent_tables.load(call, alternative, kept_rows)
  if not (is_worth_it(call, alternative, kept_rows) and heavy_reads.transaction(call)) then return end
  local dispatcher, units = call.session.dispatcher, {}
  local sources = layout.distinct(key_sets.places(call, alternative.scatter), "source")
  if not are_allowed(dispatcher, sources) then return end
  for _, input in ipairs(alternative.sent) do
    local rows, name = call.state[input], temp_tables.new_name()
    local filled = setmetatable({ spool = rows }, { __index = input }) --[[@as moonshard.FinishInput]]
    for _, source in ipairs(rows.count > 0 and temp_tables.can_store(rows) and sources or {}) do
      rows.everywhere = temp_tables.load(filled, source, units, true, name)
    end
  end
  dispatcher:run(units)
end

return sent_tables
