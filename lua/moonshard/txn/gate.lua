-- The commit gate: an empty table on each data source, whose lock keeps readers from taking their snapshots while a
-- transaction has committed on only some of its sources. docs/consistency.md describes the protocol.
--
--   writer, until it has committed:    LOCK gate_v1 IN ROW EXCLUSIVE MODE; SELECT nextval('gate_v1_commits_seq')
--   reader, until it has snapshots:    LOCK gate_v1 IN SHARE MODE
--
-- Writers do not block writers, nor readers readers. The sequence's value is the gate's *version*.
local control_connection = require "moonshard.pg.control_connection"
local errors = require "moonshard.util.errors"
local fanout = require "moonshard.pg.fanout"
local metadata = require "moonshard.pg.metadata"
local order = require "moonshard.txn.order"

local gate = {}

---@type moonshard.MetadataTable
local TABLE = {
  name = "gate_v1", columns = "commits bigserial", privileges = "UPDATE",
  needed_by = "a write to several data sources",
  -- LOCK needs the right to UPDATE, and roles that only read must lock it too. It has no rows to update.
  grants = { "GRANT UPDATE ON %s TO PUBLIC", "GRANT SELECT, USAGE ON %s_commits_seq TO PUBLIC" },
}

local NO_PRIVILEGE, LOCK_TIMED_OUT, READ_ONLY = "42501", "55P03", "25006"
-- A waiting reader blocks the writers that queue behind it, so it waits only briefly, and then stands aside.
local WAIT_MILLISECONDS, FIRST_PAUSE, LONGEST_PAUSE = 200, 0.01, 0.5
-- The server hangs up on a reader that holds the gate this long: its process has paused, or another source is stuck.
local HOLD_MILLISECONDS = 1500
local STILL_COMMITTING = 'data source "%s": a transaction is still committing there, so no consistent snapshot can be '
  .. "taken; if its process has died, `moonshard recover` ends it"

---What this process knows of one server's gate.
---@class moonshard.Gate
---@field table? string nil if there is none yet
---@field version? string as last read with the gate held
---@field read_at? number when that was
---@field changed_at? number when that version was first read

---A transaction on one data source, or a connection that is about to have one.
---@class moonshard.GateBranch
---@field source string
---@field pool moonshard.Pool
---@field connection moonshard.Connection

---@type table<moonshard.Pool, moonshard.Gate>
local gate_of = setmetatable({}, { __mode = "k" })

---@param pool moonshard.Pool
---@return moonshard.Gate? gate nil until `locate` has run
function gate.of(pool)
  return gate_of[pool]
end

---@param pool moonshard.Pool
function gate.forget(pool)
  gate_of[pool] = nil
end

local function note(pool, location)
  gate_of[pool] = { table = location.oid and location.table }
  return gate_of[pool]
end

---Looks for the gate, unless that is done. A reader need not make one: no writer has entered a gate that is not there.
---@param pools moonshard.Pools
---@param branch moonshard.GateBranch
---@return moonshard.Gate
function gate.locate(pools, branch)
  if gate_of[branch.pool] then return gate_of[branch.pool] end
  local connection = branch.connection
  return note(branch.pool, connection.status == "idle"
    and control_connection.borrow(connection, connection.channel.user_deadline, metadata.find, TABLE)
    or control_connection.run(branch.pool.source, pools.host, metadata.find, TABLE))
end

---@param schema string one that exists
---@return string sql what an administrator runs to make the gate, if it is not there
function gate.setup_sql(schema)
  local location = { schema = schema, table = schema .. "." .. TABLE.name, has_schema = true, user = "" }
  local sql = table.concat(metadata.creation_steps(TABLE, location), "; ")
  return sql:gsub("^CREATE TABLE", "%0 IF NOT EXISTS") .. ";"
end

local function run(pools, branch, commands)
  local leg, replies = { source = branch.source, connection = branch.connection, places = {} }, {}
  for i, sql in ipairs(commands) do
    branch.connection:queue(sql)
    leg.places[i] = i == #commands and 1 or 0
  end
  return fanout.exchange(pools.host, { leg }, replies), replies[1]
end

local function in_order(pools, branches)
  return order.sort(pools, table.move(branches, 1, #branches, 1, {}))
end

local function find_or_create(pools, pool)
  if gate_of[pool] and gate_of[pool].table then return gate_of[pool].table end
  if pools.lacks_gate then return nil end
  local ok, outcome = pcall(control_connection.run, pool.source, pools.host, metadata.create, TABLE)
  if ok then return note(pool, outcome).table end
  if pools.consistent_reads or not errors.is(outcome) or outcome.sqlstate ~= NO_PRIVILEGE then error(outcome, 0) end
  pools.lacks_gate = true
end

---For a reader that could not start over if a gate appeared while it took its snapshots.
---@param pools moonshard.Pools with consistent reads
---@param pool moonshard.Pool
---@return moonshard.Gate gate one that exists
function gate.ensure(pools, pool)
  find_or_create(pools, pool)
  return gate_of[pool]
end

---A writer's way into one gate.
---@class moonshard.GateEntry
---@field branch moonshard.Branch
---@field table string

---The gates that writers must hold until they end, in the order in which to enter them. A prepared transaction keeps
---the lock, even across a restart. Writers enter with `consistent-reads: false` too: other hosts may differ.
---@param pools moonshard.Pools
---@param writers moonshard.Branch[] with nothing left to run that could wait for a user's lock
---@return moonshard.GateEntry[]
function gate.entries(pools, writers)
  local entries = {}
  -- Every gate must exist before the first commit, or a reader could take "no gate" for "no such commit".
  for _, branch in ipairs(in_order(pools, writers)) do
    local name = find_or_create(pools, branch.pool)
    entries[#entries + 1] = name and { branch = branch, table = name }
  end
  return entries
end

---Queues an entry, so that it can share a round trip. If that fails, call `forget`.
---@param entry moonshard.GateEntry
---@return integer queued
function gate.queue_entry(entry)
  local connection = entry.branch.connection
  -- LOCK alone would not notice a schema that was made after the transaction began.
  connection:queue_analysis("TABLE " .. entry.table)
  connection:queue(("LOCK %s IN ROW EXCLUSIVE MODE"):format(entry.table))
  connection:queue(("SELECT pg_catalog.nextval('%s_commits_seq')"):format(entry.table))
  return 2
end

---Enters one gate in a round trip of its own.
---@param pools moonshard.Pools
---@param entry moonshard.GateEntry
function gate.enter(pools, entry)
  local branch, places = entry.branch, {}
  for i = 1, gate.queue_entry(entry) do places[i] = 0 end
  local leg = { source = branch.source, connection = branch.connection, places = places }
  local failure = fanout.exchange(pools.host, { leg }, {})
  if not failure then return end
  gate.forget(branch.pool)
  error(failure, 0)
end

---@param known moonshard.Gate one that exists
---@return string sql a query of the version. A sequence is read as it is now, whatever the snapshot.
function gate.version_sql(known)
  return ("SELECT last_value + is_called::pg_catalog.int4 AS version FROM %s_commits_seq"):format(known.table)
end

gate.RELEASE = { "ROLLBACK TO moonshard_gate", "RELEASE moonshard_gate" }

-- None of these takes a snapshot, as any SELECT would.
local function locking_commands(known, commands)
  commands[#commands + 1] = "SAVEPOINT moonshard_gate"
  commands[#commands + 1] = "SET LOCAL lock_timeout = " .. WAIT_MILLISECONDS
  commands[#commands + 1] = "SET LOCAL idle_in_transaction_session_timeout = " .. HOLD_MILLISECONDS
  commands[#commands + 1] = ("LOCK %s IN SHARE MODE"):format(known.table)
  return commands
end

---How a reader starts on each source and starts over, if its transactions are to begin at the gate.
---@class moonshard.GateStart
---@field begin string is run first, on a connection that is not in a transaction
---@field on_version fun(known: moonshard.Gate, reply: moonshard.Reply) gets the version, whose query takes the snapshot

-- The next round trip lets go of the gate, and so brings back the user's own idle timeout.
local function note_held(connection)
  local completed = connection.completed
  function connection.channel.holds_gate() return connection.completed == completed end
end

---@return any failure
---@return integer tried how many of the branches were asked
local function try_to_hold(pools, branches, gates, start)
  for i, branch in ipairs(branches) do
    local known = gates[branch]
    local commands = locking_commands(known, { start and branch.connection.status == "idle" and start.begin or nil })
    if start then commands[#commands + 1] = gate.version_sql(known) end
    local failure, reply = run(pools, branch, commands)
    if failure then return failure, i end
    note_held(branch.connection)
    if start then start.on_version(known, reply) end
  end
  return nil, #branches
end

local function explain(failure, known)
  if not errors.is(failure) then return failure end
  if failure.sqlstate == READ_ONLY then
    return errors.new(errors.sqlstate.refused, ('data source "%s" is a standby, which cannot take part in a '
      .. "consistent read of several sources: use the primary, or set `consistent-reads: false`")
      :format(failure.source))
  elseif failure.sqlstate == NO_PRIVILEGE then
    failure.message = ('data source "%s": %s; have an administrator run this on each: %s')
      :format(failure.source, failure.message, gate.setup_sql(known.table:match "^[^.]+"))
  end
  return failure
end

local function stand_aside(pools, branches, start)
  for _, sql in ipairs(start and { "ROLLBACK" } or gate.RELEASE) do
    local failure = fanout.run_on(pools.host, branches, sql)
    if failure then error(failure, 0) end
  end
end

---Has a reader hold several sources' gates at once, until it runs `gate.RELEASE` on each. It must do that promptly.
---@param pools moonshard.Pools
---@param branches moonshard.GateBranch[] with nothing queued; each is in a transaction, unless `start` is given
---@param gates table<moonshard.GateBranch, moonshard.Gate> theirs, which all exist
---@param start? moonshard.GateStart
---@param seconds? number how long to keep trying, if not for the connection timeout. It then raises 55P03.
function gate.hold(pools, branches, gates, start, seconds)
  local host, sorted, pause = pools.host, in_order(pools, branches), FIRST_PAUSE
  local started = host.now()
  while true do
    local failure, tried = try_to_hold(pools, sorted, gates, start)
    if not failure then return end
    ---@cast failure moonshard.Error
    if not errors.is(failure) or failure.sqlstate ~= LOCK_TIMED_OUT then
      error(explain(failure, gates[sorted[tried]]), 0)
    end
    stand_aside(pools, table.move(sorted, 1, tried, 1, {}), start)
    local shut = sorted[tried] --[[@as moonshard.GateBranch]]
    if host.now() - started >= (seconds or shut.pool.source.pool.connect_timeout) then
      failure.message = STILL_COMMITTING:format(shut.source)
      error(failure, 0)
    end
    -- The holder may be a prepared transaction whose coordinator has died.
    if pause > FIRST_PAUSE then pools.recovery:start() end
    host.sleep(pause)
    pause = math.min(4 * pause, LONGEST_PAUSE)
  end
end

return gate
