-- Keeps statements off a table whose rule does not match what the databases remember.
-- A table is compared when the planner looks it up, and again when a new connection finds another record than was
-- compared. A statement that has a plan and a connection pays nothing.
local compare = require "moonshard.exec.record.compare"
local errors = require "moonshard.errors"
local health = require "moonshard.pg.health"
local replica = require "moonshard.exec.record.replica"
local store = require "moonshard.exec.record.store"
local survey = require "moonshard.exec.record.survey"
local visitors = require "moonshard.exec.record.visitor"

local guard = {}

-- Lookups that come close together share one comparison.
local TRUSTED_SECONDS = 1
local WRITE_ATTEMPTS = 3

---A comparison that found nothing wrong.
---@class moonshard.Approval
---@field logical moonshard.Table
---@field schema? string
---@field at number
---@field shares table<string, moonshard.Share> by source; none for one that could not be reached
---@field keys? table<string, string> the types of its sharding columns

---@class moonshard.RecordGuard
---@field rules moonshard.Rules
---@field pools moonshard.Pools
---@field knowledge moonshard.Knowledge
---@field is_dry_run? boolean it writes nothing, and leaves the pools alone
---@field private approvals table<string, moonshard.Approval>
---@field private primaries table<string, moonshard.Database> as last seen, by source
local Guard = {}
Guard.__index = Guard

---@param rules moonshard.Rules
---@param pools moonshard.Pools
---@param knowledge moonshard.Knowledge is forgotten when an approval is withdrawn
---@return moonshard.RecordGuard
function guard.new(rules, pools, knowledge)
  return setmetatable({ rules = rules, pools = pools, knowledge = knowledge, approvals = {}, primaries = {} }, Guard)
end

local function key_of(logical, schema)
  return (schema or "") .. "\0" .. logical.name
end

-- A missing privilege will not mend itself. After any other failure, the source is asked again before its next use.
local function is_unreachable(failure)
  return errors.is(failure) and failure.sqlstate:find "^42" == nil
end

local function inspect_all_leases(self, source)
  local pools = self.pools
  if self ~= pools.records then return end
  local function inspect(connection) return pools.records:inspect(connection) end
  pools.named[source].inspect = pools.named[source].inspect or inspect
  local set = pools.replica_sets and pools.replica_sets[source]
  for _, pool in pairs(set and set.named or {}) do pool.inspect = pool.inspect or inspect end
end

---@return moonshard.Comparison
local function gather(self, visitor, logical, schema)
  local shares, now = {}, self.pools.host.now()
  for _, source in ipairs(logical.sources) do
    local is_held = visitor:holds(source)
    if is_held or not health.is_avoided(self.pools.named[source].source, now) then
      local ok, share = pcall(visitor.contact, visitor, source, survey.share, source, logical, schema)
      if not ok and (is_held or not is_unreachable(share)) then error(share, 0) end
      shares[#shares + 1] = ok and share or nil
      if ok and not share.database.is_standby then self.primaries[source] = share.database end
    end
  end
  local function visit(...) return visitor:visit(...) end
  return { rules = self.rules, logical = logical, shares = shares, visit = visit }
end

local function is_same_database(a, b)
  return a.id == b.id and a.lineage == b.lineage
end

local function is_unchanged(approval, shares)
  for _, share in ipairs(shares) do
    local known = approval.shares[share.source]
    if not (known and is_same_database(known.database, share.database) and known.version == share.version
      and known.schema == share.schema and #known.standing == #share.standing and known.has_nodes == share.has_nodes
      and not share.unlisted[1]) then return false end
    for name, relation in pairs(share.relations) do
      if (known.relations[name] or {}).oid ~= relation.oid then return false end
    end
  end
  return true
end

-- A role that may not write still works: it compares the rules with a sample each time that it starts.
local function try_to_record(self, comparison)
  if self.is_dry_run or not comparison.current or #comparison.shares < #comparison.logical.sources then return true end
  local is_recorded, is_whole = false, true
  for _, share in ipairs(comparison.shares) do
    if share.database.read_only then return true end
    is_recorded, is_whole = is_recorded or share.record ~= nil, is_whole and share.has_nodes
  end
  -- A table that only some sources have may not be the one that the rule means.
  if not (is_recorded or is_whole) then return true end
  local ok, outcome = pcall(compare.record, comparison)
  if not ok and not errors.is(outcome) then error(outcome, 0) end
  return not ok or outcome
end

local approve

-- Nothing is recorded of a single table. But its database may hold other tables that show it to be the wrong one.
local function check_neighbours(self, visitor, share)
  for _, summary in ipairs(visitor:visit(share.source, store.summaries, share.database)) do
    local neighbour = self.rules:table(summary.schema, summary.name)
    if summary.source ~= share.source and self.rules.source_named[summary.source] and neighbour.kind == "sharded" then
      approve(self, visitor, neighbour, summary.schema)
    end
  end
end

local function judge(self, visitor, logical, schema, previous)
  local tie, parent_keys = logical.tie, nil
  for _, each in ipairs { tie, tie and tie.respelt } do
    parent_keys = approve(self, visitor, each.parent, each.parent.schema or schema).keys or parent_keys
  end
  for _ = 1, WRITE_ATTEMPTS do
    local comparison = gather(self, visitor, logical, schema)
    local first = comparison.shares[1]
    if previous and is_unchanged(previous, comparison.shares) then return comparison.shares, previous.keys end
    comparison.parent_keys = parent_keys
    compare.check(comparison)
    if logical.kind == "single" and first then check_neighbours(self, visitor, first) end
    if try_to_record(self, comparison) then
      return comparison.shares, comparison.current and comparison.current[first].keys
    end
  end
  errors.raise("serialization_failure", 'others keep changing the record of table "%s": do all hosts have the same '
    .. "rules?", logical.name)
end

---@return moonshard.Approval
function approve(self, visitor, logical, schema)
  local key = key_of(logical, schema)
  local shares, keys = judge(self, visitor, logical, schema, self.approvals[key])
  local approval = { logical = logical, schema = schema, at = self.pools.host.now(), shares = {}, keys = keys }
  for _, share in ipairs(shares) do approval.shares[share.source] = share end
  for _, source in ipairs(logical.sources) do
    if not approval.shares[source] then inspect_all_leases(self, source) end
  end
  self.approvals[key] = approval
  return approval
end

local function visitor_for(self, link)
  local holds = link.transaction and link.transaction.branches[1] or self.pools.streams[1]
  return visitors.new(self.pools, link.alarm, (holds or self.is_dry_run) and {} or nil)
end

---Raises 0A000 if statements must not use the table.
---@param link moonshard.Link
---@param logical moonshard.Table
---@param schema? string nil for each data source's own search path
function Guard:check(link, logical, schema)
  local key = key_of(logical, schema)
  local approval = self.approvals[key]
  if approval and self.pools.host.now() - approval.at < TRUSTED_SECONDS then return end
  local visitor = visitor_for(self, link)
  local ok, failure = pcall(visitor.run, visitor, approve, self, visitor, logical, schema)
  if ok then return end
  if approval then self:withdraw(key) end
  error(failure, 0)
end

---Raises 0A000 if DROP TABLE would leave a part of the table behind.
---@param link moonshard.Link
---@param logical moonshard.Table
---@param schema? string
function Guard:check_drop(link, logical, schema)
  local visitor = visitor_for(self, link)
  visitor:run(function() compare.check_coverage(gather(self, visitor, logical, schema)) end)
end

---Has the next lookup of each table ask the databases, as after DDL.
function Guard:expire()
  for _, approval in pairs(self.approvals) do approval.at = -math.huge end
end

---@private
---@param key string
function Guard:withdraw(key)
  self.approvals[key] = nil
  self.knowledge:forget()
end

local function check_replica(self, connection, database, group)
  local primary = self.primaries[group.name]
  -- What was last seen may be from before a failover, or from before the primary got its id.
  if not primary or replica.mismatch(database, primary, group.name) then
    local visitor = visitors.new(self.pools, connection.channel.alarm, {})
    local ok, found = pcall(visitor.run, visitor, visitor.contact, visitor, group.name, store.identify)
    primary = ok and found or primary
    self.primaries[group.name] = primary
  end
  local mismatch = replica.mismatch(database, primary, group.name)
  -- The read goes to another member, as when a replica is down.
  if mismatch then connection.channel:fail("cannot_connect", "%s", mismatch) end
  connection.channel.must_stay_standby = database.is_standby
  return primary
end

local function doubted(self, source, database, summaries)
  local version_of, list = {}, {}
  for _, summary in ipairs(summaries) do version_of[summary.schema .. "\0" .. summary.name] = summary.version end
  for key, approval in pairs(self.approvals) do
    local share = approval.shares[source]
    local is_settled = share and is_same_database(share.database, database)
      and share.version == (version_of[key_of(approval.logical, share.schema)] or 0)
    if approval.logical.nodes_on[source] and not is_settled then list[key] = approval end
  end
  return list
end

local function has_gaps(self, source)
  for _, approval in pairs(self.approvals) do
    if approval.logical.nodes_on[source] and not approval.shares[source] then return true end
  end
  return false
end

---@type table<moonshard.Pool, true>
local is_failing = setmetatable({}, { __mode = "k" })

-- Statements that are waiting for a connection have been routed already, so they must fail too.
local function fail_waiting(pool, failure)
  local waiting, inspect = pool.slots:waiting(), pool.inspect
  if waiting == 0 or is_failing[pool] then return end
  is_failing[pool] = true
  function pool.inspect()
    waiting = waiting - 1
    if waiting == 0 then pool.inspect, is_failing[pool] = inspect, nil end
    errors.raise("refused", "%s", failure.message)
  end
end

local function inspect(self, visitor, connection, source, group)
  local database = visitor:contact(source, store.identify)
  -- A replica may lag, so its records count only while its primary cannot be asked.
  if group and check_replica(self, connection, database, group) and not has_gaps(self, source) then return end
  if not group then self.primaries[source] = database end
  local first_failure
  for key, approval in pairs(doubted(self, source, database, visitor:contact(source, store.summaries, database))) do
    local ok, failure = pcall(approve, self, visitor, approval.logical, approval.schema)
    if not ok and connection:is_closed() then error(failure, 0) end
    if not ok then self:withdraw(key) end
    first_failure = first_failure or not ok and failure
  end
  if not first_failure then return end
  if errors.is(first_failure) then
    fail_waiting(self.pools.named[connection.source.name], first_failure)
  end
  error(first_failure, 0)
end

---Sees a connection before it is used: a new one, or any to a source that a comparison could not reach.
---@param connection moonshard.Connection
function Guard:inspect(connection)
  local name = connection.source.name
  local pool, group = self.pools.named[name], not self.rules.source_named[name]
    and self.rules.source_named[self.rules.group_of[name]] or nil
  local source = group and group.name or name
  if group or next(self.approvals) then
    local visitor = visitors.new(self.pools, connection.channel.alarm, { [source] = connection })
    visitor:run(inspect, self, visitor, connection, source, group)
  end
  if not (has_gaps(self, source) or is_failing[pool]) then pool.inspect = nil end
end

return guard
