-- Runs a string of several statements in order. Those outside a transaction block share an implicit one.
local block = require "moonshard.session.block"
local executions = require "moonshard.route.execution"

local script = {}

local function run_all(call, texts, run_statement)
  local session, earlier = call.session, {}
  for i, text in ipairs(texts) do
    if not session.block then block.open(session).implicit = true end
    local answer, routed = run_statement(executions.new({ text = text, params = call.request.params, vars = call.vars,
      hint = session.hints, script = texts, script_position = i }, session))
    earlier[i] = { cursor = answer, call = routed }
  end
  return earlier
end

---@param call moonshard.Execution
---@param texts string[]
---@param run_statement fun(call: moonshard.Execution): moonshard.Cursor, moonshard.Execution
---@return moonshard.Cursor cursor of the last statement
---@return moonshard.Execution routed that statement, with the others' `cursor` and `call` in `earlier`
function script.run(call, texts, run_statement)
  local session = call.session --[[@as moonshard.Session]]
  local ok, earlier = pcall(run_all, call, texts, run_statement)
  if session.block and session.block.implicit then block.close(session, ok) end
  if not ok then error(earlier, 0) end
  local last = table.remove(earlier)
  last.call.earlier = earlier
  return last.cursor, last.call
end

return script
