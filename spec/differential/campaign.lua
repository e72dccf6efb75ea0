-- Runs many generated queries on the engine and on PostgreSQL, and shrinks those on which they differ.
local coverage = require "spec.differential.coverage"
local generate = require "spec.differential.generator"
local judge = require "spec.differential.judge"
local lists = require "spec.differential.lists"
local model = require "spec.differential.model"
local unequal = require "spec.differential.unequal"
local world = require "spec.support.world"

-- Each shape runs with this many sets of values, so all but the first meet a cached plan.
local VARIANTS = 3
local MAX_SHRINK_RUNS = 250

local Campaign = {}
Campaign.__index = Campaign

-- With `joins`, the queries are joins over tables of very unequal sizes.
function Campaign.new(joins)
  local fixture = joins and "spec/fixtures/unequal" or "spec/fixtures"
  local w = world.new { rules = fixture .. "/rules.yaml", setup = require(fixture:gsub("/", ".") .. ".rows") }
  -- The estimates for tables this small and for gathered rows are wild, and compiling would take most of the time.
  assert(w:reference "ALTER SYSTEM SET jit = off")
  assert(w:reference "SELECT pg_reload_conf()")
  local data = model.survey(function(sql) return assert(w:reference(sql)).rows end, joins and unequal)
  return setmetatable({ world = w, data = data, joins = joins }, Campaign)
end

function Campaign:shrink(case, query, verdict)
  local tried, runs, next_choice = {}, 0, 1
  case.muted = {}
  while query.choices[next_choice] and runs < MAX_SHRINK_RUNS do
    local choice = query.choices[next_choice]
    next_choice = next_choice + 1
    if not tried[choice] then
      tried[choice], case.muted[choice] = true, true
      local simpler = generate(self.data, case)
      local outcome = #simpler.sql < #query.sql and judge.query(self.world, simpler)
      runs = runs + (outcome and 1 or 0)
      if outcome and outcome.fault == verdict.fault then
        query, verdict, next_choice = simpler, outcome, 1
      else
        case.muted[choice] = nil
      end
    end
  end
  return query, verdict
end

local function describe(case, query, verdict)
  local params = lists.times(#query.params, function(n)
    local value = query.params[n]
    return type(value) == "string" and ("%q"):format(value) or "null"
  end)
  return ("-- seed %d, shape %d: %s: %s\n%s;%s"):format(case.seed, case.number, verdict.fault, verdict.detail,
    query.sql, #params > 0 and " -- { " .. lists.commas(params) .. " }" or "")
end

function Campaign:classify(query, verdict)
  if verdict.sqlstate then return "error " .. verdict.sqlstate end
  if self.joins then return "answered" end
  local plan = self.world.engine:plan(query.sql, unpack(query.params))
  return plan and plan.tier or "unplanned"
end

-- options: seed, count, first (a shape's number), shrink (how many faults to shrink), on_fault(text).
-- Returns { queries, with_rows, faults, outcomes, features }. The last two count queries: by tier or error, and by
-- the rules and operators that they used.
function Campaign:run(options)
  local totals = { queries = 0, with_rows = 0, faults = 0, outcomes = {}, features = {} }
  local number = options.first or 1
  local seen, stop_watching = coverage.watch()
  while totals.queries < options.count do
    for variant = 1, math.min(VARIANTS, options.count - totals.queries) do
      local case = { seed = options.seed, number = number, variant = variant, joins = self.joins }
      -- A later variant may run the plan that the rules made for the first.
      for name in pairs(seen) do seen[name] = variant > 1 and name:find "^rule" or nil end
      local query = generate(self.data, case)
      local verdict = judge.query(self.world, query)
      totals.queries = totals.queries + 1
      if verdict.fault then
        totals.faults = totals.faults + 1
        if totals.faults <= options.shrink then query, verdict = self:shrink(case, query, verdict) end
        options.on_fault(describe(case, query, verdict))
        break
      end
      for name in pairs(seen) do totals.features[name] = (totals.features[name] or 0) + 1 end
      local outcome = self:classify(query, verdict)
      totals.outcomes[outcome] = (totals.outcomes[outcome] or 0) + 1
      if verdict.expected and verdict.expected.rows[1] then totals.with_rows = totals.with_rows + 1 end
    end
    number = number + 1
  end
  stop_watching()
  return totals
end

function Campaign:close()
  assert(self.world:reference "ALTER SYSTEM RESET jit")
  assert(self.world:reference "SELECT pg_reload_conf()")
  self.world:close()
end

return Campaign
