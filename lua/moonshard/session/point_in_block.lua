-- The short way for the commonest statements of a transaction block: a cached read or write of one node, a plain BEGIN
-- and a plain COMMIT. It sends what session/statement.lua would, with the same guards. Whatever is out of the ordinary
-- it declines, with no effect left, and that path then runs it. So that path also renews each check that has expired.
local bit = require "bit"
local block = require "moonshard.session.block"
local check_sql = require "moonshard.exec.catalog.check_sql"
local clock_words = require "moonshard.session.clock_words"
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local fanout = require "moonshard.pg.fanout"
local fence = require "moonshard.exec.record.fence"
local layout = require "moonshard.topology.layout"
local prepared_in_block = require "moonshard.session.prepared_in_block"
local quick = require "moonshard.route.quick"
local reuse = require "moonshard.exec.reuse"
local schema_check = require "moonshard.exec.catalog.schema_check"
local short_path = require "moonshard.session.short_path"
local statement = require "moonshard.session.statement"
local trust = require "moonshard.exec.trust"

local point_in_block = {}

local NONE = {}
-- A declined text is scanned twice, which should cost little.
local LONGEST_TEXT = 4096
local IS_BEGIN = { BEGIN = true, begin = true, ["BEGIN;"] = true }
local IS_COMMIT = { COMMIT = true, commit = true, ["COMMIT;"] = true, END = true, ["END;"] = true }

---By plan: the parts of its table that it must check, or false if it cannot come this way.
---@type table<moonshard.Plan, integer|false>
local parts_of = setmetatable({}, { __mode = "k" })

-- Shared by all calls, to save allocations. Nothing yields between filling and reading them.
---@type any, any
local unit, stand_in = {}, { options = {} }

local function examine(plan)
  local use = plan.uses and not plan.uses[2] and plan.uses[1]
  local does_more = short_path.does_more(plan) or plan.reads_clock or plan.changes_lookup_indexes
  local qualifies = use and use.table.kind == "sharded" and use.relation.kind == "r" and not does_more
  parts_of[plan] = qualifies and schema_check.parts_of_point(plan) or false
  return parts_of[plan]
end

jit.off(examine)

local function is_ordinary(session, open)
  local dispatcher = session.dispatcher
  local pools, transaction = dispatcher.pools, dispatcher.transaction
  return short_path.is_open_to(session) and not (open.schema_cache or dispatcher.settings.scope or transaction.failed
    or pools.streams[1] or pools.abandoned[1] or transaction:keeps_snapshot())
end

-- Whether all that is verified once a second still holds.
local function is_trusted(records, plan, source, now)
  local code = plan.stored_code or NONE
  for i = 1, #code do
    if not short_path.trusts_code(code[i], source, now) then return false end
  end
  return short_path.trusts_table(records, plan.uses[1], now) and trust.is_usable(records.reviewed_at[source], now)
end

-- Only the general path can pass the fence of a resharding. The wait for a connection may have been long.
local function needs_fence(records, source, started, now)
  return fence.may_be_needed(records, source, now) or records.watch.switch_seen_at >= started
    or trust.is_late(records.reviewed_at[source], now)
end

-- The process may have been paused through a whole resharding just before it sent the statement, which then ran on a
-- node that no longer has its key. As `fence.confirm` does, this raises 40001 before the answer is used or committed.
local function confirm_late_answer(records, dispatcher, plan, source, started)
  records:look_again(dispatcher, source)
  fence.check(records.watch, plan, started)
end

jit.off(confirm_late_answer)

-- now() is that of the first source to join, so 'now' on another source needs a closer look.
local function may_read_another_clock(transaction, source, text, params)
  local first = transaction.branches[1]
  return first and first.source ~= source and clock_words.may_have_word(text, params)
end

---@return moonshard.Check? check nil if the transaction has made it, and so has locked the table
local function due_check(open, use, node, parts)
  local parts_on = open.verified[use.relation]
  if bit.band(parts, bit.bnot(parts_on and parts_on[node.source] or 0)) == 0 then return nil end
  return check_sql.of_table(use, node, parts)
end

---@return integer unwanted how many requests precede the statement
local function queue(dispatcher, branch, plan, epoch, run, check, node, sql, params)
  local transaction, settings, options = dispatcher.transaction, dispatcher.settings, stand_in.options
  local unwanted = transaction:enlist_point(branch, plan.kind ~= "read", settings.value_of.lock_timeout)
  local connection = branch.connection
  connection.inexact = settings.inexact
  stand_in.pools, stand_in.transaction, stand_in.settings = dispatcher.pools, transaction, settings
  options.plan, options.epoch, options.block_run = plan, epoch, run
  if check then
    reuse.queue_lock(stand_in, connection, check)
    reuse.queue_table_check(stand_in, connection, check)
  end
  unit.sql, unit.params, unit.nodes = sql, params, layout.alone(node)
  reuse.queue_unit(stand_in, connection, unit)
  return check and unwanted + 1 or unwanted
end

local function exchange(dispatcher, branch, ...)
  local is_queued, unwanted = pcall(queue, dispatcher, branch, ...)
  -- These would keep an engine, or an abandoned transaction, from being collected.
  stand_in.pools, stand_in.transaction, stand_in.options.plan, unit.params = nil, nil, nil, nil
  if not is_queued then return nil, unwanted end
  return fanout.exchange_one(branch.connection, unwanted)
end

---If the failure may come from a stale prepared statement or a changed table, undoes the statement and returns, so
---that the general path can run it again. Raises any other failure.
local function undo_or_raise(session, plan, failure, depth, new_source)
  local transaction = session.dispatcher.transaction
  transaction.failed = true
  if errors.is(failure) and failure.source and (failure.can_retry or schema_check.may_explain(failure)) then
    if block.undo_statement(session, depth, new_source) then return end
    schema_check.distrust(plan.uses)
  end
  session.generation.meter:routed("relay", false)
  error(failure, 0)
end

jit.off(undo_or_raise)

---@return moonshard.Cursor? answer
local function run_point(session, open, plan, parts, node, sql, params, started)
  local generation, dispatcher, source = session.generation, session.dispatcher, node.source
  local transaction, records, now = dispatcher.transaction, generation.records, dispatcher.pools.host.now
  local use, epoch, settings = plan.uses[1], generation.schema_cache.epoch, dispatcher.settings
  local branch, sent_at, new_source = transaction.branch_on[source], started, nil
  if not branch then
    branch, new_source = transaction:join(source, dispatcher.pools:of(source)), source
    branch.is_plain, sent_at = true, now()
  end
  if needs_fence(records, source, started, sent_at) then
    if new_source then transaction:undo_branch(source) end
    return nil
  end
  records:check_refusals(plan.uses)
  open.used[use.table.name], transaction.data_source = true, transaction.data_source or source
  local check = due_check(open, use, node, parts)
  local run = check and "first" or prepared_in_block.run_of(open, source, sql, params, settings)
  local depth = run == "first" and not new_source and block.savepoint(session) or nil
  local reviewed_at = records.reviewed_at[source]
  local reply, failure = exchange(dispatcher, branch, plan, epoch, run, check, node, sql, params)
  local answered_at = now()
  generation.meter:round_trip(source, answered_at - sent_at)
  if not reply then return undo_or_raise(session, plan, failure, depth, new_source) end
  generation.meter:routed("relay", false)
  if trust.is_late(reviewed_at, answered_at) then confirm_late_answer(records, dispatcher, plan, source, started) end
  if depth then block.release(session, depth, plan.kind == "read" and not plan.locks) end
  if run == "first" then prepared_in_block.note(open, source, sql, settings) end
  if check then schema_check.note_verified(open.verified, use.relation, source, parts) end
  local answer = cursor.buffered(reply)
  if plan.kind == "read" then return answer end
  if reply.count > 0 then branch.has_xid = true end
  if reply.columns[1] then answer.source = source end
  return answer
end

local function commit(session)
  statement.start_clock(session)
  session.generation.meter:routed("session", false)
  block.close(session, true)
  return cursor.empty("COMMIT")
end

---A failure is raised, and the caller must then abort the block.
---@param session moonshard.Session
---@param text string
---@param params any[]
---@param streams? boolean the rows of a read must not be buffered
---@param now number
---@return moonshard.Cursor? answer nil if it was declined
function point_in_block.try(session, text, params, streams, now)
  local open, generation = session.block, session.generation
  if not open then
    if not IS_BEGIN[text] or params[1] ~= nil or generation.switchover then return nil end
    generation.meter:routed("session", false)
    block.open(session)
    return cursor.empty("BEGIN")
  end
  if #text > LONGEST_TEXT or not is_ordinary(session, open) then return nil end
  local transaction = assert(session.dispatcher.transaction)
  if IS_COMMIT[text] then return params[1] == nil and not transaction.before_commit and commit(session) or nil end
  generation.schema_cache:expire(now)
  local node, sql, plan = quick.find(generation.schema_cache.plans, text, params)
  if not (node and plan) or streams and plan.kind == "read" then return nil end
  local parts = parts_of[plan]
  if parts == nil then parts = examine(plan) end
  if not (parts and is_trusted(generation.records, plan, node.source, now))
    or may_read_another_clock(transaction, node.source, text, params) then
    return nil
  end
  statement.start_clock(session)
  return (run_point(session, open, plan, parts, node, sql, params, now))
end

return point_in_block
