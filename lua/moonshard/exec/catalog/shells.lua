-- Keeps the shell tables: empty tables under the logical names on the default source, from which PostgreSQL itself
-- answers questions about the schema. A session's DDL runs on them too, in the same transaction.
local any = require("moonshard.util.collections").any
local ask = require "moonshard.exec.ask"
local is_wanted = require("moonshard.topology.shell").is_wanted
local quote = require "moonshard.sql.quote"
local shell_sql = require "moonshard.exec.catalog.shell_sql"
local shell_sync = require "moonshard.exec.catalog.shell_sync"

local shells = {}

---Call in a transaction, after it has changed shells with `writes` unset.
---@param dispatcher moonshard.Dispatcher
---@param source string
---@param can_prepare boolean
function shells.note_change(dispatcher, source, can_prepare)
  local branch = assert(dispatcher.transaction).branch_on[source]
  -- Work on one other source must not come to need two-phase commit where that is turned off.
  if can_prepare then branch.wrote = true else branch.changed_shells = true end
end

---@return moonshard.ShellAccess
local function through(dispatcher, rules)
  local access = { pools = dispatcher.pools, rules = rules }
  function access.read(source, sql, params) return ask.rows(dispatcher, source, sql, params) end
  function access.change(sql, can_prepare)
    dispatcher:atomically(function()
      dispatcher:run { { source = rules.default_source, sql = sql } }
      shells.note_change(dispatcher, rules.default_source, can_prepare)
    end)
  end
  return access
end

---Makes a table's shell, or brings it up to date, as far as the role may.
---@param dispatcher moonshard.Dispatcher
---@param rules moonshard.Rules
---@param schema string|nil
---@param name string
---@return boolean present the default source has the table, as a shell or as a node
function shells.ensure(dispatcher, rules, schema, name)
  if not is_wanted(rules, rules:table(schema, name)) then return true end
  return shell_sync.run(through(dispatcher, rules), schema, name).shell.is_shell == true
end

local function has_part(description, name)
  return any(description.parts, function(part) return part.kind ~= "column" and part.name == name end)
end

local function creation(access, plan, state)
  local name = quote.qualified(plan.creates.schema, plan.creates.name)
  local is_free = not state.node.schema and (state.shell.is_shell or not state.shell.schema)
  local home = is_free and shell_sync.guards_home(access)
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
  local access, states, entries, prepares = through(dispatcher, rules), {}, {}, true
  for _, item in ipairs(plan.items) do
    states[item] = is_wanted(rules, item.table) and shell_sync.run(access, item.schema, item.name) or nil
    prepares = prepares and (not states[item] or states[item].can_prepare)
  end
  for _, subject in ipairs(wanted.subjects) do
    local shell = states[subject.item].shell
    if shell.is_shell and (not subject.index or has_part(shell, subject.index)) then
      entries[#entries + 1] = subject.sql or ""
    end
  end
  local step
  if plan.creates then
    step = creation(access, plan, states[plan.creates])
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
