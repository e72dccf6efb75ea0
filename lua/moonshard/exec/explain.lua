-- Runs EXPLAIN on each unit of a statement.
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local operators = require "moonshard.exec.operators"
local preview = require "moonshard.exec.preview"
local result = require "moonshard.pg.result"

local explain = {}

-- The step that finishes a read runs over spooled rows, and is left out.
local function has_earlier_step(operator, is_below_spool)
  local kind, first = operator.kind, operator.inputs[1]
  if kind == "scatter" then return first ~= nil end
  if kind == "finish" and (is_below_spool or #operator.inputs ~= 1) then return true end
  return has_earlier_step(first, is_below_spool or kind == "spool")
end

local function units_of(route, analyze)
  local call, distributed = route.call, route.distributed
  if not distributed then return route.units end
  local operator, is_write = distributed.operator, route.plan.kind ~= "read"
  local is_stepped = is_write and (route.plan.kind == "insert" or operator.tier == "gather" or distributed.reads_first)
  if is_stepped or not is_write and has_earlier_step(operator) then
    errors.refuse("EXPLAIN cannot show a statement of several steps: use engine:plan")
  end
  if analyze and is_write and operator.kind ~= "modify" then
    errors.refuse("EXPLAIN ANALYZE cannot run a write whose outcome must be checked")
  end
  operators.begin(call, distributed)
  return (preview.units(call, distributed, call.session.generation.rules.default_source))
end

---@param route moonshard.Route of the statement to explain
---@param plan moonshard.Plan of the EXPLAIN
---@return moonshard.Cursor
function explain.run(route, plan)
  local units, asked = units_of(route, plan.analyze), {}
  if units[2] and not plan.is_text then errors.refuse("the plans of several units can be shown only as text") end
  for i, unit in ipairs(units) do
    asked[i] = setmetatable({ sql = plan.prefix .. unit.sql }, { __index = unit })
  end
  local writes = plan.analyze and (route.plan.kind ~= "read" or route.plan.may_write)
  local answers = route.call.session.dispatcher:run(asked, writes)
  if not answers[2] then return answers[1] end
  local rows = {}
  for i, answer in ipairs(answers) do
    rows[#rows + 1] = { ("Unit %d of %d, on %s:"):format(i, #units, units[i].source) }
    for _, row in ipairs(result.raw(answer).rows) do rows[#rows + 1] = { "  " .. row[1] } end
  end
  return cursor.of(answers[1].columns, rows)
end

return explain
