-- Decides which reads a replica may serve, which replica that is, and what follows when it fails.
local errors = require "moonshard.util.errors"
local health = require "moonshard.pg.health"
local isolation = require "moonshard.txn.isolation"
local own_writes = require "moonshard.exec.own_writes"
local read_set = require "moonshard.exec.read_set"
local registry = require "moonshard.registry"

local replicas = {}

local SYSTEM_SCHEMAS = { pg_catalog = true, information_schema = true }
-- The server has gone, is going, or will not let the engine in.
local DOWN = { "^08", "^28", "^3D000", "^53300", "^57P0" }
-- Out of resources, too complex, or timed out. Trying again would only move that load to the primary.
local FINAL = { "^53", "^54", "^57014" }

---@class moonshard.ReplicaSet
---@field primary moonshard.Pool
---@field names string[]
---@field named table<string, moonshard.Pool>
---@field choose fun(available: string[]): string?

---Which server of each replica group serves one try of one statement.
---@class moonshard.Members
---@field pool_of table<string, moonshard.Pool> by group
---@field avoided? table<string, true> replicas that have failed this statement
---@field session moonshard.Session whose writes the server must have

---@param group moonshard.Group
---@param primary moonshard.Pool
---@param open fun(source: moonshard.Source): moonshard.Pool
---@return moonshard.ReplicaSet
function replicas.new_set(group, primary, open)
  local names, named, balancer = {}, {}, group.balancer
  for i, source in ipairs(group.replicas) do
    names[i], named[source.name] = source.name, source.name == group.primary and primary or open(source)
  end
  local choose = registry.instantiate(balancer.plugin, balancer.props, { unpack(names) }).choose
  return { primary = primary, names = names, named = named, choose = choose }
end

---@param route moonshard.Route
---@return boolean
function replicas.may_serve(route)
  local plan, call = route.plan, route.call
  local dispatcher = call.session.dispatcher
  if plan.kind ~= "read" or plan.locks or plan.may_write or dispatcher.transaction then return false end
  if call.hint and call.hint.primary then return false end
  -- A standby cannot be serializable.
  if isolation.level(dispatcher.pools, dispatcher.settings.modes) == "serializable" then return false end
  for i = 1, plan.uses and #plan.uses or 0 do
    if SYSTEM_SCHEMAS[plan.uses[i].relation.schema] then return false end
  end
  -- Each replica lags by its own amount, so two of them can show one half of a transaction without the other.
  return not (route.distributed and dispatcher.pools.consistent_reads
    and read_set.of(call, route.distributed, plan).sources[2])
end

local function available_in(set, avoided, now)
  local available = {}
  for _, name in ipairs(set.names) do
    if not (avoided and avoided[name] or health.is_avoided(set.named[name].source, now)) then
      available[#available + 1] = name
    end
  end
  return available
end

local function choose(set, avoided)
  local available = available_in(set, avoided, set.primary.host.now())
  return available[1] and set.named[set.choose(available)] or set.primary
end

---Chooses once for each group, so that all the steps of a statement read the same server.
---@param members moonshard.Members
---@param set moonshard.ReplicaSet
---@param group string
---@return moonshard.Pool
function replicas.pool(members, set, group)
  if members.pool_of[group] then return members.pool_of[group] end
  -- Noted first, so that `after_failure` knows the replica if it fails to answer.
  local pool = choose(set, members.avoided)
  members.pool_of[group] = pool
  if pool ~= set.primary and not own_writes.are_on(members.session, group, pool.source.name) then
    members.pool_of[group] = set.primary
  end
  return members.pool_of[group]
end

local function is_among(sqlstate, patterns)
  for _, pattern in ipairs(patterns) do
    if sqlstate:find(pattern) then return true end
  end
  return false
end

local function replica_named(members, name)
  for group, pool in pairs(members.pool_of) do
    if pool.source.name == name and name ~= group then return pool end
  end
end

---Says where a failed read goes next. If the replica is down, to another replica. Most other failures could be
---caused by replication lag or a recovery conflict, so the read then goes to the primaries.
---@param members moonshard.Members
---@param failure any
---@return table<string, true>|"all"|nil avoided nil when the failure stands
function replicas.after_failure(members, failure)
  local pool = errors.is(failure) and replica_named(members, failure.source)
  if not pool then return nil end
  if not is_among(failure.sqlstate, DOWN) then return not is_among(failure.sqlstate, FINAL) and "all" or nil end
  local now, avoided = pool.host.now(), members.avoided or {}
  if not health.is_avoided(pool.source, now) then health.note_failure(pool.source, now, false) end
  avoided[pool.source.name] = true
  return avoided
end

return replicas
