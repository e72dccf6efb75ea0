-- Keeps the shell tables: empty tables under the logical names on the default source, from which PostgreSQL itself
-- answers questions about the schema. DDL runs on them too. One that is missing or out of date is copied from a node.
local control_connection = require "moonshard.pg.control_connection"
local errors = require "moonshard.util.errors"
local is_wanted = require("moonshard.topology.shell").is_wanted
local json = require "cjson"
local metadata = require "moonshard.pg.metadata"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"
local shell_repair = require "moonshard.exec.catalog.shell_repair"
local shell_sql = require "moonshard.exec.catalog.shell_sql"

local shells = {}

-- No privilege, and a read-only role or server.
local MAY_NOT_WRITE = { ["42501"] = true, ["25006"] = true }

---@return moonshard.TableDescription
local function describe(dispatcher, source, schema, name, with_sql)
  local unit = { source = source, sql = shell_sql.describe, params = { quote.qualified(schema, name), with_sql } }
  return json.decode(result.raw(dispatcher:run({ unit })[1]).rows[1][1])
end

---@return moonshard.ShellState
local function look(dispatcher, rules, schema, name, with_sql)
  local logical = rules:table(schema, name)
  local first = (logical.nodes_on[rules.default_source] or logical.nodes)[1]
  local node = describe(dispatcher, first.source, schema, first.table, with_sql)
  local shell = describe(dispatcher, rules.default_source, node.schema or schema, name, false)
  return { name = name, node_name = first.table, node = node, shell = shell }
end

---@return string? schema of the guard functions; nil if this role cannot make them
local function guards_home(dispatcher, source)
  local unit = { source = source, sql = metadata.locate_sql(shell_sql.GUARDS) }
  local row = result.raw(dispatcher:run({ unit })[1]).rows[1]
  local location, pools = metadata.location(shell_sql.GUARDS, row), dispatcher.pools
  if location.oid then return location.schema end
  local ok, made = pcall(control_connection.run, pools.named[source].source, pools.host, metadata.create,
    shell_sql.GUARDS)
  if ok then return made.schema end
  if not (errors.is(made) and MAY_NOT_WRITE[made.sqlstate]) then error(made, 0) end
end

---Call in a transaction, after it has changed shells with `writes` unset.
---@param dispatcher moonshard.Dispatcher
---@param source string
---@param can_prepare boolean
function shells.note_change(dispatcher, source, can_prepare)
  local branch = assert(dispatcher.transaction).branch_on[source]
  -- Work on one other source must not come to need two-phase commit where that is turned off.
  if can_prepare then branch.wrote = true else branch.changed_shells = true end
end

local function can_prepare(state)
  return state.node.can_prepare and state.shell.can_prepare
end

local function run_steps(dispatcher, source, state, steps)
  dispatcher:atomically(function()
    dispatcher:run { { source = source, sql = shell_sql.repair(steps) } }
    shells.note_change(dispatcher, source, can_prepare(state))
  end)
end

local function needs_repair(state)
  return state.node.is_table and (state.shell.is_shell or not state.shell.schema) and shell_repair.is_needed(state)
end

---@return moonshard.ShellState
local function sync(dispatcher, rules, schema, name, seen)
  local source, state = rules.default_source, look(dispatcher, rules, schema, name, false)
  local home = needs_repair(state) and guards_home(dispatcher, source)
  if not home then return state end
  -- This look waits for any DDL that was running on the node, and may have caused the difference.
  state = look(dispatcher, rules, schema, name, true)
  if not needs_repair(state) then return state end
  local steps, foreign_keys = shell_repair.steps(state, home)
  run_steps(dispatcher, source, state, steps)
  seen[quote.qualified(state.node.schema, name)] = true
  for _, part in ipairs(foreign_keys) do
    local step, referenced = shell_repair.foreign_key(state, rules, part)
    local its_schema = part.refers_to.schema
    local as_written = (schema or its_schema ~= state.node.schema) and its_schema or nil
    if not seen[quote.qualified(its_schema, referenced)] and is_wanted(rules, rules:table(as_written, referenced)) then
      sync(dispatcher, rules, as_written, referenced, seen)
    end
    run_steps(dispatcher, source, state, { step })
  end
  state.shell = describe(dispatcher, source, state.node.schema, name, false)
  return state
end

---Makes a table's shell, or brings it up to date, as far as the role may.
---@param dispatcher moonshard.Dispatcher
---@param rules moonshard.Rules
---@param schema string|nil
---@param name string
---@return boolean present the default source has the table, as a shell or as a node
function shells.ensure(dispatcher, rules, schema, name)
  if not is_wanted(rules, rules:table(schema, name)) then return true end
  return sync(dispatcher, rules, schema, name, {}).shell.is_shell == true
end

local function has_part(description, name)
  for _, part in ipairs(description.parts) do
    if part.kind ~= "column" and part.name == name then return true end
  end
  return false
end

local function creation(dispatcher, rules, plan, state)
  local name = quote.qualified(plan.creates.schema, plan.creates.name)
  local is_free = not state.node.schema and (state.shell.is_shell or not state.shell.schema)
  local home = is_free and guards_home(dispatcher, rules.default_source)
  if not home then return nil end
  -- A shell outlives nodes that were dropped without the engine.
  return shell_sql.on_shell(name, "DROP TABLE " .. name) .. shell_sql.execute(plan.shell.head)
    .. shell_sql.guard(name, home)
end

local function join_nodes(route, source, head, entries)
  for _, unit in ipairs(route.units) do
    if unit.source == source and unit.sql:sub(1, #head) == head then
      unit.sql = ("%s %s, %s"):format(head, entries, unit.sql:sub(#head + 1))
    end
  end
end

---The shells' share of a DDL statement. It runs before the nodes' units, in their transaction.
---@class moonshard.ShellUnit: moonshard.SourceSql
---@field can_prepare boolean

---Brings the shells that a DDL statement names up to date, before it runs.
---@param route moonshard.Route
---@return moonshard.ShellUnit? unit nil if it has no shell to run on
function shells.before_ddl(route)
  local plan, session = route.plan --[[@as moonshard.DdlPlan]], assert(route.call.session)
  local dispatcher, rules, wanted = session.dispatcher, session.generation.rules, plan.shell
  if not (wanted and wanted.head) then return nil end
  local states, entries, prepares = {}, {}, true
  for _, item in ipairs(plan.items) do
    states[item] = is_wanted(rules, item.table) and sync(dispatcher, rules, item.schema, item.name, {}) or nil
    prepares = prepares and (not states[item] or can_prepare(states[item]))
  end
  for _, subject in ipairs(wanted.subjects) do
    local shell = states[subject.item].shell
    if shell.is_shell and (not subject.index or has_part(shell, subject.index)) then
      entries[#entries + 1] = subject.sql or ""
    end
  end
  local step
  if plan.creates then
    step = creation(dispatcher, rules, plan, states[plan.creates])
  elseif entries[1] and wanted.joins_nodes then
    join_nodes(route, rules.default_source, wanted.head, table.concat(entries, ", "))
  elseif entries[1] then
    step = shell_sql.execute(("%s %s %s"):format(wanted.head, table.concat(entries, ", "), wanted.tail or ""))
  end
  return step and { source = rules.default_source, sql = shell_sql.mirror(step), can_prepare = prepares }
end

---Copies the outcome of a DDL statement whose text could not run on the shells, such as CREATE INDEX CONCURRENTLY.
---@param route moonshard.Route
function shells.after_ddl(route)
  local wanted, session = (route.plan --[[@as moonshard.DdlPlan]]).shell, assert(route.call.session)
  for _, subject in ipairs(wanted and not wanted.head and wanted.subjects or {}) do
    shells.ensure(session.dispatcher, session.generation.rules, subject.item.schema, subject.item.name)
  end
end

return shells
