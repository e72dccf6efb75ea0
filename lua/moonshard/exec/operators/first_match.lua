-- First Match: gives the distinct rows of a Finish that selects columns of one of its inputs, the driver.
-- If each value of those columns is in many of the driver's rows, a few rows of each are tried first. The others are
-- tried only for the values that did not come out, so the tables that the driver's keys filter are asked for far less.
local clone = require "table.clone"
local collections = require "moonshard.util.collections"
local cursor = require "moonshard.pg.cursor"
local null = require "moonshard.util.null"
local result = require "moonshard.pg.result"
local semi_join = require "moonshard.exec.semi_join"

local first_match = { label = "First Match" }

-- With fewer rows, or fewer for each value, a second round costs more than it can save.
local MIN_ROWS, MIN_ROWS_PER_VALUE = 1000, 4
-- More rows than this give no keys.
local MAX_ROWS = 100000
local FIRST_SHARE = 1 / 8
local REMEMBERED_SECONDS = 60

---When the first round has settled too little, the plan does without it for a while.
---@type table<moonshard.Operator, number>
local futile_until = setmetatable({}, { __mode = "k" })

local function identity_of(cells)
  if not cells[2] then return cells[1] end
  local parts = {}
  for i, cell in ipairs(cells) do parts[i] = cell == null and "" or "=" .. cell end
  return table.concat(parts, "\0")
end

---@return any[]? identities of each row's value; nil if the rows are not worth two rounds
---@return integer? quota the rows of each value that the first round takes
local function survey(rows, positions)
  if rows.table or rows.count < MIN_ROWS or rows.count > MAX_ROWS then return nil end
  local columns = collections.map(positions, function(position) return rows:values(position) end)
  local identities, cells, seen, distinct = {}, {}, {}, 0
  for i = 1, rows.count do
    for j, column in ipairs(columns) do cells[j] = column[i] end
    local identity = identity_of(cells)
    if not seen[identity] then seen[identity], distinct = true, distinct + 1 end
    identities[i] = identity
  end
  if rows.count < MIN_ROWS_PER_VALUE * distinct then return nil end
  return identities, math.max(1, math.floor(FIRST_SHARE * rows.count / distinct))
end

-- All that does not depend on the driver is fetched once, and while no part of its rows can pass for the whole.
---@return boolean is_small those rows are cheap to send to the finishing server twice
local function run_independent(operator, call, walker, dependents, demand)
  local others = 0
  for _, input in ipairs(operator.inputs[1].inputs) do
    if input ~= operator.driver and not dependents[input] then
      walker.run(call, input, demand)
      others = others + (call.state[input].table and math.huge or call.state[input].count)
    end
  end
  for _, spool in ipairs(dependents) do
    local fetch = spool.inputs[1]
    walker.supply(call, fetch.kind == "append" and fetch.inputs[1] or fetch)
  end
  return others <= call.state[operator.driver].count
end

-- What a round has fetched is right only for its own rows, so none of it stays, or counts against the limits.
local function run_round(operator, call, walker, demand, dependents, numbers)
  local finish, whole, spent = operator.inputs[1], call.state[operator.driver], call.spent
  local before = clone(spent)
  call.state[operator.driver] = whole:subset(numbers)
  local ok, outcome = pcall(function()
    local rows = walker.rows(call, finish, { lossless = demand.lossless })
    call.state[operator] = call.state[operator] or walker.columns(call, finish)
    return rows
  end)
  call.state[operator.driver] = whole
  semi_join.reset(call, dependents)
  if not ok then error(outcome, 0) end
  spent.rows, spent.bytes, spent.held = before.rows, before.bytes, before.held
  return outcome
end

local function run_rounds(operator, call, walker, demand, dependents, identities, quota)
  local first, later, taken = {}, {}, {}
  for i, identity in ipairs(identities) do
    taken[identity] = (taken[identity] or 0) + 1
    table.insert(taken[identity] <= quota and first or later, i)
  end
  local answer = run_round(operator, call, walker, demand, dependents, first)
  local found, is_found = result.raw(answer).rows, {}
  for _, row in ipairs(found) do is_found[identity_of(row)] = true end
  local parts = { cursor.of(answer.columns, found) }
  parts[1].exact_text = answer.exact_text
  local rest = collections.filter(later, function(i) return not is_found[identities[i]] end)
  parts[2] = rest[1] and run_round(operator, call, walker, demand, dependents, rest)
  return cursor.concat(parts), #first + #rest
end

---@param operator moonshard.FirstMatchOperator
function first_match.run(operator, call, walker, demand)
  local finish, now = operator.inputs[1], call.session.generation.pools.host.now()
  ---@cast finish moonshard.FinishOperator
  call.state[operator] = nil
  if now < (futile_until[operator] or 0) then return walker.run(call, finish, demand) end
  local spooling = { spill = { source = finish.source or call.distributed.function_source } }
  walker.run(call, operator.driver, spooling)
  local dependents = semi_join.dependents(call, finish, operator.driver)
  local identities, quota = survey(call.state[operator.driver], operator.positions)
  if not (identities and dependents[1] and run_independent(operator, call, walker, dependents, spooling)) then
    return walker.run(call, finish, demand)
  end
  local rows, tried = run_rounds(operator, call, walker, demand, dependents, identities, quota)
  futile_until[operator] = tried > 0.75 * #identities and now + REMEMBERED_SECONDS or nil
  return { rows }
end

function first_match.columns(operator, call, walker)
  return call.state[operator] or walker.columns(call, operator.inputs[1])
end

return first_match
