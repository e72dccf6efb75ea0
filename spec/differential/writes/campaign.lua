-- Runs sequences of generated writes, among transaction control and settings, and shrinks the write that differs.
local Dice = require "spec.differential.dice"
local Twins = require "spec.differential.writes.twins"
local generate = require "spec.differential.generator"
local lists = require "spec.differential.lists"
local model = require "spec.differential.model"
local views = require "spec.differential.writes.views"

local SHAPES, STEPS, MAX_SHRINK_RUNS = 10, 30, 200

local CONTROL = {
  idle = { "BEGIN", "BEGIN", "BEGIN", "BEGIN ISOLATION LEVEL REPEATABLE READ", "COMMIT", "SET TIME ZONE 'Asia/Tokyo'",
    "SET DateStyle = 'SQL, DMY'", "SET extra_float_digits = -3", "RESET ALL" },
  open = { "SAVEPOINT a", "SAVEPOINT a", "SAVEPOINT a", "SAVEPOINT b", "SAVEPOINT b", "ROLLBACK TO a", "ROLLBACK TO b",
    "RELEASE a", "COMMIT", "COMMIT", "COMMIT AND CHAIN", "ROLLBACK", "SET LOCAL TIME ZONE -3", "SET DateStyle = German",
    "SET CONSTRAINTS ALL DEFERRED", "SELECT 1 / 0" },
  failed = { "ROLLBACK TO a", "ROLLBACK TO a", "ROLLBACK TO b", "ROLLBACK", "COMMIT", "ROLLBACK AND CHAIN" },
}

local Campaign = {}
Campaign.__index = Campaign

function Campaign.new()
  local twins = Twins.new()
  local function ask(sql) return assert(twins:reference { { sql = sql } }).rows end
  -- The estimates for tables this small and for gathered rows are wild, and compiling would take most of the time.
  ask "ALTER SYSTEM SET jit = off"
  ask "SELECT pg_reload_conf()"
  local data = model.survey(ask)
  data.views = views.over
  return setmetatable({ twins = twins, data = data, ask = ask }, Campaign)
end

-- What one write does to the first rows, in a transaction that is rolled back.
function Campaign:try(write)
  local twins = self.twins
  twins:run { { sql = "BEGIN" } }
  local verdict = twins:run { write }
  for _, source in ipairs(write.targets) do verdict = not verdict.fault and twins:compare_rows(source) or verdict end
  twins:run { { sql = "ROLLBACK" } }
  return verdict
end

-- Returns nothing if the write does not fail by itself.
function Campaign:shrink(write)
  self.twins:reset()
  local case, verdict, tried, runs, next_choice = write.case, self:try(write), {}, 0, 1
  if not verdict.fault then return nil end
  case.muted = {}
  while write.choices[next_choice] and runs < MAX_SHRINK_RUNS do
    local choice = write.choices[next_choice]
    next_choice = next_choice + 1
    if not tried[choice] then
      tried[choice], case.muted[choice] = true, true
      local simpler = generate(self.data, case)
      local outcome = #simpler.sql < #write.sql and self:try(simpler)
      runs = runs + (outcome and 1 or 0)
      if outcome and outcome.fault == verdict.fault then
        write, verdict, next_choice = simpler, outcome, 1
      else
        case.muted[choice] = nil
      end
    end
  end
  return write, verdict
end

-- A few shapes take turns, so most writes meet a plan that was cached for other values.
function Campaign:next_statements(dice, seed, number, step)
  local status = self.twins.connection.status
  if dice:chance(status == "failed" and 90 or 25) then return { { sql = dice:pick(CONTROL[status]) } } end
  local statements = {}
  for i = 1, dice:chance(10) and 3 or 1 do
    local shape = number * SHAPES + dice:between(1, SHAPES)
    local case = { seed = seed, number = shape, variant = step * 3 + i, writes = true }
    local write = generate(self.data, case)
    write.case = case
    if write.params[1] then return { write } end
    statements[i] = write
  end
  return statements
end

-- Counts the statements that changed rows, by feature, to show that a run has not merely met errors and refusals.
local function count_features(features, sql, outcome)
  local set = sql:match " SET (.*)" or ""
  local has = {
    ["unique violation"] = outcome == "error 23505",
    upsert = sql:find " ON CONFLICT ",
    merge = sql:find "MERGE INTO ",
    ["key update"] = set:find "^[%w_]*id = " or set:find "^at = " or set:find "^word = ",
  }
  for _, view in pairs(views.over) do has.view = has.view or sql:find(view, 1, true) end
  local target = sql:match '.*INSERT INTO ([%w_."]+)' or sql:match '.*DELETE FROM ([%w_."]+)'
    or sql:match '.*UPDATE ([%w_."]+) .*SET ' or ""
  for _, view in pairs(views.written) do
    has["write through a view"] = has["write through a view"] or target:find(view, 1, true)
  end
  for feature, found in pairs(has) do
    if found and (outcome == "rows" or feature == "unique violation") then
      features[feature] = (features[feature] or 0) + 1
    end
  end
end

-- Returns the first verdict with a fault, and all that ran until then.
function Campaign:run_sequence(seed, number, totals)
  local twins, dice, history, touched = self.twins, Dice.new(seed, -number, 1), {}, {}
  for step = 1, STEPS do
    local statements = self:next_statements(dice, seed, number, step)
    history[step] = statements
    local verdict = twins:run(statements)
    if verdict.fault then return verdict, history end
    for _, each in ipairs(statements) do
      for _, source in ipairs(each.targets or {}) do
        if not touched[source] then touched[source], touched[#touched + 1] = true, source end
        local difference = twins:compare_rows(source)
        if difference then return difference, history end
      end
    end
    if statements[1].targets then
      totals.writes = totals.writes + #statements
      totals.outcomes[verdict.outcome] = (totals.outcomes[verdict.outcome] or 0) + 1
      count_features(totals.features, statements[#statements].sql, verdict.outcome)
    end
  end
  for _, sql in ipairs { "COMMIT", "RESET ALL" } do
    local verdict = twins:run { { sql = sql } }
    if verdict.fault then return verdict, history end
  end
  for _, source in ipairs(touched) do
    local verdict = twins:check_table(source)
    if verdict then return verdict, history end
  end
end

function Campaign:describe(verdict, history, shrinks)
  local last = history[#history]
  for _, write in ipairs(shrinks and last[1].case and last or {}) do
    local simpler, outcome = self:shrink(write)
    if simpler then
      verdict, history = outcome, { { simpler } }
      break
    end
  end
  local lines = lists.times(#history, function(step)
    local params = history[step][1].params or {}
    local values = lists.times(#params, function(n)
      return type(params[n]) == "string" and ("%q"):format(params[n]) or "null"
    end)
    return table.concat(lists.times(#history[step], function(i) return history[step][i].sql end), "; ") .. ";"
      .. (params[1] and " -- { " .. lists.commas(values) .. " }" or "")
  end)
  return ("%s: %s\n%s"):format(verdict.fault, verdict.detail, table.concat(lines, "\n"))
end

-- options: seed, count (of writes), first (a sequence's number), shrink (how many faults to shrink), on_fault(text).
-- Returns { writes, faults, outcomes = { [outcome] = count }, features = { [feature] = count } }.
function Campaign:run(options)
  local totals, number = { writes = 0, faults = 0, outcomes = {}, features = {} }, options.first or 1
  while totals.writes < options.count do
    local verdict, history = self:run_sequence(options.seed, number, totals)
    if verdict then
      totals.faults, totals.writes = totals.faults + 1, totals.writes + 1
      local text = self:describe(verdict, history, totals.faults <= options.shrink)
      options.on_fault(("-- seed %d, sequence %d: %s"):format(options.seed, number, text))
    end
    self.twins:reset()
    number = number + 1
  end
  return totals
end

function Campaign:close()
  self.ask "ALTER SYSTEM RESET jit"
  self.ask "SELECT pg_reload_conf()"
  self.twins:close()
end

return Campaign
