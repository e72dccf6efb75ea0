-- An engine: one rules file, with its pools, catalog and plans.
local Session = require "moonshard.session"
local config = require "moonshard.config"
local block = require "moonshard.session.block"
local dispatchers = require "moonshard.exec.dispatcher"
local errors = require "moonshard.util.errors"
local executions = require "moonshard.route.execution"
local generation = require "moonshard.generation"
local meters = require "moonshard.metrics.meter"
local pack = require "moonshard.util.pack"
local paths = require "moonshard.config.paths"
local point_read = require "moonshard.exec.point_read"
local previews = require "moonshard.exec.preview"
local prometheus = require "moonshard.metrics.prometheus"
local quick = require "moonshard.route.quick"
local repeated_scatter = require "moonshard.session.repeated_scatter"
local result = require "moonshard.pg.result"
local router = require "moonshard.route.router"
local switchover = require "moonshard.session.switchover"
local tenants = require "moonshard.admin.tenants"
local value_options = require "moonshard.values.options"
local worker_ids = require "moonshard.util.worker_ids"

---@class moonshard.Options: moonshard.ValueOptions
---@field metrics_dict? string the `lua_shared_dict` through which nginx workers add up their metrics
---@field log? fun(line: string) takes the slow-statement log
---@field on_notice? fun(notice: moonshard.ServerNotice) takes the servers' notices

---@class moonshard.Engine
---@field current moonshard.Generation internal, like the fields below
---@field rules moonshard.Rules
---@field pools moonshard.Pools
---@field schema_cache moonshard.SchemaCache
---@field options moonshard.Options
---@field private path string
---@field private closed? boolean
---@field private offline fun(): moonshard.Catalog
local Engine = {}
Engine.__index = Engine

local LEFT_OPEN = "engine:query cannot leave a transaction open, so it was rolled back: "
  .. "use engine:transaction or engine:session"

local function adopt(engine, current)
  engine.current, engine.rules, engine.pools = current, current.rules, current.pools
  engine.schema_cache, engine.offline = current.schema_cache, current.offline
  local pair = current.switchover
  if not pair then return end
  function pair.on_change(in_force)
    if engine.current.switchover == pair then adopt(engine, in_force) end
    if pair.new.pools.records == pair.new.records or pair.new.pools.records == pair.old.records then
      pair.new.pools.records = in_force.records
    end
  end
end

-- Stops the leases of a generation and its partner, but for those that go on in the next.
local function stop_leases(current, successor)
  local is_kept, kept = {}, successor and generation.with_partner(successor) or {}
  for _, each in ipairs(kept) do is_kept[each.worker_leases] = true end
  for _, each in ipairs(generation.with_partner(current)) do
    if not is_kept[each.worker_leases] then each.worker_leases:stop() end
    is_kept[each.worker_leases] = true
  end
end

---Internal: use `moonshard.load`.
---@param rules moonshard.Rules
---@param host moonshard.Host
---@param options moonshard.Options
---@return moonshard.Engine
function Engine.new(rules, host, options)
  local meter = meters.new()
  meter.shared_metrics = host.shared_metrics and host.shared_metrics(meter, options.metrics_dict) or false
  local engine = setmetatable({ options = options, path = paths.beside("", rules.path) }, Engine)
  adopt(engine, generation.new(rules, host, options, meter))
  return engine
end

---Internal: if the rules have previous ones, asks the databases which are in force, and takes those up. Until then,
---`rules` are the new ones. Statements do this by themselves. It raises if no data source can be reached.
function Engine:follow_record()
  local pair = self.current.switchover
  if pair then switchover.settle(pair, dispatchers.new(self.pools)) end
end

local function preview(engine, sql, params)
  local ok, answer = pcall(previews.route, executions.new { text = sql, params = params },
    engine.schema_cache.previews, engine.offline)
  if ok then return answer end
  return errors.report(answer)
end

-- As for the router's slow half: no trace is to follow a cache miss.
jit.off(preview)

---Routes and rewrites a statement. It never opens a connection.
---@param sql string
---@param ... any the values of `$1`, `$2`, ...
---@return moonshard.Route? plan with `units`, `tier` and `reason`
---@return string? message
---@return string? sqlstate
function Engine:plan(sql, ...)
  if type(sql) ~= "string" then error("the statement must be a string", 2) end
  local params, store = pack(...), self.schema_cache.previews
  local node, text, plan = quick.find(store, sql, params)
  if node and plan then return (router.packed(node.source, text, params, plan.untyped)) end
  local route, message, sqlstate = preview(self, sql, params)
  if route then return route end
  return nil, message, sqlstate
end

---@param options? moonshard.ValueOptions in place of the engine's
---@return moonshard.Session
function Engine:session(options)
  local session = Session.new(self)
  session.is_shared = true
  if options ~= nil then session.options = value_options.of_session(self.options, options) end
  return session
end

---Sets how the values of a type are read, in columns and in decoded arrays.
---@param type_name string such as "numeric" or "public.mood"
---@param decoder? fun(text: string): any nil for the usual way
function Engine:set_decoder(type_name, decoder)
  value_options.add_decoders(self.options, { [type_name or false] = decoder or false }, 2)
end

---Runs a statement in a session of its own.
---@param sql string
---@param ... any
---@return table? rows
---@return string? message
---@return string? sqlstate
function Engine:query(sql, ...)
  if type(sql) ~= "string" then error("the statement must be a string", 2) end
  if not repeated_scatter.find(self.current, sql) then
    local found, failure = point_read.try(self.current, sql, pack(...))
    if found then return found end
    if failure then return errors.report(failure) end
  end
  local session = Session.new(self)
  local rows, message, sqlstate = session:query(sql, ...)
  local left_open = session.block
  session:close()
  if not rows then return nil, message, sqlstate end
  if left_open then return nil, LEFT_OPEN, errors.sqlstate.refused end
  return rows
end

---Runs `COPY ... TO STDOUT` in a session of its own.
---@param sql string
---@param sink file*|fun(chunk: string): any, any gets whole rows; it returns nil and a message to fail
---@param on_start? fun(format: { binary: boolean, columns: integer }) called once, before any data
---@return { affected_rows: integer }? outcome
---@return string? message
---@return string? sqlstate
function Engine:copy_to(sql, sink, on_start)
  local session = Session.new(self)
  local outcome, message, sqlstate = session:copy_to(sql, sink, on_start)
  session:close()
  return outcome, message, sqlstate
end

---As `session:copy_from`, in a session of its own.
---@param sql string
---@param source moonshard.CopySource
---@param on_start? fun(format: { binary: boolean, columns: integer })
---@return { affected_rows: integer }? result
---@return string? message
---@return string? sqlstate
function Engine:copy_from(sql, source, on_start)
  local session = Session.new(self)
  local answer, message, sqlstate = session:copy_from(sql, source, on_start)
  session:close()
  if answer then return answer end
  return nil, message, sqlstate
end

local ISOLATION_LEVELS = {
  ["read uncommitted"] = true, ["read committed"] = true, ["repeatable read"] = true, serializable = true,
}
local FLAGS = { read_only = { "READ ONLY", "READ WRITE" }, deferrable = { "DEFERRABLE", "NOT DEFERRABLE" } }

local function begin_sql(options)
  local sql = "BEGIN"
  for name in pairs(options) do
    if name ~= "isolation" and not FLAGS[name] then error(("there is no option %q"):format(tostring(name)), 3) end
  end
  if options.isolation then
    local level = tostring(options.isolation):lower()
    if not ISOLATION_LEVELS[level] then error(("there is no isolation level %q"):format(level), 3) end
    sql = sql .. " ISOLATION LEVEL " .. level
  end
  for _, name in ipairs { "read_only", "deferrable" } do
    if options[name] ~= nil then sql = sql .. " " .. FLAGS[name][options[name] and 1 or 2] end
  end
  return sql
end

local function close(session)
  session:close()
  block.unwatch(session)
end

local function conclude(session, ok, ...)
  local first, message, sqlstate = ...
  local cause = session.block and session.dispatcher.transaction.failed and session.failure
  if not ok then
    close(session)
    -- `assert(session:query(...))` raises the bare message, perhaps behind a position.
    local last = session.failure
    if errors.is(last) and type(first) == "string" and first:sub(-#last.message) == last.message then first = last end
    return errors.report(first)
  end
  if not first and message ~= nil then
    close(session)
    return nil, message, sqlstate or errors.is(cause) and cause.sqlstate or nil
  end
  local committed = false
  if not cause then committed, message, sqlstate = session:query("COMMIT") end
  close(session)
  if cause then return errors.report(cause) end
  if not committed then return nil, message, sqlstate end
  if first == nil and select("#", ...) <= 1 then return true end
  return ...
end

---Calls `fn` in a transaction. It is rolled back if `fn` raises, returns nil or false with a message, or leaves it
---aborted by a failed statement. An error that is not a statement's is raised again.
---@param fn fun(session: moonshard.Session): ...
---@param options? { isolation?: string, read_only?: boolean, deferrable?: boolean }
---@return any ... what `fn` returns (true for nothing), or nil, message, sqlstate
function Engine:transaction(fn, options)
  if type(fn) ~= "function" then error("the transaction must be a function", 2) end
  local session = self:session()
  session.thread = coroutine.running()
  if options then
    assert(session:query(begin_sql(options)))
  else
    -- A plain BEGIN has nothing to parse or to send.
    block.open(session)
    session.generation.meter:routed("session", false)
  end
  return conclude(session, pcall(fn, session))
end

---Makes a key as an INSERT into the table would.
---@param name string a logical table with a key generator
---@return number|string|nil key in the form in which it is read back
---@return string? message
---@return string? sqlstate
function Engine:next_key(name)
  local is_known, failure = errors.try(self.follow_record, self)
  if not is_known then return errors.report(failure) end
  local key = self.rules:table(nil, name).key
  if not key then error(("the table %s has no key generator"):format(name), 2) end
  local ok, made = pcall(worker_ids.with, self.current.worker_leases, key.generator.next)
  if ok then return result.keys({ made }, self.options)[1] end
  return errors.report(made)
end

---Ends the prepared transactions that interrupted commits left behind, and deletes spent decision rows.
---A data source that fails is listed in the report, and the others are still served.
---@return moonshard.RecoveryReport? report
---@return string? message
---@return string? sqlstate
function Engine:recover()
  local ok, report = pcall(self.pools.recovery.run, self.pools.recovery)
  if ok then return report end
  return errors.report(report)
end

local function change_tenant(engine, directory, key, value, options)
  if type(directory) ~= "string" then error("the directory's name must be a string", 3) end
  if type(key) ~= "string" then error("the tenant's key must be a string", 3) end
  return pcall(tenants.change, engine, directory, key, value, options and options.wait)
end

---Moves a tenant's rows and changes its entry in a directory, in one transaction.
---@param directory string the name of its table
---@param key string
---@param target string the entry's new value
---@param options? { wait?: number } how many seconds to wait for open transactions
---@return integer? rows that were moved
---@return string? message
---@return string? sqlstate
function Engine:move_tenant(directory, key, target, options)
  if type(target) ~= "string" then error("the target must be a string", 2) end
  local ok, count = change_tenant(self, directory, key, target, options)
  if ok then return count end
  return errors.report(count)
end

---Deletes the entry of a tenant that has no rows.
---@param directory string the name of its table
---@param key string
---@param options? { wait?: number }
---@return true? removed
---@return string? message
---@return string? sqlstate
function Engine:remove_tenant(directory, key, options)
  local ok, failure = change_tenant(self, directory, key, nil, options)
  if ok then return true end
  return errors.report(failure)
end

local function next_generation(engine, path)
  if engine.closed then errors.raise("wrong_state", "the engine is closed") end
  local old = engine.current
  return generation.new(config.load(path), old.pools.host, old.options, old.meter, old)
end

---Reads the rules again, for the statements that start from now on. If they are faulty, the old ones stay.
---@param path? string another rules file, which later reloads then read too
---@return true? reloaded
---@return string? message
---@return string? sqlstate
function Engine:reload(path)
  if path ~= nil and type(path) ~= "string" then error("the path of the rules file must be a string", 2) end
  local ok, new = pcall(next_generation, self, path or self.path)
  if not ok then return errors.report(new) end
  local old_pools = self.pools
  stop_leases(self.current, new)
  self.path = paths.beside("", new.rules.path)
  adopt(self, new)
  if new.pools ~= old_pools then old_pools:retire() end
  return true
end

---@return string text in Prometheus's format
function Engine:metrics()
  return prometheus.text(self.current.meter:read())
end

---Closes the idle connections, and stops recovery.
function Engine:close()
  self.closed = true
  stop_leases(self.current)
  self.pools:close()
end

return Engine
