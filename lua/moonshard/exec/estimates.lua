-- Tells how many rows a fetch will give, by asking a server to EXPLAIN it.
--
-- An estimate is remembered with the plan for the values that it was made for, so `WHERE author = 1` does not get that
-- of `WHERE author = 2`, who may have written a thousand times as much. The rows that were really fetched replace it.
local key_sets = require "moonshard.exec.key_sets"
local render = require "moonshard.route.render"
local result = require "moonshard.pg.result"
local text_of = require("moonshard.util.value").text

local estimates = {}

-- Of more units than this, an even sample is explained.
local MAX_EXPLAINED = 3
local MAX_REMEMBERED, REMEMBERED_SECONDS = 64, 60
-- A longer value, such as an array of keys, is told from others by its length.
local MAX_VALUE_BYTES, MAX_SQL_BYTES = 100, 4000

---@type table<moonshard.Operator, { count: integer, entries: table<string, { rows: number, expires: number }> }>
local memos = setmetatable({}, { __mode = "k" })

-- The operator that sends the SQL. Partial results count as they leave the shards, which is what a fetch costs.
local function sender_of(operator)
  while operator.kind ~= "scatter" and operator.inputs[1] and not (operator.kind == "finish" and operator.source) do
    operator = operator.inputs[1]
  end
  return operator
end

---@return moonshard.Unit[] sample
---@return number[] weights how many units each one stands for
local function sample_of(call, sender)
  if not sender.scatters then
    return { sender.source and render.unit(sender.template, call, { source = sender.source }) }, { 1 }
  end
  local units, weights = {}, {}
  for _, scatter in ipairs(sender.scatters) do
    local places = key_sets.places(call, scatter)
    local count = math.min(#places, MAX_EXPLAINED)
    for i = 1, count do
      units[#units + 1] = render.unit(scatter.template, call, places[math.ceil((i - 0.5) * #places / count)])
      weights[#units] = #places / count
    end
  end
  return units, weights
end

local function identity_of(units, weights)
  local parts = {}
  for i, unit in ipairs(units) do
    parts[#parts + 1] = weights[i] .. " " .. (#unit.sql > MAX_SQL_BYTES and #unit.sql or unit.sql)
    for _, param in ipairs(unit.params) do
      local text = text_of(param) or ""
      parts[#parts + 1] = #text > MAX_VALUE_BYTES and #text or text
    end
  end
  return table.concat(parts, "\0")
end

local function now(call)
  return call.session.generation.pools.host.now()
end

local function remember(call, operator, identity, rows)
  local memo = memos[operator]
  if not memo or memo.count >= MAX_REMEMBERED then memo = { count = 0, entries = {} } end
  if not memo.entries[identity] then memo.count = memo.count + 1 end
  memos[operator], memo.entries[identity] = memo, { rows = rows, expires = now(call) + REMEMBERED_SECONDS }
end

---The text format would not do: a name may hold a line break, or something that reads like a figure.
---@param unit moonshard.SourceSql
---@return moonshard.SourceSql question its answer is for `estimates.figure`
function estimates.question(unit)
  return setmetatable({ sql = "EXPLAIN (FORMAT JSON) " .. unit.sql, has_rows = true }, { __index = unit })
end

---@param answer moonshard.Cursor
---@param name "Plan Rows"|"Total Cost"
---@return number figure of the plan's top node, which is printed first
function estimates.figure(answer, name)
  local plan = result.first_column(answer)[1] --[[@as string]]
  return assert(tonumber(plan:match('\n *"' .. name .. '": ([%d.]+)')))
end

local function explain(call, units, weights)
  local asked, rows = {}, 0
  for i, unit in ipairs(units) do asked[i] = estimates.question(unit) end
  -- Planning can fail as the fetch would, on 1 / 0 for one. exec/retries.lua then tells by this count what failed.
  call.fetching = call.fetching + 1
  for i, answer in ipairs(call.session.dispatcher:run(asked)) do
    rows = rows + weights[i] * estimates.figure(answer, "Plan Rows")
  end
  call.fetching = call.fetching - 1
  return rows
end

---Costs one round trip, unless these values were seen lately. Runs the Spools whose rows the fetch's SQL holds.
---@param call moonshard.Execution
---@param operator moonshard.Operator a Spool, a Scatter, or any operator between them
---@param walker moonshard.Walker
---@return number rows
function estimates.rows(call, operator, walker)
  if operator.kind == "spool" and call.state[operator] then return call.state[operator].count end
  local sender = sender_of(operator)
  walker.supply(call, sender)
  local units, weights = sample_of(call, sender)
  if not units[1] then return 1 end
  local identity = identity_of(units, weights)
  call.state[estimates] = call.state[estimates] or {}
  call.state[estimates][operator] = identity
  local known = memos[operator] and memos[operator].entries[identity]
  if known and known.expires > now(call) then return known.rows end
  local rows = explain(call, units, weights)
  remember(call, operator, identity, rows)
  return rows
end

---Replaces the estimate that this call was given for an operator, if it asked for one.
---@param call moonshard.Execution
---@param operator moonshard.Operator
---@param rows integer how many it really gave
function estimates.correct(call, operator, rows)
  local identity = call.state[estimates] and call.state[estimates][operator]
  if identity then remember(call, operator, identity, rows) end
end

---Call when an operator's SQL changes, so that its rows are not taken for those of the SQL that was estimated.
---@param call moonshard.Execution
---@param operator moonshard.Operator
function estimates.forget(call, operator)
  if call.state[estimates] then call.state[estimates][operator] = nil end
end

return estimates
