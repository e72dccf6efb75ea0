-- Choose: sends the small side of a join to the shards if it has one, and else runs its input, which gathers all sides.
-- It picks by the servers' estimates, and gives up as soon as the rows prove to be too many.
local all = require("moonshard.util.collections").all
local any = require("moonshard.util.collections").any
local estimates = require "moonshard.exec.estimates"
local sent_tables = require "moonshard.exec.spool.sent_tables"
local targets = require "moonshard.route.targets"

local choose = {}

---@class moonshard.ChooseStep: moonshard.ExplainStep
---@field choices? moonshard.ExplainStep[] ANALYZE shows the one that ran, in place of `inputs`

-- The worker holds the sent rows, and every node parses them.
local MAX_ROWS, MAX_BYTES = 100000, 32 * 1024 * 1024
-- Sent rows have no index, so a correlated subquery may scan them all for each outer row.
local MAX_PROBED_ROWS = 500
-- Gathering a row costs about as much as sending one to this many nodes.
local SENDS_PER_FETCH = 8
-- So few rows cost less to send than a wrong guess about the other side would.
local FEW_ROWS = 1000

local function estimated(call, walker, spools)
  local rows = 0
  for _, each in ipairs(spools) do rows = rows + estimates.rows(call, each, walker) end
  return rows
end

---@return number? rows the most that are worth sending; nil if the estimates are already above that
---@return number? expected
---@return number? kept the rows that are expected of the side that stays
local function allowance(call, walker, alternative)
  local sent = estimated(call, walker, alternative.estimated)
  if sent > MAX_ROWS then return nil end
  for i, each in ipairs(alternative.sent) do
    if each.probed and estimates.rows(call, alternative.estimated[i], walker) > MAX_PROBED_ROWS then return nil end
  end
  local kept, nodes = estimated(call, walker, alternative.kept), #targets.scattered(call, alternative.scatter)
  local worth = kept * SENDS_PER_FETCH / math.max(nodes, SENDS_PER_FETCH)
  if sent > worth then return nil end
  return math.min(math.max(2 * worth, FEW_ROWS), MAX_ROWS), sent, kept
end

local function cheapest(operator, call, walker)
  local best, best_allowed, fewest, best_kept
  for _, alternative in ipairs(operator.alternatives) do
    local allowed, sent, kept = allowance(call, walker, alternative)
    if allowed and (not best or sent < fewest) then
      best, best_allowed, fewest, best_kept = alternative, allowed, sent, kept
    end
  end
  return best, best_allowed, best_kept
end

-- The same values will not try this again soon: the largest input that did not arrive is taken to be the cause.
local function note_overflow(call, walker, alternative)
  local suspect, most = nil, -1
  for i, each in ipairs(alternative.sent) do
    local rows = not call.state[each] and estimates.rows(call, alternative.estimated[i], walker)
    if rows and rows > most then suspect, most = alternative.estimated[i], rows end
  end
  if suspect then estimates.correct(call, suspect, MAX_ROWS + 1) end
end

local function run_spools(call, walker, alternative)
  for i, each in ipairs(alternative.sent) do
    walker.run(call, each)
    local count = call.state[each].count
    if not (each.key_filter and each.key_filter.sources[1]) then
      estimates.correct(call, alternative.estimated[i], count)
    end
    if each.probed and count > MAX_PROBED_ROWS then return false end
  end
  return true
end

-- A Spool raises 54000 as soon as the statement has spent its limits. So all of them but the allowance are set aside.
---@return boolean fits
local function fetch(call, walker, alternative, allowed)
  local spent, fetching, limits = call.spent, call.fetching, call.session.generation.rules.limits
  local rows = math.max(spent.rows or 0, limits.rows - allowed)
  local bytes = math.max(spent.bytes or 0, limits.bytes - MAX_BYTES)
  local trial = { rows = rows, bytes = bytes, held = spent.held }
  call.spent = trial
  local ok, outcome = pcall(run_spools, call, walker, alternative)
  call.spent = spent
  if ok and outcome then
    spent.held = trial.held
    spent.rows, spent.bytes = (spent.rows or 0) + trial.rows - rows, (spent.bytes or 0) + trial.bytes - bytes
  end
  if ok then return outcome end
  if trial.rows <= limits.rows and trial.bytes <= limits.bytes then error(outcome, 0) end
  call.fetching = fetching
  note_overflow(call, walker, alternative)
  return false
end

---@param operator moonshard.ChooseOperator
function choose.run(operator, call, walker, demand)
  local alternative, allowed, kept = cheapest(operator, call, walker)
  local is_sent = alternative and fetch(call, walker, alternative, allowed)
  if is_sent then sent_tables.load(call, alternative, kept) end
  call.state[operator] = is_sent and alternative.root or operator.inputs[1]
  return walker.run(call, call.state[operator], demand)
end

function choose.columns(operator, call, walker)
  return walker.columns(call, call.state[operator])
end

local function labels(spools)
  local list = {}
  for i, each in ipairs(spools) do list[i] = each.label end
  return table.concat(list, ", ")
end

-- Estimating SQL that holds the rows of a subquery would run that subquery, which EXPLAIN must not do.
local function holds_rows(operator)
  return any(operator.inputs, function(input) return input.kind == "spool" or holds_rows(input) end)
end

local function can_estimate(alternative)
  return not any(alternative.estimated, holds_rows) and not any(alternative.kept, holds_rows)
end

-- EXPLAIN shows the way that the estimates point to. A preview has none, and shows the gather.
---@param step moonshard.ChooseStep
function choose.explain(operator, call, step, default_source, walker)
  local sides = {}
  for i, alternative in ipairs(operator.alternatives) do sides[i] = labels(alternative.kept) end
  step.label, step.detail = "Choose", ("send the rest to %s; else gather"):format(table.concat(sides, "; or to "))
  if not call.is_explained then return end
  local likely = all(operator.alternatives, can_estimate) and cheapest(operator, call, walker)
  step.choices = { step.inputs[1] }
  for i, alternative in ipairs(operator.alternatives) do
    step.choices[i + 1] = walker.explain(call, alternative.root, default_source)
    if alternative == likely then step.inputs = { step.choices[i + 1] } end
  end
end

return choose
