local Engine = require "moonshard.engine"
local config = require "moonshard.config"
local connections = require "moonshard.pg.connection"
local gate = require "moonshard.txn.gate"
local host = require "moonshard.standalone.host"
local random = require "moonshard.ffi.random"
local schema_check = require "moonshard.exec.catalog.schema_check"
local sessions = require "spec.support.sessions"
local world = require "spec.support.world"

local column = sessions.column

-- Accounts 0 and 2 are on ds_0, in two tables. Accounts 1 and 3 are on ds_1.
local RULES = [[
dataSources:
  ds_0: {url: "postgresql://127.0.0.1:1/ds_0"}
  ds_1: {url: "postgresql://127.0.0.1:1/ds_1"}
rules:
- !SHARDING
  autoTables:
    account:
      actualDataSources: ds_0, ds_1
      shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}
  shardingAlgorithms:
    by_id: {type: MOD, props: {sharding-count: 4}}
- !BROADCAST
  tables: [rate]
]]
local TOTAL = "SELECT sum(balance) FROM account"
local TWO_STEPS = "SELECT (SELECT sum(balance) FROM account WHERE id IN (0, 2)) + sum(balance) FROM account "
  .. "WHERE id IN (1, 3)"

describe("a consistent read", function()
  local w, opened

  local function database_of(source) return w.engine.rules.source_named[source].database end

  local function run(connection, ...)
    for _, sql in ipairs { ... } do
      connection:queue(sql)
      connection:flush()
      assert(connection:read())
      assert.is_nil(connection:finish())
    end
    return connection
  end

  local function connect(source, ...)
    opened[#opened + 1] = connections.open(w.server:source("raw", database_of(source)), host)
    return run(opened[#opened], ...)
  end

  local function new_session(rest, user)
    local rules = config.parse(RULES .. (rest or ""), "spec/fixtures/inline.yaml")
    for _, source in ipairs(rules.sources) do
      source.host, source.port, source.database = w.server.host, w.server.port, database_of(source.name)
      source.user, source.password = user or w.server.user, user and "secret" or w.server.password
    end
    opened[#opened + 1] = Engine.new(rules, host, {})
    return opened[#opened]:session()
  end

  local function await_waiter(source, relation)
    local sql = "SELECT FROM pg_locks WHERE NOT granted AND relation = $1::regclass "
      .. "AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    while w:on(source, sql, { relation }).count == 0 do host.sleep(0.005) end
  end

  local function await_end(connection)
    local sql = "SELECT FROM pg_stat_activity WHERE pid = " .. connection:pid()
    while w:on("ds_0", sql).count > 0 do host.sleep(0.02) end
  end

  local function transfer(from, to)
    assert(w.engine:query(("UPDATE account SET balance = balance + CASE id WHEN %d THEN -1 ELSE 1 END "
      .. "WHERE id IN (%d, %d)"):format(from, from, to)))
  end

  -- Commits half of a transfer, as a coordinator does, and returns the connection that has the other half.
  local function commit_half()
    local enter = { "LOCK moonshard.gate_v1 IN ROW EXCLUSIVE MODE", "SELECT nextval('moonshard.gate_v1_commits_seq')" }
    local rest = connect("ds_1", "BEGIN", "UPDATE account_1 SET balance = balance + 1", unpack(enter))
    run(connect("ds_0", "BEGIN", "UPDATE account_0 SET balance = balance - 1", unpack(enter)), "COMMIT")
    return rest
  end

  local function outcome(task) return select(2, assert(host.wait(task))) end

  setup(function()
    w = world.new { rules = RULES, setup = {
      "CREATE TABLE account (id int PRIMARY KEY, balance int)",
      "INSERT INTO account VALUES (0, 100), (1, 100), (2, 100), (3, 100)",
      "CREATE TABLE rate (percent int)",
      "INSERT INTO rate VALUES (5)",
    } }
  end)
  before_each(function() opened = {} end)
  after_each(function()
    for _, each in ipairs(opened) do each:close() end
    for _, pool in pairs(w.session.dispatcher.pools.named) do assert.equal(0, pool.in_use) end
  end)
  teardown(function() w:close() end)

  for _, sql in ipairs { TOTAL, TWO_STEPS } do
    it("waits for a commit that is half done: " .. sql, function()
      assert.equal("400", column(w.session, sql))
      local rest = commit_half()
      local read = host.spawn(column, w.session, sql)
      await_waiter("ds_1", "moonshard.gate_v1")
      run(rest, "COMMIT")
      assert.equal("400", outcome(read))
    end)

    it("takes no lock after a lull, yet notices the next commit: " .. sql, function()
      for _, pool in pairs(w.session.dispatcher.pools.named) do
        assert.equal("400", column(w.session, sql))
        gate.of(pool).changed_at = -math.huge
      end
      local shut = connect("ds_0", "BEGIN", "LOCK moonshard.gate_v1")
      assert.equal("400", column(w.session, sql))
      run(shut, "ROLLBACK")
      local rest = commit_half()
      local read = host.spawn(column, w.session, sql)
      await_waiter("ds_1", "moonshard.gate_v1")
      run(rest, "COMMIT")
      assert.equal("400", outcome(read))
    end)

    it("holds up no commit, and sees none that follows its start: " .. sql, function()
      local blocker = connect("ds_0", "BEGIN", "LOCK account_2")
      local read = host.spawn(column, w.session, sql)
      await_waiter("ds_0", "account_2")
      transfer(0, 1)
      run(blocker, "UPDATE account_2 SET balance = balance + 1", "UPDATE account_0 SET balance = balance - 1", "COMMIT")
      assert.equal("400", outcome(read))
    end)

    it("does not take a table that was rewritten meanwhile for empty: " .. sql, function()
      -- By then the check is prepared, and runs only after a change.
      for _ = 1, 8 do column(w.session, sql) end
      local blocker = connect("ds_0", "BEGIN", "LOCK account_2")
      local read = host.spawn(column, w.session, sql)
      await_waiter("ds_0", "account_2")
      run(blocker, "ALTER TABLE account_2 ALTER balance TYPE int USING balance + 0", "COMMIT")
      assert.equal("400", outcome(read))
    end)
  end

  it("has writers wait for a reader that holds the gate, under LOCAL too", function()
    for _, rest in ipairs { "", "transaction: {defaultType: LOCAL}\n" } do
      local session, reader = new_session(rest), connect("ds_1", "BEGIN", "LOCK moonshard.gate_v1 IN SHARE MODE")
      local before = w:on("ds_0", "SELECT xmin FROM account_0").rows
      local write = host.spawn(session.raw, session, "UPDATE account SET balance = balance WHERE id IN (0, 1)")
      await_waiter("ds_1", "moonshard.gate_v1")
      assert.same(before, w:on("ds_0", "SELECT xmin FROM account_0").rows)
      run(reader, "ROLLBACK")
      assert.equal(2, outcome(write).count)
    end
  end)

  it("waits in the process for a reader that is already at the gate", function()
    transfer(0, 1)
    local session = new_session()
    local other = opened[#opened]:session()
    local rest = commit_half()
    local first = host.spawn(column, session, TOTAL)
    await_waiter("ds_1", "moonshard.gate_v1")
    local pass = gate.of(session.dispatcher.pools:of "ds_1").pass
    pass.awaited_until = host.now() + 60
    local second = host.spawn(column, other, TOTAL)
    while pass.followers:waiting() == 0 do host.sleep(0.005) end
    run(rest, "COMMIT")
    assert.same({ "400", "400" }, { outcome(first), outcome(second) })
    assert.is_number(pass.released_at)
  end)

  it("has a writer make the gate while another host is halfway through making it", function()
    transfer(0, 1)
    w:on("ds_1", "DROP TABLE moonshard.gate_v1")
    for _, pool in pairs(w.session.dispatcher.pools.named) do gate.forget(pool) end
    local other, has_ended = connect("ds_1", "BEGIN", "CREATE SEQUENCE moonshard.gate_v1_commits_seq"), false
    local write = host.spawn(function()
      local answer = column(w.session, "UPDATE account SET balance = balance WHERE id IN (0, 1) RETURNING 1")
      has_ended = true
      return answer
    end)
    local blocked = ("SELECT FROM pg_stat_activity WHERE %d = ANY (pg_blocking_pids(pid))"):format(other:pid())
    while not has_ended and w:on("ds_1", blocked).count == 0 do host.sleep(0.005) end
    run(other, "ROLLBACK")
    assert.equal("1 1", outcome(write))
  end)

  it("keeps its snapshots through all the batches of a stream", function()
    local sql = "SELECT balance FROM account, generate_series(1, 3000) WHERE id <= (SELECT max(id) FROM account)"
    local total, count = 0, 0
    for row in w.session:rows(sql) do
      total, count = total + row.balance, count + 1
      if count % 3000 == 1 then transfer(3, 0) end
    end
    assert.same({ 12000, 400 * 3000 }, { count, total })
  end)

  for _, first in ipairs { "SET LOCAL work_mem = '5MB'", "SAVEPOINT s", "LOCK account IN ACCESS SHARE MODE" } do
    it("gives a REPEATABLE READ transaction the moment of its first query, after " .. first, function()
      local session = new_session()
      assert(session:raw "BEGIN ISOLATION LEVEL REPEATABLE READ")
      assert(session:raw(first))
      transfer(0, 1)
      local expected = column(w.session, "SELECT balance FROM account WHERE id IN (0, 1) ORDER BY id")
      local ours = column(session, "SELECT balance FROM account WHERE id = 0")
      transfer(0, 1)
      assert.equal(expected, ours .. " " .. column(session, "SELECT balance FROM account WHERE id = 1"))
      assert(session:raw "COMMIT")
    end)
  end

  describe("whose process pauses while it holds the gates", function()
    -- Once the gates are held, waits for a server to hang up.
    local function pause_once()
      local hold = gate.hold
      finally(function() gate.hold = hold end)
      function gate.hold(pools, branches, ...)
        gate.hold = hold
        hold(pools, branches, ...)
        await_end(branches[1].connection)
      end
      return function() return gate.hold == hold end
    end

    it("starts again if it is a write outside a transaction", function()
      local has_paused = pause_once()
      assert.equal("400", column(w.session,
        "UPDATE account SET balance = balance WHERE id = 0 RETURNING (" .. TOTAL .. ")"))
      assert.is_true(has_paused())
    end)

    it("fails with 40001 if its transaction is lost", function()
      local session = new_session()
      assert(session:raw "BEGIN; UPDATE account SET balance = balance WHERE id IN (0, 1)")
      pause_once()
      assert.equal("40001", column(session, TOTAL))
    end)
  end)

  it("leaves the user's own idle timeout as it is", function()
    local session = new_session()
    assert(session:raw "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '1h'")
    assert.equal("400", column(session, TOTAL))
    local connection = session.dispatcher.transaction.branch_on.ds_0.connection
    run(connection, "SET LOCAL idle_in_transaction_session_timeout = 1")
    await_end(connection)
    assert.equal("25P03", column(session, "SELECT balance FROM account WHERE id = 0"))
  end)

  it("fails with 40001 if it learns of a rewrite after it has streamed rows", function()
    local sql = ("SELECT '%s' FROM account LEFT JOIN rate ON true WHERE id IN (0, 1)"):format(("x"):rep(1e5))
    assert(w.session:raw(sql))
    -- With a check of the table's definition due, the rows would wait in portals until the rewrite was known.
    local checks_for = schema_check.checks_for
    finally(function() schema_check.checks_for = checks_for end)
    function schema_check.checks_for() end
    local blocker, count = connect("ds_0", "BEGIN", "LOCK rate"), 0
    local read = host.spawn(function()
      return select(2, pcall(function()
        for _ in w.session:rows(sql) do count = count + 1 end
      end))
    end)
    await_waiter("ds_0", "rate")
    run(blocker, "ALTER TABLE rate ALTER percent TYPE int USING percent + 0", "COMMIT")
    assert.equal("40001", outcome(read).sqlstate)
    assert.is_true(count > 0)
  end)

  it("serves a role that may only read", function()
    local role = "reader_" .. random.uuid(4, false)
    w:on("ds_0", ("CREATE ROLE %s LOGIN PASSWORD 'secret'"):format(role))
    w:on("ds_0", ("ALTER ROLE %s SET default_transaction_read_only = on"):format(role))
    for _, source in ipairs { "ds_0", "ds_1" } do
      w:on(source, "GRANT SELECT ON ALL TABLES IN SCHEMA public TO " .. role)
    end
    assert.equal("400", column(new_session(nil, role), TOTAL))
  end)

  it("passes no gate for one source, or with consistent-reads off", function()
    local rest = commit_half()
    assert(w.session:raw "SELECT sum(balance) FROM account WHERE id IN (1, 3)")
    assert.equal("399", column(new_session "props: {consistent-reads: false}\n", TOTAL))
    run(rest, "COMMIT")
  end)

  it("lets a point read see a commit whose branch was left prepared", function()
    local id, before = random.uuid(4, true), tonumber(column(w.session, "SELECT balance FROM account WHERE id = 1"))
    transfer(0, 1)
    transfer(1, 0)
    w.session.dispatcher.pools.recovery:stop()
    local identity = w:on("ds_0", [[SELECT concat_ws('.', system_identifier, oid,
      'moonshard.decision_v1'::regclass::oid)
      FROM pg_control_system(), pg_database WHERE datname = current_database()]]).rows[1][1]
    w:on("ds_0", ("INSERT INTO moonshard.decision_v1 VALUES ('%s', '{0.0:ds_1}')"):format(id))
    connect("ds_1", "BEGIN", "UPDATE account_1 SET balance = balance + 7",
      ("PREPARE TRANSACTION 'moonshard:1:%s:1:%s:ds_0'"):format(id, identity), "SELECT pg_sleep(0.11)")
    local session = new_session()
    -- With its timer out of the way, only the new connection can end the branch.
    session.dispatcher.pools.used = true
    assert.equal(tostring(before + 7), column(session, "SELECT balance FROM account WHERE id = 1"))
  end)
end)
