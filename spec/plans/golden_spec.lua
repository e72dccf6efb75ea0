-- Holds the plans of statements that span nodes to the text in spec/plans/golden/*.txt.
-- A paragraph there is a statement and then its plan. To add a case, write the statement alone, run
--   UPDATE_GOLDEN=1 make test SPEC=spec/plans/golden_spec.lua
-- and read the diff.
local golden = require "spec.support.golden"
local moonshard = require "moonshard"
local process = require "spec.support.process"

local function family_engine()
  return assert(moonshard.load("spec/fixtures/family/rules.yaml"))
end

local FILES = { reads = golden.engine, writes = golden.engine, children = family_engine }

local function plan_text(engine, sql)
  local plan, message, sqlstate = engine:plan(sql)
  if not plan then return ("%s\n  %s %s"):format(sql, sqlstate, message) end
  local lines = { sql, ("%s: %s"):format(plan.tier, plan.reason), unpack(golden.show(plan)) }
  for _, line in ipairs(golden.show { units = plan.finish or {} }) do lines[#lines + 1] = "then " .. line end
  return (table.concat(lines, "\n  "):gsub(" +\n", "\n"):gsub(" +$", ""))
end

for name, new_engine in pairs(FILES) do
  local path = ("spec/plans/golden/%s.txt"):format(name)
  local cases = {}
  for paragraph in (process.read_file(path) .. "\n"):gmatch("([^\n].-)\n\n") do
    local sql = paragraph:match("[^\n]+")
    cases[#cases + 1] = os.getenv("UPDATE_GOLDEN") and plan_text(new_engine(), sql) or paragraph
  end
  if os.getenv("UPDATE_GOLDEN") then process.write_file(path, table.concat(cases, "\n\n") .. "\n") end

  describe("the golden plan of", function()
    for _, case in ipairs(cases) do
      local sql = case:match("[^\n]+")
      it(sql, function() assert.equal(case, plan_text(new_engine(), sql)) end)
    end
  end)
end
