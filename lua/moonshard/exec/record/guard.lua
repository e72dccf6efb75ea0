-- Keeps statements off a table whose rule does not match what the databases remember.
-- A table is compared when the planner looks it up, and again when a source has another record than was compared.
-- The records' versions are read on each new connection, and before a statement once they are no longer trusted.
local approvals = require "moonshard.exec.record.approvals"
local compare = require "moonshard.exec.record.compare"
local control_pool = require "moonshard.pg.control_pool"
local errors = require "moonshard.util.errors"
local health = require "moonshard.pg.health"
local is_lock_timeout = require("moonshard.exec.locks.attempt").is_lock_timeout
local names = require "moonshard.topology.names"
local notices = require "moonshard.exec.locks.notices"
local quote = require "moonshard.sql.quote"
local replica = require "moonshard.exec.record.replica"
local reshard_store = require "moonshard.exec.record.reshard_store"
local reshard_watch = require "moonshard.exec.record.reshard_watch"
local side_connections = require "moonshard.exec.side_connections"
local store = require "moonshard.exec.record.store"
local trust = require "moonshard.exec.trust"

local guard = {}

local LOCKED_ATTEMPTS = 3
-- pg_relation_size waits for an ACCESS SHARE lock, and releases it at once.
local AWAIT_TABLE = "SELECT pg_catalog.pg_relation_size(pg_catalog.to_regclass(name)) "
  .. "FROM pg_catalog.unnest($1::pg_catalog.text[]) name"

---@class moonshard.RecordGuard
---@field rules moonshard.Rules
---@field pools moonshard.Pools
---@field schema_cache moonshard.SchemaCache
---@field is_dry_run? boolean it writes nothing, and leaves the pools alone
---@field reviewed_at table<string, number> when each source's versions were last read
---@field looks table<string, { at: number, server_time: number? }> by source: the last review that succeeded
---@field notices table<string, moonshard.SeenNotice> by table: DDL that was waiting for its locks at the last review
---@field refusals table<string, any> why an approval was withdrawn, until there is a new one
---@field versions table<string, table<string, integer>> by table and source: the last record of these rules
---@field approvals table<string, moonshard.Approval>
---@field private follows_default? boolean a statement has relied on the default source, with no table to compare
---@field watch moonshard.ReshardWatch
---@field primaries table<string, moonshard.Database> as last seen, by source
local Guard = {}
Guard.__index = Guard

---@param rules moonshard.Rules
---@param pools moonshard.Pools
---@param schema_cache moonshard.SchemaCache is forgotten when an approval is withdrawn
---@return moonshard.RecordGuard
function guard.new(rules, pools, schema_cache)
  local self = setmetatable({
    rules = rules, pools = pools, schema_cache = schema_cache, approvals = {}, primaries = {}, reviewed_at = {},
    refusals = {}, versions = {}, notices = {}, looks = {},
  }, Guard)
  self.watch = reshard_watch.new(rules, pools, function(source, reshardings)
    if self.primaries[source] then self.primaries[source].reshardings = reshardings end
    if pools.replica_sets then self:inspect_on_next_use(source) end
    if self.watch.switch then
      self:expire()
      schema_cache:forget()
    end
  end)
  return self
end

---Has each connection to the source or its replicas inspected when it is next taken from its pool.
---@param source string
function Guard:inspect_on_next_use(source)
  local pools = self.pools
  if self ~= pools.records then return end
  local function inspect(connection) return self:inspect(connection) end
  pools.named[source].inspect = pools.named[source].inspect or inspect
  local set = pools.replica_sets and pools.replica_sets[source]
  for _, pool in pairs(set and set.named or {}) do pool.inspect = pool.inspect or inspect end
end

-- Calls `fn(self, controls, ...)` as pcall would. `holds` says that the statement has a pooled connection in hand.
local function try_with(self, dispatcher, holds, fn, ...)
  local controls = self.is_dry_run and control_pool.new(self.pools, dispatcher.deadline, {})
    or side_connections.new(self.pools, dispatcher, holds)
  return pcall(controls.run, controls, fn, self, controls, ...)
end

local function try(self, dispatcher, fn, ...)
  return try_with(self, dispatcher, false, fn, ...)
end

-- A comparison waits only briefly for a table that DDL has locked. The statement must wait as it would on one server,
-- and does so on the session's own connection, where its timeouts and the deadlock detector apply.
local function await_table(dispatcher, logical, schema, source)
  local tables = {}
  for i, node in ipairs(logical.nodes_on[source]) do tables[i] = quote.qualified(schema, node.table) end
  dispatcher:run { { source = source, sql = AWAIT_TABLE, params = { tables } } }
end

---Raises 0A000 if statements must not use the table.
---@param dispatcher moonshard.Dispatcher
---@param logical moonshard.Table
---@param schema? string nil for each data source's own search path
---@return string key for `check_refusals`
function Guard:check(dispatcher, logical, schema)
  local key = names.key(schema, logical.name)
  local approval = self.approvals[key]
  if approval and trust.holds(approval.at, self.pools.host.now()) then return key end
  local ok, failure = try(self, dispatcher, approvals.approve, logical, schema)
  for _ = 2, LOCKED_ATTEMPTS do
    if ok or not (is_lock_timeout(failure) and logical.nodes_on[failure.source]) then break end
    await_table(dispatcher, logical, schema, failure.source)
    ok, failure = try(self, dispatcher, approvals.approve, logical, schema)
  end
  if ok then return key end
  if approval then self:withdraw(key, failure) end
  error(failure, 0)
end

local function may_miss_rows(approval)
  for _, state in pairs(approval.states) do
    if state.unlisted[1] then return true end
  end
  return approval.is_behind
end

---Compares a table again if another host's rules may put its rows in a node that ours lack, such as next month's.
---Call `check_refusals` afterwards.
---@param dispatcher moonshard.Dispatcher
---@param uses moonshard.TableUse[]
function Guard:look_for_missed_rows(dispatcher, uses)
  for _, use in ipairs(uses) do
    local key = use.relation.record_key
    local approval = key and self.approvals[key]
    if key and approval and may_miss_rows(approval) then
      local ok, failure = try(self, dispatcher, approvals.approve, approval.logical, approval.schema)
      if not ok then self:withdraw(key, failure) end
    end
  end
end

---Raises 0A000 if DROP TABLE would leave a part of the table behind.
---@param dispatcher moonshard.Dispatcher
---@param logical moonshard.Table
---@param schema? string
function Guard:check_drop(dispatcher, logical, schema)
  local ok, failure = try(self, dispatcher, function(_, controls)
    compare.check_coverage(approvals.comparison(self, controls, logical, schema))
  end)
  if not ok then error(failure, 0) end
end

---Has the next lookup of each table ask the databases, as after DDL.
function Guard:expire()
  for _, approval in pairs(self.approvals) do approval.at = -math.huge end
end

---@private
---@param key string
---@param failure any
function Guard:withdraw(key, failure)
  self.approvals[key], self.refusals[key] = nil, failure
  self.schema_cache:forget()
end

---Refuses a statement that was routed before one of its tables lost its approval.
---@param uses { relation: { record_key: string? } }[]
function Guard:check_refusals(uses)
  if not next(self.refusals) then return end
  for _, use in ipairs(uses) do
    local failure = self.refusals[use.relation.record_key or false]
    if failure then error(errors.is(failure) and errors.new(failure.sqlstate, failure.message) or failure, 0) end
  end
end

local function check_replica(self, connection, database, group)
  local primary = self.primaries[group.name]
  -- What was last seen may be from before a failover, or from before the primary got its id.
  if not primary or replica.mismatch(database, primary, group.name) then
    local controls = control_pool.new(self.pools, connection.channel.user_deadline, {})
    local ok, found = pcall(controls.run, controls, controls.on_source_briefly, controls, group.name, store.identify)
    primary = ok and found or primary
    self.primaries[group.name] = primary
  end
  local mismatch = replica.mismatch(database, primary, group.name)
  -- The read goes to another member, as when a replica is down.
  if mismatch then connection.channel:fail("cannot_connect", "%s", mismatch) end
  connection.channel.must_stay_standby = database.is_standby
  return primary
end

-- The approvals that may no longer hold, given the versions of the records that a source has now.
local function outdated_approvals(self, source, database, summaries)
  local version_of, list = {}, {}
  for _, summary in ipairs(summaries) do version_of[names.key(summary.schema, summary.name)] = summary.version end
  for key, approval in pairs(self.approvals) do
    local state = approval.states[source]
    local is_settled = state and store.is_same_database(state.database, database)
      and state.version == (version_of[names.key(state.schema, approval.logical.name)] or 0)
      and not (approval.is_behind or state.unlisted[1])
    if approval.logical.nodes_on[source] and not is_settled then list[key] = approval end
  end
  return list
end

local function was_unreachable(self, source)
  for _, approval in pairs(self.approvals) do
    if approval.logical.nodes_on[source] and not approval.states[source] then return true end
  end
  return false
end

local function review(self, controls, source, database, connection)
  local now = self.pools.host.now()
  local summaries = controls:on_source_briefly(source, store.summaries, database)
  local reshardings = summaries.has_reshardings and controls:on_source_briefly(source, reshard_store.read)
  self.watch:note(source, reshardings or {}, now)
  for _, summary in ipairs(summaries) do notices.note(self.notices, summary.name, source, summary.notice, now) end
  local outdated = self.watch.superseded_by and {} or outdated_approvals(self, source, database, summaries)
  for key, approval in pairs(outdated) do
    local ok, failure = pcall(approvals.approve, self, controls, approval.logical, approval.schema)
    if not ok and connection and connection:is_closed() then error(failure, 0) end
    if not ok then self:withdraw(key, failure) end
  end
  self.reviewed_at[source], self.looks[source] = now, { at = now, server_time = summaries.server_time }
end

local function review_primary(self, controls, source)
  local database = self.primaries[source]
  if not (database and database.id and database.placement_table.oid) then
    database = controls:on_source_briefly(source, store.identify)
  end
  review(self, controls, source, database)
end

---Reads a source's versions again, unless they are still trusted. Call `check_refusals` afterwards.
---@param dispatcher moonshard.Dispatcher
---@param source string
---@param now number
---@param holds_connection? boolean the statement has one of the pools' in hand
function Guard:review(dispatcher, source, now, holds_connection)
  if trust.holds(self.reviewed_at[source], now) then return end
  if not health.is_avoided(self.pools.named[source].source, now) then
    local ok, failure = try_with(self, dispatcher, holds_connection, review_primary, source)
    if ok then return end
    if not errors.is(failure) then error(failure, 0) end
  end
  -- A replica or another copy may still answer. The source itself is compared before it is next used.
  self:inspect_on_next_use(source)
  self.reviewed_at[source] = now
end

---Like `review`, however recent the last one is.
---@param dispatcher moonshard.Dispatcher
---@param source string
function Guard:look_again(dispatcher, source)
  self.reviewed_at[source] = nil
  self:review(dispatcher, source, self.pools.host.now())
end

---Like `review` of the default source, for a statement that may name no table, such as SELECT nextval('ids').
---@param dispatcher moonshard.Dispatcher
---@param now number
function Guard:review_default(dispatcher, now)
  local home = self.rules.default_source
  if not self.follows_default then self.follows_default, self.reviewed_at[home] = true, nil end
  self:review(dispatcher, home, now)
end

---Raises 0A000 if a resharding has left the default source of these rules, or has yet to reach it. The sequences and
---locks there are then not those of the other hosts.
---@param dispatcher moonshard.Dispatcher
function Guard:check_default(dispatcher)
  local home, watch = self.rules.default_source, self.watch
  if watch.is_early then watch:poll(dispatcher) end
  if watch.is_early then
    errors.refuse("a resharding to these rules has not switched yet: keep `previous` in them until it has")
  end
  if watch.is_displaced then watch:poll(dispatcher, { home }) end
  if not watch.is_displaced then return end
  errors.refuse('a resharding has moved the default data source, or the tables in no rule, away from "%s": load the '
    .. "rules that it switched to; if you have only renamed their sources, run `moonshard adopt`", home)
end

---Asks whether the rules' successor is in force, unless that was asked within the last second.
---@param dispatcher moonshard.Dispatcher
---@param now number
function Guard:look_for_switch(dispatcher, now)
  local home, successor = self.rules.default_source, assert(self.watch.successor)
  if trust.holds(self.reviewed_at[home], now) then return end
  self:review(dispatcher, home, now)
  -- The old default source may have been shut down since the switch.
  if not trust.holds((self.looks[home] or {}).at, now) then self.watch:poll(dispatcher, successor.source_names) end
end

---Call before dynamic SQL, which may use any table. Raises if a switch has left these rules wrong about one.
---@param dispatcher moonshard.Dispatcher
---@param now number
function Guard:check_switched_tables(dispatcher, now)
  local watch = self.watch
  self:review_default(dispatcher, now)
  for _, each in ipairs(watch.outdated_by and not watch.superseded_by and watch.outdated_by.tables or {}) do
    if each.name ~= "" then self:check(dispatcher, self.rules:table(each.schema, each.name), each.schema) end
  end
end

local function inspect(self, controls, connection, source, group)
  local database = controls:on_source_briefly(source, store.identify)
  -- A replica may lag, so its records count only while its primary cannot be asked.
  if group and check_replica(self, connection, database, group) and not was_unreachable(self, source) then return end
  if not group then self.primaries[source] = database end
  review(self, controls, source, database, connection)
end

---Checks a connection before it is used: a new one, or any to a source that a comparison could not reach.
---@param connection moonshard.Connection
function Guard:inspect(connection)
  local name = connection.source.name
  local pool, group = self.pools.named[name], not self.rules.source_named[name]
    and self.rules.source_named[self.rules.group_of[name]] or nil
  local source = group and group.name or name
  if not (group or next(self.approvals) or self.watch.successor or self.follows_default) then
    -- No table has been compared yet, so there is nothing to check. Each comparison to come reads newer versions.
    local now = self.pools.host.now()
    self.reviewed_at[source], self.looks[source] = now, { at = now }
  else
    local controls = control_pool.new(self.pools, connection.channel.user_deadline, { [source] = connection })
    controls:run(inspect, self, controls, connection, source, group)
  end
  if not was_unreachable(self, source) then pool.inspect = nil end
end

return guard
