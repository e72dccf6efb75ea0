-- A session's way to the data sources: runs units on pooled connections, or on its transaction's.
local cursor = require "moonshard.pg.cursor"
local deadlines = require "moonshard.pg.deadline"
local errors = require "moonshard.util.errors"
local fanout = require "moonshard.pg.fanout"
local fence = require "moonshard.exec.record.fence"
local isolation = require "moonshard.txn.isolation"
local lifecycle = require "moonshard.exec.lifecycle"
local retries = require "moonshard.exec.retries"
local reuse = require "moonshard.exec.reuse"
local settings = require "moonshard.pg.settings"
local side_commands = require "moonshard.exec.side_commands"
local step_snapshot = require "moonshard.exec.step_snapshot"
local stream = require "moonshard.exec.stream"
local transaction = require "moonshard.txn.transaction"

local dispatchers = {}

---One statement for one data source.
---@class moonshard.SourceSql
---@field source string
---@field sql string
---@field params? table
---@field types? table<integer, integer>
---@field nodes? table<integer, moonshard.DataNode> the physical tables in it
---@field has_rows? boolean it carries gathered rows, whose number a generic plan would misjudge
---@field is_stable? boolean the types of its parameters and columns depend on no table, so it is prepared anywhere
---@field snapshot? moonshard.SnapshotCursor it is to see this, in place of a snapshot of its own
---@field branch? string names an extra connection to its source: see exec/parallel.lua

---How one statement's units are sent. It is the argument of `try_with`, and holds for all that runs inside that.
---@class moonshard.RunOptions
---@field plan? moonshard.Plan
---@field members? moonshard.Members lets replicas serve the units
---@field checks? moonshard.Checks are sent ahead of the units
---@field guarded? { relation: { record_key: string? } }[] the tables whose placement records must still match the rules
---@field records? moonshard.RecordGuard that of the rules which routed a query or a write on tables
---@field started? number when its routing began
---@field leaves_session_state? boolean the connections must be reset before their next use
---@field epoch? integer of the schema cache that the plan came from; nil if the units must not be prepared
---@field block_run? "first"|"again" in a transaction block, the unit may be prepared: see session/prepared_in_block.lua
---@field lookups? moonshard.Lookups the directory entries that each data source must confirm
---@field lookup_upkeep? moonshard.LookupUpkeep is told of each data source that is written to
---@field data_source? string outside a transaction, the first source on which the statement has used tables
---@field snapshots? "step"|"transaction" how a read outside a transaction gets them: see exec/consistent_read.lua

local NO_OPTIONS = {} ---@type moonshard.RunOptions

---@class moonshard.Dispatcher: moonshard.Lifecycle
---@field pools moonshard.Pools
---@field deadline moonshard.Deadline
---@field transaction? moonshard.Transaction
---@field latest? moonshard.Transaction the open transaction, or the last one, which may still be ending
---@field request? any the identity of the nginx request that it belongs to
---@field pin? moonshard.Pin the connection that has the session's advisory locks
---@field settings moonshard.Settings
---@field options moonshard.RunOptions the running statement's
local Dispatcher = {}
Dispatcher.__index = Dispatcher
for name, method in pairs(lifecycle) do Dispatcher[name] = method end

---@param pools moonshard.Pools
---@return moonshard.Dispatcher
function dispatchers.new(pools)
  return setmetatable({ pools = pools, settings = settings.NONE, options = NO_OPTIONS,
    deadline = deadlines.new(pools.host) }, Dispatcher)
end

---Like `pcall(fn, argument)`, with `options` applied to every unit that runs meanwhile.
---@param options moonshard.RunOptions
---@param fn function
---@param argument any
---@return boolean ok
---@return any answer or failure
function Dispatcher:try_with(options, fn, argument)
  local outer = self.options
  self.options = options
  local ok, answer = pcall(fn, argument)
  self.options = outer
  return ok, answer
end

local function by_source(a, b)
  return a.source < b.source
end

-- Everyone takes connections in one order, so two statements cannot each hold what the other waits for.
---@return moonshard.Leg[]
local function group_by_source(units)
  if #units == 1 then
    return { { source = units[1].source, pool = nil, connection = nil, places = { 1 }, failed_at = 0 } }
  end
  local legs, leg_on = {}, {}
  for place = 1, #units do
    local source, branch = units[place].source, units[place].branch
    local leg = leg_on[branch or source]
    if not leg then
      leg = { source = source, pool = nil, connection = nil, places = {}, failed_at = 0, branch = branch }
      leg_on[branch or source], legs[#legs + 1] = leg, leg
    end
    leg.places[#leg.places + 1] = place
  end
  table.sort(legs, by_source)
  for i = 1, #legs do legs[i].has_company = legs[2] ~= nil end
  return legs
end

local function queue_description(_, connection, unit)
  connection:queue_description(unit.sql, unit.types)
end

-- The engine's own queries, such as those of the catalog, have no `nodes`.
local function admit(self, units, writes)
  local plan, work = self.options.plan, self.transaction or self.options
  if not plan then return end
  local uses_tables = plan.uses and plan.uses[1] or plan.stored_code and plan.stored_code[1]
  for i = 1, #units do
    if writes or uses_tables and units[i].nodes then
      isolation.admit(self.pools, (self.transaction or self.settings).modes, work, units[i].source)
    end
  end
end

---The pool that serves the running statement on a data source.
---@param source string
---@return moonshard.Pool
function Dispatcher:pool_for(source)
  local pool = self.pools:of(source, self.options.members)
  -- Streams hold the whole pool. If each one's loop runs a statement, all would wait for ever, so free our own.
  if pool.streaming >= pool.source.pool.size then stream.buffer(self) end
  return self.pin and self.pin.pool == pool and self.pin.stand_in or pool
end

-- Waits for any source that seems stuck, before a connection to another is taken.
local function await_sources(self, legs)
  for i = 1, legs[2] and not self.transaction and #legs or 0 do
    local pool = self.pools:of(legs[i].source, self.options.members)
    pool.watchdog:admit(pool, self.deadline)
  end
end

local function take_snapshots(self, legs, units, for_stream)
  await_sources(self, legs)
  local current = self.transaction
  if current and current.before_query and current.branches[1] and units[1] then current:expect(units[1].sql) end
  if current or not (self.options.snapshots and units[2] and units[1].nodes) then return end
  for _, leg in ipairs(legs) do
    leg.pool = self:pool_for(leg.source)
    leg.connection = leg.pool:acquire(for_stream, nil, self.deadline)
  end
  step_snapshot.open(self.pools, legs)
end

-- Gives a leg (one source's share of the units) its connection, and queues what must precede the units there.
-- Those extra statements get place 0, so that their replies are dropped.
local function connect(self, leg, units, writes, for_stream)
  local options = self.options
  local pool = leg.pool or self:pool_for(leg.source)
  leg.pool = pool
  local queued, current, places = leg.opening or 0, self.settings, leg.places
  if self.transaction then
    queued = self.transaction:enlist(leg, writes, current.value_of.lock_timeout)
  else
    leg.connection = leg.connection or pool:acquire(for_stream, nil, self.deadline)
    if current.request then
      reuse.queue_own(self, leg.connection, current.request.sql, current.request.params)
      queued = queued + 1
    end
  end
  local connection = leg.connection
  if options.records then queued = queued + fence.queue(options.records, self, leg, writes) end
  if options.lookups then queued = queued + options.lookups:queue(self, leg, writes) end
  -- A new connection reads the placement records, so a mismatch may have come to light while we waited.
  local records = options.guarded and (options.records or self.pools.records)
  if records then records:check_refusals(options.guarded) end
  connection.inexact = current.inexact
  connection.needs_reset = connection.needs_reset or options.leaves_session_state
  for i = 1, options.checks and #places or 0 do
    queued = queued + options.checks:queue(units[places[i]], connection, self)
  end
  if writes and options.lookup_upkeep then
    connection:queue(options.lookup_upkeep:announce(leg.source))
    queued = queued + 1
  end
  if queued == 0 then return end
  table.move(places, 1, #places, queued + 1)
  for i = 1, queued do places[i] = 0 end
end

-- Nothing is sent until every connection is there and every unit is encoded.
local function prepare(self, legs, units, writes, queue)
  take_snapshots(self, legs, units, false)
  for i = 1, #legs do
    local leg = legs[i]
    connect(self, leg, units, writes)
    local places = leg.places
    for j = 1, #places do
      if places[j] > 0 then queue(self, leg.connection, units[places[j]]) end
    end
    if leg.opening or self.transaction and self.transaction.is_read then
      for _ = 1, step_snapshot.queue_ending(leg, units, true, self.options.plan) do places[#places + 1] = 0 end
    end
  end
end

-- A transaction that was begun for a snapshot is ended here. Any other that is open costs its connection.
local function release(self, legs)
  for i = 1, #legs do
    local connection = legs[i].connection
    if connection then
      connection:discard()
      local is_open = connection.status == "open" or connection.status == "failed"
      if is_open and self.options.snapshots and not connection:is_closed() then
        fanout.run_on(connection.host, { legs[i] }, "ROLLBACK")
      end
      legs[i].pool:release(connection)
    end
  end
end

local function ended_transaction(legs)
  for i = 1, #legs do
    if legs[i].connection.status ~= "open" then
      return errors.new(errors.sqlstate.wrong_state,
        ('data source "%s": a statement ended the transaction that it ran in'):format(legs[i].source))
    end
  end
end

---@return any failure
local function confirm(self, legs)
  if not self.options.records then return nil end
  local ok, failure = pcall(fence.confirm, self.options.records, self, legs)
  return not ok and failure or nil
end

---One round trip to all the units' sources. Only outside a transaction can it be retried.
---@param attempt? moonshard.Attempt made on the first failure, unless given
---@return moonshard.Reply[]
local function exchange(self, units, writes, queue, attempt)
  local current = self.transaction
  self:begin_statement()
  local legs, replies = group_by_source(units), {}
  local prepared, failure = pcall(prepare, self, legs, units, writes, queue)
  if prepared then failure = fanout.exchange(self.pools.host, legs, replies, self.pools.meter) end
  if current then
    failure = failure or ended_transaction(legs) or confirm(self, legs)
    if failure then current.failed = true end
  else
    local was_cut_off = failure and prepared and writes and legs[1].connection:is_closed()
    release(self, legs)
    attempt = attempt or failure and { options = self.options, is_repeatable = not writes }
    if failure and retries.allow("exchange", attempt, failure) then
      return exchange(self, units, writes, queue, attempt)
    end
    if was_cut_off then failure = transaction.in_doubt(failure) end
    failure = failure or confirm(self, legs)
  end
  if failure then error(failure, 0) end
  return replies
end

---Runs units concurrently across sources, and in order on each. Several that write are all or nothing.
---A single unit outside `atomically` runs outside any transaction block.
---@param units moonshard.SourceSql[]
---@param writes? boolean
---@return moonshard.Cursor[] cursors one for each unit
function Dispatcher:run(units, writes)
  if writes and #units > 1 and not self.transaction then return self:atomically(self.run, self, units, true) end
  admit(self, units, writes)
  local replies = exchange(self, units, writes or false, reuse.queue_unit)
  for i = 1, #units do cursor.buffered(replies[i]) end
  return replies --[[@as moonshard.Cursor[] ]]
end

local function start_stream(self, opening, legs, units)
  take_snapshots(self, legs, units, true)
  local cursors = opening:open(legs, units, connect)
  if self.options.records then opening:attempt(fence.confirm, self.options.records, self, legs) end
  return cursors
end

local function open_stream(self, units)
  local opening, legs = stream.new(self), group_by_source(units)
  local ok, answer = pcall(start_stream, self, opening, legs, units)
  if ok then return answer end
  -- The stream has given up the connections that it got as far as taking over.
  if not self.transaction then release(self, table.move(legs, #opening.feeds + 1, #legs, 1, {})) end
  error(answer, 0)
end

---Like `run` for reads, but rows are fetched as they are read. Other statements may run meanwhile.
---A failure of one unit is raised by all the cursors. Those opened in `atomically` end with it.
---@param units moonshard.SourceSql[]
---@return moonshard.Cursor[] cursors one for each unit, to be drained or closed
function Dispatcher:stream(units)
  self:begin_statement()
  if not units[1] then return {} end
  admit(self, units)
  -- A stream may open a transaction of its own, where a stale prepared statement could not be retried.
  self.options.epoch = nil
  local ok, answer = pcall(open_stream, self, units)
  if ok then return answer end
  local attempt = { options = self.options, is_repeatable = true }
  if self.transaction or not retries.allow("exchange", attempt, answer) then error(answer, 0) end
  return open_stream(self, units)
end

---Ties the streams that were just opened to a `for` loop, so that they end when it is left.
---@param loop moonshard.Loop
---@return boolean tied false if none holds a connection
function Dispatcher:tie_streams(loop)
  local tied = false
  for _, each in ipairs(self.pools.streams) do
    if each.dispatcher == self and not each.loop then
      each:hand_over(loop)
      tied = true
    end
  end
  return tied
end

---@return boolean streaming a loop that is still running holds a connection
function Dispatcher:is_streaming()
  stream.reclaim(self.pools, self)
  for _, each in ipairs(self.pools.streams) do
    if each.dispatcher == self then return true end
  end
  return false
end

---Call before a statement that could wait for the locks of this session's own streams.
function Dispatcher:unlock_streams()
  if not stream.buffer(self) then
    errors.raise("wrong_state", "this statement cannot run while the session is reading a large result")
  end
end

---@param source string
---@param sql string
---@param types? table<integer, integer>
---@return moonshard.ResultColumn[] columns
---@return integer[] param_types
function Dispatcher:describe(source, sql, types)
  local reply = self:describe_all({ { source = source, sql = sql, types = types } })[1]
  return reply.columns, reply.param_types
end

---@param units moonshard.SourceSql[]
---@return moonshard.Reply[] descriptions one for each unit
function Dispatcher:describe_all(units)
  return exchange(self, units, false, queue_description)
end

Dispatcher.try_out = side_commands.try_out

---Runs a statement that must be a transaction by itself, such as VACUUM.
---@param unit moonshard.SourceSql
---@return moonshard.Cursor
function Dispatcher:run_alone(unit)
  if self.settings[1] then return side_commands.run_unwrapped(self, unit) end
  local attempt = { options = self.options, is_repeatable = false }
  return cursor.buffered(exchange(self, { unit }, false, reuse.queue_unit, attempt)[1])
end

---Gives up the connections of a transaction that was stopped in mid-statement. `close` is still due.
function Dispatcher:revoke()
  self.options = NO_OPTIONS
  for _, pool in pairs(self.pools.named) do pool:revoke(self.latest) end
end

return dispatchers
