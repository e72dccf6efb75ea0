-- Takes each file of rule tests through planning, updating and the sandbox.
local Answers = require "moonshard.cli.test.answers"
local config = require "moonshard.config"
local errors = require "moonshard.util.errors"
local files = require "moonshard.cli.test.files"
local fixed = require "moonshard.cli.test.fixed"
local map = require("moonshard.util.collections").map
local moonshard = require "moonshard"
local plans = require "moonshard.cli.test.plans"
local shards = require "moonshard.sandbox.shards"
local terminal = require "moonshard.cli.terminal"
local update = require "moonshard.cli.test.update"

local runner = {}

local BY_HAND = { title = "--update rewrites only tests in block style that have their own keys; edit this one" }

local function plan_all(file, engine, updates)
  local outcomes, changes = {}, {}
  for i, case in ipairs(file.tests) do
    local ok, faults, observed = pcall(plans.check, engine:session(), case)
    if not ok then faults = { { title = tostring(faults):gsub("^%S*moonshard/%S+%.lua:%d+: ", "") } } end
    outcomes[i] = { path = file.path, line = case.line, name = case.name, faults = faults }
    outcomes[i].runs = observed and not observed.error
    local changed = updates and observed and update.changes(case, observed, faults)
    changes[#changes + 1] = changed and { case = case, observed = observed, changes = changed, outcome = outcomes[i] }
      or nil
  end
  if changes[1] then update.apply(file, changes) end
  for _, change in ipairs(changes) do
    local outcome = change.outcome
    if change.done then
      outcome.faults, outcome.updated = {}, true
    else
      table.insert(outcome.faults, BY_HAND)
    end
  end
  return outcomes
end

local function run_all(file, answers, outcomes)
  for i, sql in ipairs(file.setup) do
    local case = { name = ("setup[%d]"):format(i), sql = sql, vars = file.vars, hint = file.hint, now = file.now }
    local ok, fault = pcall(answers.check, answers, case)
    if fault then
      local faults = { ok and fault or { title = tostring(fault) }, { title = "so the tests were only planned" } }
      return table.insert(outcomes, 1, { path = file.path, name = case.name, faults = faults })
    end
  end
  for i, case in ipairs(file.tests) do
    local faults = outcomes[i].faults
    faults[#faults + 1] = outcomes[i].runs and answers:check(case) or nil
  end
end

local function test_all(options, engine, tests, server)
  local all = {}
  for number, file in ipairs(tests) do
    local outcomes = plan_all(file, engine, options.update and file.root ~= nil)
    if server then
      local answers = Answers.open(server, options.rules, number)
      for _, warning in ipairs(number == 1 and answers.warnings or {}) do terminal.say("moonshard: " .. warning) end
      run_all(file, answers, outcomes)
      answers:close()
    end
    table.move(outcomes, 1, #outcomes, #all + 1, all)
  end
  return all
end

---@param options { rules: string, files: string[], update?: boolean, sandbox?: boolean }
---@return moonshard.TestOutcome[]
function runner.run(options)
  fixed.install()
  config.redirect(fixed.adopt)
  local engine, problems = moonshard.load(options.rules)
  config.redirect(nil)
  if not engine then errors.raise("bad_rules", "%s", problems) end
  local tests = map(options.files[1] and options.files or files.beside(options.rules), files.read)
  if not options.sandbox then return test_all(options, engine, tests) end
  local server = shards.empty()
  config.redirect(function(rules) server:point(rules) end)
  local ok, outcomes = pcall(test_all, options, engine, tests, server)
  server:stop()
  return ok and outcomes or error(outcomes, 0)
end

return runner
