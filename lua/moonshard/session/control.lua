-- Runs the statements that act on the session, by PostgreSQL's rules for each state of a transaction block.
local block = require "moonshard.session.block"
local constraints = require "moonshard.session.constraints"
local cursor = require "moonshard.pg.cursor"
local cursors = require "moonshard.session.cursors"
local deferred_keys = require "moonshard.exec.unique.deferred"
local errors = require "moonshard.util.errors"
local executions = require "moonshard.route.execution"
local parse = require "moonshard.ffi.parse"
local portals = require "moonshard.session.portals"
local prepared_statements = require "moonshard.session.prepared_statements"
local result = require "moonshard.pg.result"
local set = require "moonshard.session.set"
local settings = require "moonshard.pg.settings"
local value = require "moonshard.util.value"

local control = {}

local TEXT = 25
local BOOLEANS = { t = true, ["true"] = true, on = true, ["1"] = true, f = false, ["false"] = false, off = false,
  ["0"] = false }

local function require_block(session, what)
  if not session.block or session.block.implicit then
    errors.raise("no_transaction", "%s can only be used in transaction blocks", what)
  end
end

local ACTIONS = {
  declare = cursors.declare, fetch = cursors.fetch, close = cursors.close, prepare = prepared_statements.prepare,
  execute = prepared_statements.execute, deallocate = prepared_statements.deallocate,
}

function ACTIONS.unlisten()
  return "UNLISTEN"
end

function ACTIONS.set_transaction(session, plan)
  if session.block and next(plan.modes) then set.modes(session, plan.modes) end
  return "SET"
end

function ACTIONS.begin(session, plan)
  if session.block then
    ACTIONS.set_transaction(session, plan)
    session.block.implicit = nil
  else
    block.open(session, plan.modes)
  end
  return "BEGIN"
end

local function finish(session, plan, word)
  if plan.chain then require_block(session, word .. " AND CHAIN") end
  if not session.block then return word end
  local modes = session.dispatcher.transaction.modes
  local committed = block.close(session, word == "COMMIT")
  if plan.chain then block.open(session, modes) end
  return committed and "COMMIT" or "ROLLBACK"
end

function ACTIONS.commit(session, plan)
  return finish(session, plan, "COMMIT")
end

function ACTIONS.rollback(session, plan)
  return finish(session, plan, "ROLLBACK")
end

function ACTIONS.savepoint(session, plan)
  require_block(session, "SAVEPOINT")
  block.savepoint(session, plan.name)
  return "SAVEPOINT"
end

function ACTIONS.release(session, plan)
  require_block(session, "RELEASE SAVEPOINT")
  block.release(session, block.find(session, plan.name))
  return "RELEASE"
end

function ACTIONS.rollback_to(session, plan)
  require_block(session, "ROLLBACK TO SAVEPOINT")
  block.rollback_to(session, block.find(session, plan.name))
  return "ROLLBACK"
end

function ACTIONS.set_constraints(session, plan)
  local dispatcher = session.dispatcher
  if plan.constraints then
    dispatcher:atomically(constraints.set, dispatcher, session.generation.rules, plan)
  elseif session.block then
    block.command(session, plan.command)
  end
  if session.block then deferred_keys.check_due(dispatcher, session.generation.rules) end
  return "SET CONSTRAINTS"
end

function ACTIONS.set(session, plan)
  set.change(session, plan)
  return plan.command and "SET" or "RESET"
end

function ACTIONS.set_characteristics(session, plan)
  for _, mode in ipairs(settings.MODES) do
    local name, wanted = "default_" .. mode, plan.modes[mode]
    if wanted then
      set.change(session, { name = name, command = settings.command(name, wanted), is_local = plan.is_local })
    end
  end
  return "SET"
end

function ACTIONS.reset_all(session)
  set.reset_all(session)
  return "RESET"
end

function ACTIONS.discard(session, plan)
  if plan.sequences or plan.all and not session.block then session.sequence_values = nil end
  if not plan.all then return "DISCARD " .. plan.name end
  if session.block then errors.raise("active_transaction", "DISCARD ALL cannot run inside a transaction block") end
  session.dispatcher.settings = settings.NONE
  portals.close_all(session)
  prepared_statements.deallocate(session, {})
  session.dispatcher:unpin()
  return "DISCARD ALL"
end

function ACTIONS.show(session, plan)
  local dispatcher = session.dispatcher
  local branch = dispatcher.transaction and dispatcher.transaction.branches[1]
  local units = { { source = branch and branch.source or session.generation.rules.default_source, sql = plan.command } }
  return (dispatcher.settings.modes and dispatcher:atomically(dispatcher.run, dispatcher, units)
    or dispatcher:run(units))[1]
end

local function arguments_of(config, call, run_statement)
  local params, texts = call.request.params, {}
  if not config.query then
    for i = 1, 3 do texts[i] = config[i].text or value.text(params[config[i].param]) end
    return texts
  end
  local request = { text = config.query, params = params, vars = call.vars, hint = call.hint }
  local rows = result.raw((run_statement(executions.new(request, call.session)))).rows
  if #rows ~= 1 then errors.refuse("the arguments of set_config cannot be a set of rows") end
  for i = 1, 3 do texts[i] = value.text(rows[1][i]) end
  return texts
end

local function config_change(texts)
  local name, wanted, is_local = texts[1], texts[2], BOOLEANS[(texts[3] or "f"):lower()]
  if not name or is_local == nil then errors.refuse("set_config needs a name, and true or false at its end") end
  local command = wanted and settings.call(name, wanted, true)
  return { name = name:lower(), value = wanted, command = command, is_local = is_local }
end

local function set_each(session, plan, call, run_statement)
  local columns, row = {}, {}
  for i, config in ipairs(plan.calls) do
    columns[i] = { name = config.label, type = TEXT, typmod = -1 }
    row[i] = set.change(session, config_change(arguments_of(config, call, run_statement)))
  end
  return cursor.of(columns, { row })
end

function ACTIONS.set_config(session, ...)
  if session.block then return set_each(session, ...) end
  block.open(session)
  local ok, answer = pcall(set_each, session, ...)
  block.close(session, ok)
  if not ok then error(answer, 0) end
  return answer
end

local SETS = { set_transaction = true, set_constraints = true, set_characteristics = true, set_config = true }

local function is_followed_by_work(call)
  for i = (call.request.script_position or 0) + 1, #(call.request.script or {}) do
    local first = parse.statement(call.request.script[i])[1]
    if first and not (first.stmt.TransactionStmt or first.stmt.VariableSetStmt) then return true end
  end
  return false
end

-- The session of `engine:query` ends with the call. After engine:query("SET ROLE reader"), its user would go on with
-- all the login's rights, believing otherwise.
local function check_has_effect(session, call, plan)
  local sets = SETS[plan.action] or plan.action == "set" and plan.command
  if session.is_shared or not sets or is_followed_by_work(call) then return end
  errors.refuse("a setting lasts only as long as its session, and engine:query has a new session for each call: "
    .. "use engine:session or engine:transaction")
end

local ENDS_FAILURE = { commit = true, rollback = true, rollback_to = true }

---@param call moonshard.Execution
---@param plan moonshard.SessionPlan
---@param run_statement fun(call: moonshard.Execution): moonshard.Cursor
---@return moonshard.Cursor
function control.run(call, plan, run_statement)
  local session = call.session --[[@as moonshard.Session]]
  if session.block and not ENDS_FAILURE[plan.action] then session.dispatcher.transaction:check_usable() end
  check_has_effect(session, call, plan)
  local answer = ACTIONS[plan.action](session, plan, call, run_statement)
  if type(answer) == "string" then return cursor.empty(answer) end
  return answer
end

return control
