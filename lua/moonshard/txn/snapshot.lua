-- Takes one snapshot on each of several data sources, so that together they show each transaction whole or not at all.
--
-- There are two ways. The sure one holds all the commit gates (txn/gate.lua) while the snapshots are taken. The quick
-- one takes no lock: each source asserts that its gate still has the version that was once read under the lock. A
-- writer advances every version before it commits anywhere, so then no commit has even begun since.
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local fanout = require "moonshard.pg.fanout"
local gate = require "moonshard.txn.gate"
local gate_sharing = require "moonshard.txn.gate_sharing"
local on_change = require "moonshard.pg.on_change"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"

local snapshot = {}

-- A failed assertion costs a round trip and a line in the server's log, so it is risked only after this long a lull.
local QUIET_SECONDS = 0.25
local NO_SUCH_TABLE, NO_SUCH_SCHEMA = "42P01", "3F000"

local MARK = "moonshard: the snapshot must be taken again"
local FAIL_IF = "SELECT WHERE (CASE WHEN %s THEN '" .. MARK .. "' ELSE 'f' END)::pg_catalog.bool"
local HAS_NO_GATE = FAIL_IF:format([[EXISTS (SELECT FROM pg_catalog.pg_class c, pg_catalog.pg_namespace n
  WHERE c.relname = 'gate_v1' AND n.oid = c.relnamespace AND n.nspname IN ('moonshard', 'moonshard_commit'))]])
-- pg_class is read through the snapshot, but pg_relation_filenode sees the present.
local NOT_REWRITTEN = FAIL_IF:format([[EXISTS (SELECT FROM pg_catalog.pg_class WHERE relname IN (%s)
  AND relfilenode <> 0 AND relpersistence <> 't'
  AND relfilenode IS DISTINCT FROM pg_catalog.pg_relation_filenode(oid))]])

-- These statements have no columns, so no change of definitions can make them stale.
local function queue_prepared(connection, sql, params, unprepared_sql)
  local cache = not connection.needs_reset and connection.prepared
  local entry = cache and (cache:find(sql, 0) or cache:admit(sql, 0, ""))
  if entry then return connection:queue_prepared(entry, sql, params) end
  connection:queue(unprepared_sql or sql, params)
end

local function queue_unchanged(connection, known, version)
  if not known.table then return queue_prepared(connection, HAS_NO_GATE) end
  known.assertion = known.assertion or FAIL_IF:format("(" .. gate.version_sql(known) .. ") <> $1::pg_catalog.int8")
  queue_prepared(connection, known.assertion, { version })
end

local function note_version(host, known, reply)
  local version, now = result.raw(cursor.buffered(reply)).rows[1][1], host.now()
  if version ~= known.version then known.version, known.changed_at = version, now end
  known.read_at = now
end

-- A crash can set a sequence back, so a version holds only for connections that are older than its reading.
local function is_quiet(known, connection, now)
  return not known.table or known.read_at and connection.opened_at <= known.read_at
    and (known.read_at - known.changed_at >= QUIET_SECONDS or gate_sharing.is_kept(known, now))
end

---What is known of the gates when a snapshot is about to be taken.
---@class moonshard.Snapshot
---@field gates table<moonshard.GateBranch, moonshard.Gate> none if the read has one source; none for a replica
---@field versions table<moonshard.GateBranch, string> as they were before any snapshot
---@field held table<moonshard.GateBranch, true> the branches that hold their gate
---@field is_quiet boolean the quick way is likely to work

---@return moonshard.Snapshot
local function survey(pools, branches)
  local self = { gates = {}, versions = {}, held = {}, is_quiet = true }
  if not branches[2] then return self end
  for _, branch in ipairs(branches) do
    if branch.pool == pools.named[branch.source] then self.gates[branch] = gate.locate(pools, branch) end
  end
  local now = pools.host.now()
  for _, branch in ipairs(branches) do
    local known = self.gates[branch]
    self.versions[branch] = known and known.version
    if known and not is_quiet(known, branch.connection, now) then self.is_quiet = false end
  end
  return self
end

local function hold_gates(self, pools, branches, start, seconds)
  local gated = {}
  for _, branch in ipairs(branches) do
    if self.gates[branch] and self.gates[branch].table then gated[#gated + 1], self.held[branch] = branch, true end
  end
  -- Hear from every source first, so that one that is stuck is waited for with no gate held.
  if start and pools.source_count > 2 then
    local failure = fanout.run_on(pools.host, gated, start.begin, true)
    if failure then error(failure, 0) end
  end
  gate.hold(pools, gated, self.gates, start, seconds)
end

---Readies snapshots for transactions that have yet to begin. The caller must then send every branch what
---`snapshot.queue_start` queues, at once. Its own statements can follow in the same round trip.
---@param pools moonshard.Pools
---@param branches moonshard.GateBranch[] idle
---@param begin string a BEGIN at REPEATABLE READ
---@return moonshard.Snapshot
function snapshot.open(pools, branches, begin)
  local self = survey(pools, branches)
  if not self.is_quiet and gate_sharing.follow(pools.host, self.gates) then self = survey(pools, branches) end
  if self.is_quiet then return self end
  local start = { begin = begin, on_version = function(known, reply) note_version(pools.host, known, reply) end }
  gate_sharing.lead(pools, self.gates, function() hold_gates(self, pools, branches, start) end)
  return self
end

---@param self moonshard.Snapshot
---@param branch moonshard.GateBranch
---@param begin string
---@return integer queued
function snapshot.queue_start(self, branch, begin)
  local connection, known = branch.connection, self.gates[branch]
  queue_prepared(connection, self.held[branch] and gate.RELEASE[1] or begin)
  if self.held[branch] or not known then return 1 end
  queue_unchanged(connection, known, self.versions[branch])
  return 2
end

---Takes the snapshots of REPEATABLE READ transactions that have begun, and have run no query.
---@param pools moonshard.Pools
---@param branches moonshard.GateBranch[] with nothing queued
---@param options { is_last_try: boolean?, seconds: number? } the caller cannot start over; how long to wait at a gate
function snapshot.take(pools, branches, options)
  local self, legs, replies = survey(pools, branches), {}, {}
  if options.is_last_try or not self.is_quiet then hold_gates(self, pools, branches, nil, options.seconds) end
  for i, branch in ipairs(branches) do
    local connection, known, places = branch.connection, self.gates[branch], { 0 }
    if self.held[branch] then
      connection:queue(gate.version_sql(known))
      for _, sql in ipairs(gate.RELEASE) do connection:queue(sql) end
      places = { i, 0, 0 }
    elseif known then
      queue_unchanged(connection, known, self.versions[branch])
    else
      connection:queue("SELECT")
    end
    legs[i] = { source = branch.source, connection = connection, places = places }
  end
  local failure = fanout.exchange(pools.host, legs, replies)
  if failure then error(failure, 0) end
  for i, reply in pairs(replies) do note_version(pools.host, self.gates[branches[i]], reply) end
end

local function run_at_gates(pools, branches, gates, command_of)
  gate.hold(pools, branches, gates)
  local legs = {}
  for i, branch in ipairs(branches) do
    legs[i] = { source = branch.source, connection = branch.connection, places = {} }
    for j, sql in ipairs { command_of[branch], unpack(gate.RELEASE) } do
      branch.connection:queue(sql)
      legs[i].places[j] = 0
    end
  end
  local failure = fanout.exchange(pools.host, legs, {})
  if failure then error(failure, 0) end
end

---Takes snapshots inside open READ COMMITTED transactions. A failed assertion would abort those, so it holds the gates.
---@param pools moonshard.Pools
---@param branches moonshard.GateBranch[] with nothing queued
---@param command_of table<moonshard.GateBranch, string> takes the snapshot. It must wait for no lock, and runs under a
---savepoint that is then rolled back.
function snapshot.at_one_moment(pools, branches, command_of)
  local gates = {}
  for _, branch in ipairs(branches) do gates[branch] = gate.ensure(pools, branch.pool) end
  -- LOCK alone would not notice a schema that was made after the transaction began.
  for branch, known in pairs(gates) do branch.connection:queue_analysis("SELECT FROM " .. known.table) end
  local ok, failure = pcall(run_at_gates, pools, branches, gates, command_of)
  if ok then return end
  -- The user may take long to roll back, and commits must not wait for that.
  for _, branch in ipairs(branches) do
    branch.connection:discard()
    gate.forget(branch.pool)
  end
  fanout.run_on(pools.host, branches, gate.RELEASE[1])
  error(failure, 0)
end

---A check to follow a read. After TRUNCATE, or an ALTER TABLE that rewrites it, a table looks empty to an older
---snapshot. One server takes a statement's locks before its snapshot, but ours comes first.
---@class moonshard.RewriteCheck
---@field sql string
---@field on_change? string a rewrite that the connection saw in an earlier transaction is older than the snapshot

---@param tables string[] physical names
---@param qualified? string[] the same, quoted and with their schemas, if those are known
---@return moonshard.RewriteCheck
function snapshot.rewrite_check(tables, qualified)
  local names = {}
  for i, name in ipairs(tables) do names[i] = quote.string(name) end
  local sql = NOT_REWRITTEN:format(table.concat(names, ", "))
  return { sql = sql, on_change = qualified and on_change.sql(table.concat(qualified, ", "), sql) }
end

---@param connection moonshard.Connection
---@param check moonshard.RewriteCheck
function snapshot.queue_rewrite_check(connection, check)
  queue_prepared(connection, check.on_change or check.sql, nil, check.sql)
end

---Queues the end of a transaction that `queue_start` began.
---@param connection moonshard.Connection
function snapshot.queue_commit(connection)
  queue_prepared(connection, "COMMIT")
end

---@param failure any
---@return boolean is_stale taking the snapshots again, after `snapshot.distrust`, will probably mend it
function snapshot.is_stale(failure)
  if not (errors.is(failure) and failure.source) then return false end
  local sqlstate, message = failure.sqlstate, failure.message
  return failure.lost_snapshot or message:find(MARK, 1, true) ~= nil
    or sqlstate == NO_SUCH_TABLE and message:find("gate_v1", 1, true) ~= nil
    or sqlstate == NO_SUCH_SCHEMA and message:find("moonshard", 1, true) ~= nil
end

---Has the next snapshots look for the gates again, and hold them.
---@param pools moonshard.Pools
function snapshot.distrust(pools)
  for _, pool in pairs(pools.named) do gate.forget(pool) end
  gate_sharing.suspend(pools)
end

---@param failure any
---@return any failure 40001 in place of a stale one, and still stale; any other as it is
function snapshot.explain(failure)
  -- A missing schema can be the user's own.
  if not snapshot.is_stale(failure) or failure.lost_snapshot or failure.sqlstate == NO_SUCH_SCHEMA then
    return failure
  end
  local explained = errors.new(errors.sqlstate.serialization_failure,
    ('data source "%s": could not keep a consistent snapshot; try again'):format(failure.source))
  explained.source, explained.lost_snapshot = failure.source, true
  return explained
end

return snapshot
