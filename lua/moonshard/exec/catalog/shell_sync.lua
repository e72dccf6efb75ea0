-- Compares one shell table with a node, and copies from the node what is missing or out of date.
local control_connection = require "moonshard.pg.control_connection"
local errors = require "moonshard.util.errors"
local json = require "cjson"
local metadata = require "moonshard.pg.metadata"
local physical = require "moonshard.topology.physical"
local quote = require "moonshard.sql.quote"
local shell = require "moonshard.topology.shell"
local shell_repair = require "moonshard.exec.catalog.shell_repair"
local shell_sql = require "moonshard.exec.catalog.shell_sql"

local shell_sync = {}

---A way to the data sources: a session's own connections, or control connections.
---@class moonshard.ShellAccess
---@field pools moonshard.Pools
---@field rules moonshard.Rules
---@field read fun(source: string, sql: string, params?: any[]): any[][]
---@field change fun(sql: string, can_prepare: boolean) runs it on the default source

---@return moonshard.TableDescription
local function describe(access, source, schema, name, with_sql)
  return json.decode(access.read(source, shell_sql.describe, { quote.qualified(schema, name), with_sql })[1][1])
end

---@return moonshard.ShellState
local function look(access, schema, name, with_sql)
  local home, model = access.rules.default_source, shell.model(access.rules, access.rules:table(schema, name))
  local node = describe(access, model.source, schema, model.table, with_sql)
  -- Each data source may have a default schema of its own, given by `currentSchema` in its URL.
  local its_schema = schema or node.schema ~= node.current_schema and node.schema or nil
  local found = describe(access, home, its_schema, name, false)
  return {
    name = name, schema = found.schema or its_schema or found.current_schema, node_name = model.table, node = node,
    shell = found, can_prepare = node.can_prepare and found.can_prepare,
  }
end

---Finds or makes the functions that guard shells.
---@param access moonshard.ShellAccess
---@return string? schema nil if this role cannot make them
function shell_sync.guards_home(access)
  local source, pools, guards = access.rules.default_source, access.pools, shell_sql.GUARDS
  local location = metadata.location(guards, access.read(source, metadata.locate_sql(guards))[1])
  if location.oid then return location.schema end
  local made = errors.if_allowed(control_connection.run, pools.named[source].source, pools.host, metadata.create,
    guards)
  return made and made.schema
end

local function needs_repair(state)
  return state.node.is_table and (state.shell.is_shell or not state.shell.schema) and shell_repair.is_needed(state)
end

---@param access moonshard.ShellAccess
---@param schema string|nil
---@param name string of a logical table that `shell.is_wanted`
---@param seen? table<string, true> the tables done so far, since foreign keys may form a circle
---@return moonshard.ShellState state afterwards
function shell_sync.run(access, schema, name, seen)
  local rules, state = access.rules, look(access, schema, name, false)
  local home = needs_repair(state) and shell_sync.guards_home(access)
  if not home then return state end
  -- This look waits for any DDL that was running on the node, and may have caused the difference.
  state = look(access, schema, name, true)
  if not needs_repair(state) then return state end
  local steps, foreign_keys = shell_repair.steps(state, home)
  access.change(shell_sql.repair(steps), state.can_prepare)
  seen = seen or {}
  seen[quote.qualified(state.node.schema, name)] = true
  for _, part in ipairs(foreign_keys) do
    local target = assert(part.refers_to)
    local its_schema = (schema or target.schema ~= state.node.schema) and target.schema or nil
    local logical = physical.owner(rules, its_schema, target.name) or rules:table(its_schema, target.name)
    if not seen[quote.qualified(target.schema, logical.name)] and shell.is_wanted(rules, logical) then
      shell_sync.run(access, its_schema, logical.name, seen)
    end
    local step = shell_repair.foreign_key(state, part, quote.qualified(its_schema or state.schema, logical.name))
    access.change(shell_sql.repair { step }, state.can_prepare)
  end
  state.shell = describe(access, rules.default_source, state.schema, name, false)
  return state
end

return shell_sync
