-- An engine's connection pools, one for each data source.
local common_settings = require "moonshard.exec.common_settings"
local control_connection = require "moonshard.pg.control_connection"
local in_doubt = require "moonshard.txn.in_doubt"
local isolation = require "moonshard.txn.isolation"
local deadlocks = require "moonshard.txn.deadlocks"
local pool = require "moonshard.pg.pool"
local recovery = require "moonshard.txn.recovery"
local replicas = require "moonshard.exec.replicas"
local stream = require "moonshard.exec.stream"

local pools = {}

local PGBOUNCER_LOCK_TIMEOUT = 10000
local READ_SESSION = "SELECT pg_catalog.current_setting('default_transaction_isolation'), pg_catalog.pg_backend_pid()"

---@class moonshard.Pools
---@field host moonshard.Host
---@field named table<string, moonshard.Pool>
---@field replica_sets table<string, moonshard.ReplicaSet>|false by group
---@field streams moonshard.Stream[] those that hold a connection
---@field strict_defaults table<string, string> by source, a default isolation level above READ COMMITTED
---@field source_count integer not counting replicas
---@field consistent_reads boolean reads of several nodes see each transaction whole or not at all
---@field lacks_gate? boolean the role may not make a commit gate, and `consistent_reads` is off
---@field best_effort boolean several writers commit without two-phase commit
---@field recovery moonshard.Recovery
---@field meter? moonshard.Meter
---@field records? moonshard.RecordGuard compares placement records with the newest rules
---@field used boolean a pool has been asked for, so commit recovery has started
---@field abandoned moonshard.Dispatcher[] of sessions that were garbage collected with a transaction open
---@field lock_timeout integer milliseconds, for transactions that span sources
---@field deadlocks moonshard.DeadlockDetector
local Pools = {}
Pools.__index = Pools

-- The deadlock detector cannot tell whose backends wait behind PgBouncer, so there a timeout must end a deadlock.
local function lock_timeout_of(rules)
  if rules.limits and rules.limits.lock_timeout then return rules.limits.lock_timeout end
  for _, source in ipairs(rules.all_sources or rules.sources) do
    if source.pgbouncer then return PGBOUNCER_LOCK_TIMEOUT end
  end
  return 0
end

local function read_default_isolation(control)
  local row = control:read(READ_SESSION).rows[1]
  control.connection:note_backend(row[2])
  return row[1]
end

---Opens nothing. During a resharding, the pools serve the data sources of both rules files.
---@param rules { sources: moonshard.Source[], [string]: any } rules, of which only the sources are required
---@param host moonshard.Host
---@param meter? moonshard.Meter
---@return moonshard.Pools
function pools.new(rules, host, meter)
  local commit, sources = rules.commit or {}, rules.all_sources or rules.sources
  local self = setmetatable({
    host = host, named = {}, streams = {}, best_effort = commit.best_effort or false, used = false,
    recovery = recovery.new(sources, host, commit.recovery_interval),
    strict_defaults = {}, source_count = #sources,
    consistent_reads = not rules.limits or rules.limits.consistent_reads ~= false,
    abandoned = {}, replica_sets = false, lock_timeout = lock_timeout_of(rules),
  }, Pools)
  if meter then self.meter, self.recovery.totals, meter.pools[self] = meter, meter.recovery, true end
  local events = { reclaim = function() self:reclaim() end, interrupted = function() self.recovery:hasten() end }
  local common = common_settings.new({ sources = sources, default_source = (rules.previous or rules).default_source },
    host)
  events.connect = common and function(source, lease) return common:connect(source, lease) end
  self.deadlocks = deadlocks.new(self, sources)
  function events.stalled(is_new) self.deadlocks:wake(is_new) end
  function events.slow(connection)
    -- A session with one connection is only a backend, and needs no marks. If it is in a cycle, so is one with several.
    local user = connection.channel.user_deadline
    if user and user.connections > 1 then self.deadlocks:wake() end
  end
  function events.opened(connection)
    local level = connection.default_isolation
      or control_connection.borrow(connection, connection.channel.user_deadline, read_default_isolation)
    isolation.note_default(self, connection.source.name, level)
    if self.records then self.records:inspect(connection) end
    in_doubt.resolve(self.recovery, connection)
  end
  local function open(source)
    self.named[source.name] = pool.new(source, host, events)
    return self.named[source.name]
  end
  for _, source in ipairs(sources) do
    local primary = open(source)
    if source.group then
      self.replica_sets = self.replica_sets or {}
      self.replica_sets[source.name] = replicas.new_set(source.group, primary, open)
    end
  end
  return self
end

---@param source string
---@param members? moonshard.Members lets a replica serve in place of the primary
---@return moonshard.Pool
function Pools:of(source, members)
  -- nginx's master process has no sockets. If a call there set `used`, its workers would never start recovery.
  if not self.used and not (self.host.obstacle and self.host.obstacle()) then
    self.used = true
    self.recovery:start()
  end
  local set = members and self.replica_sets[source]
  if members and set then return replicas.pool(members, set, source) end
  return self.named[source] or error(("there is no data source %q"):format(tostring(source)))
end

---Takes back the connections of sessions and streams that nobody will use again.
function Pools:reclaim()
  while self.abandoned[1] do table.remove(self.abandoned):close() end
  stream.reclaim(self)
end

---Still serves the work that has begun, but keeps no connection for later.
function Pools:retire()
  self.recovery:stop()
  self:reclaim()
  for _, each in pairs(self.named) do each:retire() end
end

function Pools:close()
  self.deadlocks:stop()
  self.recovery:stop()
  self:reclaim()
  for _, each in pairs(self.named) do each:close() end
end

return pools
