-- Shows what `verify --repair` would do, asks, and does it.
local Progress = require "moonshard.cli.progress"
local errors = require "moonshard.util.errors"
local terminal = require "moonshard.cli.terminal"

local function show(plan, findings)
  print "\nThe repair would:"
  for _, step in ipairs(plan.steps) do
    print(terminal.safe(("  %s %s of %s %s")
      :format(step.verb, terminal.count(step.rows, "row"), step.title, step.route)))
  end
  print "Rows that depend on a moved row go with it. A row whose key is taken on its own node stays where it is."
  if plan.is_full then
    print "That is as much as one run does: run it again for the rest."
  elseif findings > plan.findings then
    print(("It has no remedy of its own for %s."):format(terminal.count(findings - plan.findings, "other finding")))
  end
end

local function is_confirmed()
  if not terminal.is_terminal(io.stdin) then return false end
  io.stdout:flush()
  io.stderr:write "Repair? [y/N] "
  local answer = (io.stdin:read "*l" or ""):lower():match "^%s*(.-)%s*$"
  return answer == "y" or answer == "yes"
end

---@param engine moonshard.Engine
---@param plan moonshard.RepairPlan
---@param findings integer all that there were
---@param is_agreed? boolean do not ask
---@return true? repaired
---@return string? message
return function(engine, plan, findings, is_agreed)
  if not plan.steps[1] then return nil, "these findings cannot be repaired automatically, so nothing was changed" end
  show(plan, findings)
  if not (is_agreed or is_confirmed()) then return nil, "nothing was changed; --yes repairs without asking" end
  local bar = Progress.new { label = "repair", total = plan.findings }
  local ok, answer = errors.try(plan.apply, plan, engine, {
    advance = function(count) bar:advance(count) end,
    note = function(title, label, text)
      bar:clear()
      print(terminal.safe(("%s: %s: %s"):format(title, label, text)))
      io.stdout:flush()
    end,
  })
  bar:clear()
  if not ok then return nil, "the repair stopped, and can be run again: " .. answer.message end
  print(("Wrote %s. Verifying again:\n"):format(terminal.count(answer, "row")))
  return true
end
