-- Turns a list of { sql, params =, expected units... } into specs on the fixture's rules.
-- A unit is written "source: sql", with " <- values" when it has parameters.
local moonshard = require "moonshard"
local text_of = require("moonshard.util.value").text

local golden = {}

function golden.engine()
  local engine, last = assert(moonshard.load("spec/fixtures/rules.yaml")), 100
  engine.rules:table(nil, "sale").key.generator = {
    next = function()
      last = last + 1
      return last
    end,
  }
  return engine
end

function golden.show(plan)
  local lines = {}
  for i, unit in ipairs(plan.units) do
    local values = {}
    for n = 1, #unit.params do
      values[n] = text_of(unit.params[n]) or "NULL"
    end
    lines[i] = unit.source .. ": " .. unit.sql .. (values[1] and " <- " .. table.concat(values, " ") or "")
  end
  return lines
end

-- Plans twice on one engine, unless keys are generated, so that the cached plan is held to the same answer.
function golden.check(assert, case)
  local engine = golden.engine()
  for _ = 1, case.generates and 1 or 2 do
    local plan, message, sqlstate = engine:plan(case[1], unpack(case.params or {}))
    if case.fails then
      assert.same(case.fails, sqlstate)
      assert.matches(case[2], message, 1, true)
    else
      assert(plan, message)
      assert.same({ unpack(case, 2) }, golden.show(plan))
      assert.same(case.tier or plan.tier, plan.tier)
    end
  end
end

return golden
