-- Runs a DO block that only defines things: a trial on the default source, and then the definitions that took effect.
local block = require "moonshard.session.block"
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local executions = require "moonshard.route.execution"
local result = require "moonshard.pg.result"
local setting = require("moonshard.plan.do_block").SETTING
local shells = require "moonshard.exec.catalog.shells"

local do_block = {}

local function try_out(session, plan)
  local dispatcher, rules = session.dispatcher, session.generation.rules
  for _, use in ipairs(plan.named) do
    if not shells.ensure(dispatcher, rules, use.schema, use.name) then
      errors.refuse('the DO block uses "%s", which has no shell table: send its statements by themselves', use.name)
    end
  end
  local source, depth = rules.default_source, block.savepoint(session)
  local answers = dispatcher:run {
    { source = source, sql = ("SET LOCAL %s = ''"):format(setting) },
    { source = source, sql = plan.trial },
    { source = source, sql = "SHOW " .. setting },
  }
  block.rollback_to(session, depth, true)
  block.release(session, depth)
  return result.first_column(answers[3])[1] --[[@as string]]
end

local function define(call, plan, run_statement)
  local session = call.session
  for number in try_out(session, plan):gmatch "%d+" do
    local request = { text = plan.texts[tonumber(number)], params = {}, vars = call.vars, hint = call.hint }
    local ok, failure = pcall(run_statement, executions.new(request, session))
    if not ok and plan.handles_more and errors.is(failure) and failure.sqlstate:find "^2[23]" then
      errors.refuse("the DO block cannot catch an error that rows cause: %s", failure.message)
    end
    if not ok then error(failure, 0) end
  end
end

---@param call moonshard.Execution
---@param plan moonshard.DoBlockPlan
---@param run_statement fun(call: moonshard.Execution): moonshard.Cursor
---@return moonshard.Cursor
function do_block.run(call, plan, run_statement)
  local session = call.session --[[@as moonshard.Session]]
  block.atomically(session, define, call, plan, run_statement)
  return cursor.empty "DO"
end

return do_block
