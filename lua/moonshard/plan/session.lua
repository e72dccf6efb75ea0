-- Plans the statements that act on the session: transaction control and settings.
local errors = require "moonshard.util.errors"
local named_objects = require "moonshard.plan.named_objects"
local tree = require "moonshard.sql.tree"

local session = {}

---A transaction's characteristics as SQL, under the names of their settings.
---@alias moonshard.Modes table<string, string>

local ACTIONS = {
  BEGIN = "begin", START = "begin", COMMIT = "commit", ROLLBACK = "rollback",
  SAVEPOINT = "savepoint", RELEASE = "release", ROLLBACK_TO = "rollback_to",
}

local function constant(node)
  if node.sval then return node.sval.sval or "" end
  if node.ival then return tostring(node.ival.ival or 0) end
  if node.boolval then return tostring(node.boolval.boolval or false) end
  return node.fval and node.fval.fval
end

-- The values are those that SHOW would give.
local function modes_of(options)
  local modes = {}
  for _, option in ipairs(options or {}) do
    modes[option.defname] = option.arg.sval and constant(option.arg) or constant(option.arg) == "1" and "on" or "off"
  end
  return modes
end

local function text_from(statement, first)
  return statement.text:sub(statement:start_of(first) + 1, statement:stop_of(statement:whole().last))
end

local PLANNERS = {}

function PLANNERS.TransactionStmt(_, node)
  local action = ACTIONS[node.kind:sub(#"TRANS_STMT_" + 1)]
  if not action then errors.refuse("prepared transactions are not supported: COMMIT prepares them where needed") end
  return { action = action, modes = modes_of(node.options), name = node.savepoint_name, chain = node.chain }
end

function PLANNERS.VariableSetStmt(statement, node)
  local name, first = node.name and node.name:lower(), statement:whole().first
  if node.kind == "VAR_RESET_ALL" then return { action = "reset_all" } end
  if node.kind == "VAR_SET_CURRENT" then errors.refuse("SET ... FROM CURRENT is not supported") end
  if node.kind == "VAR_SET_MULTI" then
    if name == "transaction snapshot" then errors.refuse("data sources cannot share a snapshot") end
    local action = name == "transaction" and "set_transaction" or "set_characteristics"
    return { action = action, modes = modes_of(node.args), is_local = node.is_local }
  end
  local plan = { action = "set", name = name, is_local = node.is_local, once = true }
  if node.kind == "VAR_SET_VALUE" then
    local word, after = statement:word(first + 1), statement:token_text(first + 2):lower()
    local has_scope = node.is_local or word == "session" and after ~= "." and after ~= "=" and after ~= "to"
    plan.command = "SET LOCAL " .. text_from(statement, first + (has_scope and 2 or 1))
    plan.value = constant(node.args[1])
  end
  return plan
end

function PLANNERS.VariableShowStmt(statement)
  return { action = "show", command = text_from(statement, statement:whole().first), once = true }
end

function PLANNERS.DiscardStmt(_, node)
  local name = node.target:sub(#"DISCARD_" + 1)
  return { action = "discard", name = name, all = name == "ALL", sequences = name == "SEQUENCES" }
end

function PLANNERS.ConstraintsSetStmt(_, node)
  local mode, named = node.deferred and "DEFERRED" or "IMMEDIATE", {}
  if not node.constraints then return { action = "set_constraints", command = "SET CONSTRAINTS ALL " .. mode } end
  for i, name in ipairs(node.constraints) do named[i] = { schema = name.schemaname, name = name.relname } end
  return { action = "set_constraints", constraints = named, value = mode }
end

local function plain_argument(node)
  if node.tag == "TypeCast" and not node.typeName.typmods then
    local type_name = tree.builtin_name(node.typeName.names)
    if type_name == "text" or type_name == "bool" then node = node.arg end
  end
  if node.tag == "ParamRef" then return { param = node.number } end
  return node.tag == "A_Const" and (node.sval or node.boolval) and { text = constant(node) }
end

-- Each has the type of one argument of set_config, so that PostgreSQL converts the value, or fails, as it would there.
local AS_ARGUMENT = { "pg_catalog.textcat(%s, '')", "pg_catalog.textcat(%s, '')", "pg_catalog.booleq(%s, true)" }

local function config_call(statement, target)
  local call = target.val
  if call.tag ~= "FuncCall" or tree.builtin_name(call.funcname) ~= "set_config" or #call ~= #call.funcname + 3 then
    return nil
  end
  local found, values = { label = target.name or "set_config" }, {}
  for i = 1, 3 do
    local node = call.args and call.args[i]
    if not node or node.tag == "NamedArgExpr" then return nil end
    found[i], values[i] = plain_argument(node) or nil, AS_ARGUMENT[i]:format(statement:text_of(statement:span(node)))
  end
  found.values = values
  return found
end

-- A call is evaluated only when those before it have run, since it may read their settings. Its query also holds the
-- other calls' arguments, where they never run, so that it has all the statement's parameters.
local function arguments_query(calls, own)
  local list = { unpack(own.values) }
  for _, call in ipairs(calls) do
    for _, sql in ipairs(call ~= own and call.values or {}) do
      list[#list + 1] = "CASE WHEN false THEN " .. sql .. " END"
    end
  end
  return "SELECT " .. table.concat(list, ", ")
end

-- A select list of nothing but set_config calls is a run of SET statements.
function PLANNERS.SelectStmt(statement, node)
  if not node.targetList or #node ~= #node.targetList then return nil end
  local calls = {}
  for i, target in ipairs(node.targetList) do
    calls[i] = config_call(statement, target)
    if not calls[i] then return nil end
  end
  for _, call in ipairs(calls) do
    call.query = not (call[1] and call[2] and call[3]) and arguments_query(calls, call) or nil
  end
  return { action = "set_config", calls = calls, once = true }
end

---@param statement moonshard.Statement
---@return moonshard.Plan? plan nil for any other statement
function session.plan(statement)
  local planner = PLANNERS[statement.root.tag] or named_objects[statement.root.tag]
  local plan = planner and planner(statement, statement.root)
  if plan then plan.kind = "session" end
  return plan
end

return session
