-- PREPARE, EXECUTE and DEALLOCATE. The session keeps the text and its parameters' types, and EXECUTE runs that text
-- like any other statement with parameters.
local describe = require "moonshard.session.describe"
local errors = require "moonshard.util.errors"
local executions = require "moonshard.route.execution"
local null = require "moonshard.util.null"
local result = require "moonshard.pg.result"
local shape = require "moonshard.ffi.shape"

local prepared_statements = {}

---An entry of `session.prepared`. One that a Parse message made has `types` only once it has been described.
---@class moonshard.SessionStatement
---@field text string
---@field declared? table<integer, integer> the types that the user gave
---@field types? integer[] of all its parameters
---@field columns? moonshard.ResultColumn[]
---@field source_text? string the PREPARE that made it
---@field made_at? number by the host's clock
---@field is_running? boolean

local INTEGERS = { [20] = true, [21] = true, [23] = true, [1700] = true }

-- The name of each parameter's type, and whether PostgreSQL converts the argument to it only under an explicit cast.
local TYPES = [[
SELECT pg_catalog.format_type(wanted, -1), pg_catalog.format_type(given, -1),
  coalesce(c.castcontext = 'e', g.typcategory <> w.typcategory AND w.typcategory <> 'S' AND g.typtype <> 'd'
    AND w.typtype <> 'd' AND g.typtype <> 'p')
FROM ROWS FROM (pg_catalog.unnest($1::pg_catalog.oid[]), pg_catalog.unnest($2::pg_catalog.oid[]))
  WITH ORDINALITY AS pairs(given, wanted, place)
JOIN pg_catalog.pg_type g ON g.oid = given JOIN pg_catalog.pg_type w ON w.oid = wanted
LEFT JOIN pg_catalog.pg_cast c ON castsource = given AND casttarget = wanted ORDER BY place]]

---@return moonshard.SessionStatement
local function find(session, name)
  local found = session.prepared[name]
  if not found then errors.raise("no_statement", 'prepared statement "%s" does not exist', name) end
  return found
end

local function declared_types(session, names)
  local casts = {}
  for i, name in ipairs(names) do casts[i] = ("$%d::%s"):format(i, name:lower() == "unknown" and "text" or name) end
  local _, types = session.dispatcher:describe(session.generation.rules.default_source,
    "SELECT " .. table.concat(casts, ", "))
  for i, name in ipairs(names) do types[i] = name:lower() == "unknown" and 0 or types[i] end
  return types
end

---@param session moonshard.Session
---@param plan moonshard.SessionPlan
---@param call moonshard.Execution
---@return string tag
function prepared_statements.prepare(session, plan, call)
  local name, text = assert(plan.name), assert(plan.text)
  local declared = plan.type_names and declared_types(session, plan.type_names)
  local found = describe.statement(session, text, declared)
  if session.prepared[name] then errors.raise("duplicate_statement", 'prepared statement "%s" already exists', name) end
  session.prepared[name] = { text = text, declared = declared, types = found.types, columns = found.columns,
    source_text = call.request.text, made_at = session.generation.pools.host.now() }
  return "PREPARE"
end

-- The value of an argument that no server has to compute.
local function constant(argument, oid)
  if argument.is_null then return null end
  return argument.string or INTEGERS[oid] and argument.sql:match "^%d+$" or nil
end

local function evaluate(call, arguments, wanted, run_statement)
  local session = call.session
  if session.dispatcher.settings.inexact then
    errors.refuse("the arguments of EXECUTE must be string constants while a setting such as DateStyle makes values "
      .. "print inexactly")
  end
  local given, casts = {}, {}
  local described = describe.statement(session, "SELECT " .. table.concat(arguments, ", "), call.types)
  for i, column in ipairs(described.columns or {}) do given[i] = column.type end
  local unit = { source = session.generation.rules.default_source, sql = TYPES, params = { given, wanted } }
  for i, row in ipairs(result.raw(session.dispatcher:run({ unit })[1]).rows) do
    if row[3] == "t" then
      errors.raise("type_mismatch", "parameter of type %s cannot be coerced to the expected type %s", row[2], row[1])
    end
    casts[i] = ("CAST(%s AS %s)"):format(arguments[i], row[1])
  end
  local rows = result.raw((run_statement(executions.new({ text = "SELECT " .. table.concat(casts, ", "),
    params = call.request.params, types = call.types, vars = call.vars, keeps_clock = true }, session)))).rows
  if #rows ~= 1 then errors.refuse("set-returning functions are not allowed in EXECUTE parameters") end
  return rows[1]
end

local function values_of(call, plan, types, run_statement)
  -- PostgreSQL ignores the arguments of a statement that has no parameters.
  if types[1] and #plan.arguments ~= #types then
    errors.raise("syntax", 'wrong number of parameters for prepared statement "%s"', plan.name)
  end
  local values, places, arguments, wanted = {}, {}, {}, {}
  for i, oid in ipairs(types) do
    values[i] = constant(plan.arguments[i], oid)
    if not values[i] then
      places[#places + 1], arguments[#places + 1], wanted[#places + 1] = i, plan.arguments[i].sql, oid
    end
  end
  for n, computed in ipairs(places[1] and evaluate(call, arguments, wanted, run_statement) or {}) do
    values[places[n]] = computed
  end
  return values
end

---@param session moonshard.Session
---@param plan moonshard.SessionPlan
---@param call moonshard.Execution
---@param run_statement fun(call: moonshard.Execution): moonshard.Cursor, moonshard.Execution
---@return moonshard.Cursor
function prepared_statements.execute(session, plan, call, run_statement)
  local prepared = find(session, plan.name)
  if prepared.is_running then errors.raise("too_complex", 'prepared statement "%s" executes itself', plan.name) end
  local types = prepared.types or describe.statement(session, prepared.text, prepared.declared).types
  local values = values_of(call, plan, types, run_statement)
  -- More parameters may have been declared than the text uses.
  shape.ensure(prepared.text)
  local count = shape.state.max_param
  prepared.is_running = true
  local ok, answer, routed = pcall(run_statement, executions.new({ text = prepared.text,
    params = table.move(values, 1, count, 1, {}), types = count > 0 and table.move(types, 1, count, 1, {}) or nil,
    vars = call.vars, hint = call.hint, streams = call.streams, keeps_clock = true }, session))
  prepared.is_running = nil
  if not ok then error(answer, 0) end
  call.generated_keys = routed.generated_keys
  return answer
end

---@param session moonshard.Session
---@param plan { name: string? } without a name, all but the protocol's unnamed statement go
---@return string tag
function prepared_statements.deallocate(session, plan)
  if plan.name then
    find(session, plan.name)
    session.prepared[plan.name] = nil
    return "DEALLOCATE"
  end
  for name in pairs(session.prepared) do
    if name ~= "" then session.prepared[name] = nil end
  end
  return "DEALLOCATE ALL"
end

return prepared_statements
