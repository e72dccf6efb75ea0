-- Spreads a heavy read's units over several connections to each source. The extra ones import the first one's snapshot,
-- and end with the read's own transaction. None is ever waited for.
local estimates = require "moonshard.exec.estimates"
local fanout = require "moonshard.pg.fanout"
local heavy_reads = require "moonshard.exec.heavy_reads"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"

local parallel = {}

-- In the units of PostgreSQL's planner: a scan of about 200,000 rows.
local MIN_COST = 4000
local REMEMBERED_SECONDS = 60

---@type table<moonshard.Operator, { is_costly: boolean, expires: number }>
local verdicts = setmetatable({}, { __mode = "k" })

-- A slow run alone proves little. It may have waited for a lock or a busy server, which more connections make worse.
local function is_costly(dispatcher, operator, unit)
  local now, verdict = dispatcher.pools.host.now(), verdicts[operator]
  if verdict and now < verdict.expires then return verdict.is_costly end
  local cost = estimates.figure(dispatcher:run({ estimates.question(unit) })[1], "Total Cost")
  verdicts[operator] = { is_costly = cost >= MIN_COST, expires = now + REMEMBERED_SECONDS }
  return verdicts[operator].is_costly
end

-- Half of a pool is left to others. PgBouncer has a pool of its own, where we might have to wait.
local function has_room(pool)
  return not pool.source.pgbouncer and 2 * (pool.in_use + 1) <= pool.source.pool.size and pool.slots:waiting() == 0
end

---@return moonshard.SourceSql[][] groups by source, for those with several units and room for another connection
local function groups_of(dispatcher, units)
  local groups, group_on = {}, {}
  for _, unit in ipairs(units) do
    local group = group_on[unit.source] or {}
    group_on[unit.source], group[#group + 1] = group, unit
    if #group == 2 and has_room(dispatcher:pool_for(unit.source)) then groups[#groups + 1] = group end
  end
  return groups
end

local function queue(leg, sql)
  leg.connection:queue(sql)
  table.insert(leg.places, 0)
end

---@return moonshard.Leg? leg for the extra connection of that name, which is opened if need be
local function leg_for(transaction, first, name, snapshot)
  local branch, commands = transaction.branch_on[name], transaction.commands
  if branch and branch.connection.reader then branch.connection.reader:settle() end
  if branch then return { source = first.source, branch = name, connection = branch.connection, places = {} } end
  if not has_room(first.pool) then return nil end
  local ok, opened = pcall(transaction.open_branch, transaction, first.source, first.pool)
  if not ok then return nil end
  transaction.branch_on[name], opened.done = opened, #commands
  table.insert(transaction.branches, opened)
  local leg = { source = first.source, branch = name, connection = opened.connection, places = {} }
  queue(leg, commands[1])
  queue(leg, "SET TRANSACTION SNAPSHOT " .. quote.string(snapshot))
  for i = 2, #commands do queue(leg, commands[i]) end
  return leg
end

-- An ALTER TABLE may be waiting for a lock of our first connection. If an extra one queued behind it, neither would
-- ever go on. So an extra connection takes its locks ahead, by parsing its units, and is left out if it has to wait.
local function queue_locking(leg, units)
  queue(leg, "SET LOCAL lock_timeout = 10")
  for _, unit in ipairs(units) do
    leg.connection:queue_description(unit.sql, unit.types)
    table.insert(leg.places, 0)
  end
  queue(leg, "SET LOCAL lock_timeout TO DEFAULT")
end

local function share_out(transaction, group, snapshot, most, share_of)
  local first, legs = transaction.branch_on[group[1].source], {}
  for i = 2, math.min(#group, most) do
    legs[#legs + 1] = leg_for(transaction, first, first.source .. "\0" .. i, snapshot)
  end
  for i, leg in ipairs(legs) do
    share_of[leg] = {}
    for j = i + 1, #group, #legs + 1 do table.insert(share_of[leg], group[j]) end
  end
  return legs
end

local function spread(dispatcher, transaction, groups, most)
  local all, exports, legs, share_of = {}, {}, {}, {}
  for i, group in ipairs(groups) do
    table.move(group, 1, #group, #all + 1, all)
    exports[i] = { source = group[1].source, sql = "SELECT pg_catalog.pg_export_snapshot()" }
  end
  -- The first connections lock everything first, so that they never wait for what an extra one holds.
  dispatcher:describe_all(all)
  for i, answer in ipairs(dispatcher:run(exports)) do
    local more = share_out(transaction, groups[i], result.first_column(answer)[1], most, share_of)
    table.move(more, 1, #more, #legs + 1, legs)
  end
  for _, leg in ipairs(legs) do queue_locking(leg, share_of[leg]) end
  fanout.exchange(dispatcher.pools.host, legs, {})
  for _, leg in ipairs(legs) do
    if leg.failure then transaction.branch_on[leg.branch] = nil end
    for _, unit in ipairs(leg.failure and {} or share_of[leg]) do unit.branch = leg.branch end
  end
end

---Gives some of the units a `branch`, if the plan was slow the last time and the server expects much work.
---@param call moonshard.Execution
---@param operator moonshard.ScatterOperator
---@param units moonshard.SourceSql[]
function parallel.assign(call, operator, units)
  if not heavy_reads.was_slow(assert(call.distributed)) then return end
  local dispatcher, most = call.session.dispatcher, call.session.generation.rules.limits.read_connections
  local plan = dispatcher.options.plan
  -- What a stored function locks cannot be locked ahead.
  if most == 1 or not (dispatcher.options.snapshots and plan) or dispatcher.pin or (plan.stored_code or {})[1] then
    return
  end
  local groups = groups_of(dispatcher, units)
  local transaction = groups[1] and is_costly(dispatcher, operator, groups[1][1]) and heavy_reads.transaction(call)
  if transaction then spread(dispatcher, transaction, groups, most) end
end

return parallel
