-- Decides which snapshots a statement needs in order to see each transaction whole or not at all.
--
--   SELECT sum(balance) FROM account        One round trip reads tables, and carries its own (exec/step_snapshot.lua).
--   SELECT ... FROM a JOIN b (gathered)     Several do. The statement runs in a REPEATABLE READ transaction of its own.
--   BEGIN ISOLATION LEVEL REPEATABLE READ   The block's first statement takes a snapshot on every data source.
--
-- exec/statement_snapshot.lua serves the statements of READ COMMITTED transactions.
local heavy_reads = require "moonshard.exec.heavy_reads"
local isolation = require "moonshard.txn.isolation"
local operator = require "moonshard.plan.operator"
local read_set = require "moonshard.exec.read_set"

local consistent_read = {}

local REPEATABLE_READ = "repeatable read"

local function reads_in_one_step(route)
  local root = route.distributed.operator
  if operator.count_scatters(root) ~= 1 then return false end
  while root.kind ~= "finish" and root.inputs[1] and not root.inputs[2] do root = root.inputs[1] end
  return root.kind == "scatter" or not read_set.reads_in_place(route.plan)
end

---@return table<string, true> sources those that the statement is known to use
local function sources_of(route)
  local sources = {}
  local users = route.distributed and read_set.of(route.call, route.distributed, route.plan).sources or route.units
  for _, each in ipairs(users or {}) do sources[each.source] = true end
  return sources
end

local function reserve(session, needed, takes_all)
  local dispatcher, wanted = session.dispatcher, {}
  for _, source in ipairs(session.generation.rules.source_names) do
    if takes_all or needed[source] then
      wanted[#wanted + 1] = { source = source, pool = dispatcher:pool_for(source), is_needed = needed[source] }
    end
  end
  dispatcher.transaction:reserve(wanted)
end

local function reserving_later(session)
  -- The pools refer to the transaction, and must not keep an abandoned session from being collected.
  local weak = setmetatable({ session }, { __mode = "v" })
  return function() reserve(weak[1], {}, true) end
end

---@param route moonshard.Route
---@return boolean needs_transaction outside one, it has several steps that must share REPEATABLE READ snapshots
function consistent_read.needs_transaction(route)
  local dispatcher = route.call.session.dispatcher
  return route.distributed ~= nil and isolation.level(dispatcher.pools, dispatcher.settings.modes) == REPEATABLE_READ
end

---Call before a statement of a transaction runs. At REPEATABLE READ, the first one takes all the snapshots.
---@param route moonshard.Route
function consistent_read.before_statement(route)
  local session, plan = route.call.session, route.plan
  local transaction, pools = session.dispatcher.transaction, session.dispatcher.pools
  if not transaction or transaction.reserved or transaction.failed then return end
  if not pools.consistent_reads or pools.source_count == 1 then return end
  if isolation.level(pools, transaction.modes) ~= REPEATABLE_READ or not (session.block or route.distributed) then
    return
  end
  -- So far the branches have only read the catalog or changed settings, but that has given them snapshots.
  if not transaction.before_query then transaction:restart() end
  -- As on one server, LOCK TABLE can come before the snapshot.
  local only_locks = plan.kind == "ddl" and not (plan --[[@as moonshard.DdlPlan]]).writes
  if not only_locks then return reserve(session, sources_of(route), true) end
  transaction.before_query = reserving_later(session)
end

local function is_heavy(route)
  return heavy_reads.needs_transaction(route.distributed, route.call.session.dispatcher.pools.host)
end

---@param route moonshard.Route
---@return boolean applies it is a read of several nodes outside a transaction, for `consistent_read.run`
function consistent_read.applies(route)
  local plan, dispatcher = route.plan, route.call.session.dispatcher
  if not route.distributed or plan.kind ~= "read" or plan.locks or plan.may_write then return false end
  return (dispatcher.pools.consistent_reads or is_heavy(route)) and not dispatcher.transaction
    and isolation.level(dispatcher.pools, dispatcher.settings.modes) ~= "serializable"
end

local function repeatable_modes(dispatcher)
  return setmetatable({ transaction_isolation = REPEATABLE_READ }, { __index = dispatcher.settings.modes })
end

---Runs a write in a REPEATABLE READ transaction of its own.
---@param route moonshard.Route
---@param run fun(route: moonshard.Route): moonshard.Cursor calls `before_statement` first
---@return moonshard.Cursor
function consistent_read.run_isolated(route, run)
  local dispatcher = route.call.session.dispatcher
  return (dispatcher:in_transaction(repeatable_modes(dispatcher), run, route))
end

local function reserve_and_run(route, sources, run, ...)
  local session = route.call.session
  if session.dispatcher.pools.consistent_reads then reserve(session, sources, false) end
  return run(route, ...)
end

---Runs a read of several steps under snapshots of one moment. It can use no other sources than those given.
---@param route moonshard.Route
---@param sources table<string, true>
---@param run fun(route: moonshard.Route, ...: any): moonshard.Cursor?
---@param ... any
---@return moonshard.Cursor
function consistent_read.run_on(route, sources, run, ...)
  local dispatcher = route.call.session.dispatcher
  dispatcher.options.snapshots = "transaction"
  return dispatcher:in_read_transaction(repeatable_modes(dispatcher), reserve_and_run, route, sources, run, ...)
end

---@param route moonshard.Route
---@param run fun(route: moonshard.Route, ...: any): moonshard.Cursor
---@param ... any
---@return moonshard.Cursor
function consistent_read.run(route, run, ...)
  local dispatcher = route.call.session.dispatcher
  local host = dispatcher.pools.host
  local started = host.now()
  local rows
  if not dispatcher.settings.modes and dispatcher.pools.consistent_reads and not is_heavy(route)
    and reads_in_one_step(route) then
    dispatcher.options.snapshots = "step"
    rows = run(route, ...)
  else
    rows = consistent_read.run_on(route, sources_of(route), run, ...)
  end
  heavy_reads.note_time(assert(route.distributed), host.now() - started)
  return rows
end

return consistent_read
