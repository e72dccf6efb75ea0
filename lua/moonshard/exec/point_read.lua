-- The short way for the commonest statement of `engine:query` and of the server: a cached read of one node.
-- It declines whatever is out of the ordinary, before it has had any effect, and a session then runs that.
local cursor = require "moonshard.pg.cursor"
local deadlines = require "moonshard.pg.deadline"
local fence = require "moonshard.exec.record.fence"
local layout = require "moonshard.topology.layout"
local logical_names = require "moonshard.exec.logical_names"
local lookup_read = require "moonshard.exec.lookup_index.read"
local redaction = require "moonshard.exec.redaction"
local result = require "moonshard.pg.result"
local retries = require "moonshard.exec.retries"
local reuse = require "moonshard.exec.reuse"
local router = require "moonshard.route.router"
local schema_check = require "moonshard.exec.catalog.schema_check"
local server_notices = require "moonshard.exec.server_notices"
local settings = require "moonshard.pg.settings"
local slow_log = require "moonshard.metrics.slow_log"
local trust = require "moonshard.exec.trust"
local value_types = require "moonshard.exec.value_types"

local point_read = {}

-- A declined text is scanned twice, which should cost little.
local LONGEST_TEXT = 4096
-- The server streams a result that is larger than this. A plan that has given one is declined from then on.
local MOST_RELAYED_BYTES = 1024 * 1024
local gives_large_results = setmetatable({}, { __mode = "k" })

-- Shared by all calls, to save allocations. Nothing yields between filling and reading them.
---@type any, any
local unit, dispatcher = {}, { settings = settings.NONE, options = {} }
-- A session's first try at the same read, as exec/retries.lua sees it. What a session would retry is declined here.
---@type any
local IN_A_SESSION = { options = { epoch = 0 }, is_repeatable = true, suspects = {} }

local function is_plain_read(plan)
  return plan.kind == "read" and not (plan.may_write or plan.leaves_session_state or plan.locks)
end

---@param sql string|table a text, or the unit that reads a lookup index's entries
---@return moonshard.Prepared? watching the prepared check that the unit ran as; drop it if it gives no row
local function queue(generation, connection, node, sql, params, types, current)
  if type(sql) == "table" then
    local stand_in = { pools = generation.pools, settings = settings.NONE, options = dispatcher.options } ---@type any
    return reuse.queue_table_check(stand_in, connection, sql)
  end
  dispatcher.settings = current
  if current.request then
    connection.inexact = current.inexact
    reuse.queue_own(dispatcher, connection, current.request.sql, current.request.params)
  end
  unit.sql, unit.params, unit.types, unit.nodes = sql, params, types, layout.alone(node)
  reuse.queue_unit(dispatcher, connection, unit)
  unit.params = nil
end

-- The reply to the settings comes first, and is dropped.
local function read(connection, current, byte_limit)
  if current.request then
    local applied, failure = connection:read()
    if not applied then return nil, failure end
  end
  return connection:read(nil, byte_limit)
end

local function exchange(generation, connection, plan, epoch, node, sql, params, types, byte_limit, current)
  local records, now = generation.records, generation.pools.host.now
  local sent_at = now()
  -- Only a session can pass the fence of a resharding.
  if fence.may_be_needed(records, node.source, sent_at) then return nil end
  local look = records.looks[node.source]
  records:check_refusals(plan.uses)
  dispatcher.options.epoch, dispatcher.options.plan = epoch, plan
  local watching = queue(generation, connection, node, sql, params, types, current)
  connection:flush()
  local reply, failure = read(connection, current, byte_limit)
  if reply and reply.unfinished then
    gives_large_results[plan] = true
    return nil
  end
  failure = connection:finish() or failure
  if watching and reply and reply.count == 0 then connection.prepared:drop(watching) end
  local answered_at = now()
  generation.meter:round_trip(node.source, answered_at - sent_at)
  return not failure and reply, failure, trust.is_late(look.at, answered_at) and sent_at
end

-- The process may have been paused through a whole resharding: see exec/record/fence.lua.
local function has_missed_switch(records, source, deadline, sent_at)
  local stand_in = { deadline = deadline } ---@type any
  records:look_again(stand_in, source)
  return records.watch.switch_seen_at >= sent_at
end

local function new_deadline(generation)
  local milliseconds, on_notice = generation.rules.limits.statement_timeout, generation.options.on_notice
  if milliseconds == 0 and not on_notice then return nil end
  local deadline = deadlines.new(generation.pools.host)
  deadline:begin_call()
  deadline:set(milliseconds > 0 and milliseconds / 1000 or nil)
  deadline.notices = on_notice and server_notices.inbox(on_notice)
  return deadline
end

local function is_declined(rows, failure)
  return not rows and (rows == nil or retries.may_apply(IN_A_SESSION, failure))
end

---@return moonshard.Reply|false|nil reply false if it failed, nil if it was declined
---@return any failure
local function fetch(generation, plan, node, sql, params, deadline, types, byte_limit, current)
  local pool, epoch = generation.pools:of(node.source), generation.schema_cache.epoch
  local acquired, connection = pcall(pool.acquire, pool, false, nil, deadline)
  if not acquired then return false, connection end
  local ok, reply, failure, late_since =
    pcall(exchange, generation, connection, plan, epoch, node, sql, params, types, byte_limit, current or settings.NONE)
  connection:discard()
  pool:release(connection)
  if not ok then return false, reply end
  if reply and late_since and has_missed_switch(generation.records, node.source, deadline, late_since) then
    return nil
  end
  return reply, failure
end

-- Only a session can ask what a type is that no result has had yet.
local function decoded(generation, reply)
  local options = generation.options
  local decoding = value_types.decoding(reply.columns, options, generation)
  if decoding == false then return nil end
  local ok, rows = pcall(result.keyed, cursor.buffered(reply), options, generation.pools.host, decoding)
  if ok then return rows end
  return false, rows
end

---@return table|false|nil rows as for `try`
---@return any failure
local function run(generation, plan, node, sql, params)
  local deadline = new_deadline(generation)
  local reply, failure = fetch(generation, plan, node, sql, params, deadline)
  local options, inbox = generation.options, deadline and deadline.notices
  local rows = reply ---@type table|false|nil
  -- A lookup index's entries, which are read by a unit instead of a text, are not for the user's decoders.
  if reply and (options.decode or options.decoders) and type(sql) == "string" then
    rows, failure = decoded(generation, reply)
  elseif reply then
    rows = result.keyed(cursor.buffered(reply), options, generation.pools.host)
  end
  -- A session runs a declined read again, and delivers its notices then.
  if inbox and not is_declined(rows, failure) then inbox:deliver(generation, "") end
  return rows, failure
end

local function conclude(generation, text, started, rows, failure)
  if is_declined(rows, failure) then return nil end
  local meter = generation.meter
  meter:routed("relay", false)
  if not rows then
    meter:failed(failure)
    logical_names.apply(generation.rules, failure, text)
    redaction.apply(generation.rules, failure, text)
  end
  slow_log.note(generation, text, started, failure)
  meter:settle()
  return rows, failure
end

---@param generation moonshard.Generation
---@param text string
---@param params table
---@return table|false|nil rows false if it failed, nil if it was declined
---@return any failure
function point_read.try(generation, text, params)
  local pools, schema_cache = generation.pools, generation.schema_cache
  if #text > LONGEST_TEXT or pools.replica_sets or pools.streams[1] or pools.abandoned[1] then return nil end
  local started = pools.host.now()
  schema_cache:expire(started)
  local node, sql, plan = router.point({ text = text, params = params }, schema_cache.plans)
  if not (plan and (node or plan.indexed_read) and is_plain_read(plan)) then return nil end
  if not schema_check.is_trusted(plan, started) then return nil end
  local rows, failure
  if not node then
    rows, failure = lookup_read.try_without_session(generation, plan, { text = text, params = params }, run)
  elseif trust.is_usable(generation.records.reviewed_at[node.source], started) then
    rows, failure = run(generation, plan, node, sql, params)
  end
  return conclude(generation, text, started, rows, failure)
end

---Like `try`, for a session that has no transaction or hints. The rows stay as the server sent them.
---@param generation moonshard.Generation
---@param request moonshard.Request
---@param deadline moonshard.Deadline the session's, through which the read can be cancelled
---@param current moonshard.Settings the session's, which travel with the read
---@return moonshard.Reply|false|nil reply false if it failed, nil if it was declined
---@return any failure
function point_read.relay(generation, request, deadline, current)
  local pools, schema_cache = generation.pools, generation.schema_cache
  if #request.text > LONGEST_TEXT or pools.replica_sets or pools.abandoned[1] then return nil end
  -- These need other plans, or a transaction.
  if current.scope or current.modes then return nil end
  local started = pools.host.now()
  schema_cache:expire(started)
  local node, sql, plan = router.point(request, schema_cache.plans)
  if not (node and plan and is_plain_read(plan)) or gives_large_results[plan] then return nil end
  if not schema_check.is_trusted(plan, started) then return nil end
  if not trust.is_usable(generation.records.reviewed_at[node.source], started) then return nil end
  local seconds = current.timeout or generation.rules.limits.statement_timeout / 1000
  deadline:begin_call()
  deadline:set(seconds > 0 and seconds or nil)
  local inbox = deadline.notices
  local earlier_notices = inbox and #inbox or 0
  local reply, failure =
    fetch(generation, plan, node, sql, request.params, deadline, request.types, MOST_RELAYED_BYTES, current)
  deadline:end_call()
  if inbox and is_declined(reply, failure) then inbox:drop_after(earlier_notices) end
  return conclude(generation, request.text, started, reply, failure)
end

return point_read
