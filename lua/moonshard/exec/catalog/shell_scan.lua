-- Gives a shell to every table that lacks one, such as those that were made before there were shells.
-- It works outside the session's transaction, which may be read-only. Whatever it cannot do now, it leaves for the
-- next scan, so that a query of the catalog never fails because of it.
local errors = require "moonshard.util.errors"
local physical = require "moonshard.topology.physical"
local shell = require "moonshard.topology.shell"
local shell_sql = require "moonshard.exec.catalog.shell_sql"
local shell_sync = require "moonshard.exec.catalog.shell_sync"
local side_connections = require "moonshard.exec.side_connections"

local shell_scan = {}

-- The session's own transaction may hold the lock that the scan waits for, so the scan soon gives up.
local LOCK_SECONDS = 0.2

local function briefly(control, method, sql, params)
  control.lock_seconds = LOCK_SECONDS
  return control[method](control, sql, params).rows
end

---@return moonshard.ShellAccess
local function through(controls, rules)
  return {
    pools = controls.pools, rules = rules,
    read = function(source, sql, params) return controls:on_source_briefly(source, briefly, "read", sql, params) end,
    change = function(sql) controls:on_source_briefly(rules.default_source, briefly, "query", sql) end,
  }
end

local function if_possible(fn, ...)
  local ok, answer = errors.try(fn, ...)
  return ok and answer or nil
end

-- The data sources whose tables must be listed: those with a node that a shell would be copied from.
local function sources_to_list(rules)
  local sources, own_schema = {}, rules.source_named[rules.default_source].options.currentSchema
  for _, logical in ipairs(rules.tables) do
    if shell.is_wanted(rules, logical) then sources[shell.model(rules, logical).source] = true end
  end
  for _, source in pairs(rules.homes) do
    if source ~= rules.default_source then sources[source] = true end
  end
  -- Where the default schemas differ, only a session can tell which of them a name means.
  for source in pairs(sources) do
    if rules.source_named[source].options.currentSchema ~= own_schema then sources[source] = nil end
  end
  return sources
end

local function scan(access, sources)
  local rules, at_home, summaries = access.rules, access.read(access.rules.default_source, shell_sql.list), {}
  for _, row in ipairs(at_home) do summaries[row[1] .. "\0" .. row[2]] = row[3] == "t" and row[4] end
  for source in pairs(sources) do
    local rows = source == rules.default_source and at_home or if_possible(access.read, source, shell_sql.list)
    for _, row in ipairs(rows or {}) do
      local schema, name = row[1], row[2]
      local logical = physical.owner(rules, schema, name) or rules:table(schema, name)
      local model, summary = shell.model(rules, logical), summaries[schema .. "\0" .. logical.name]
      local is_model = model.source == source and model.table == name and shell.is_wanted(rules, logical)
      if is_model and summary ~= false and summary ~= row[4] then
        if not shell_sync.guards_home(access) then return end
        if_possible(shell_sync.run, access, schema, logical.name)
      end
    end
  end
end

---@param dispatcher moonshard.Dispatcher
---@param rules moonshard.Rules
function shell_scan.run(dispatcher, rules)
  local sources = sources_to_list(rules)
  if not next(sources) then return end
  local controls = side_connections.new(dispatcher.pools, dispatcher)
  controls:run(if_possible, scan, through(controls, rules), sources)
end

return shell_scan
