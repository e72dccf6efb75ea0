-- Engines follow a resharding. The rows are moved by hand here, so that each step of the switch can be held open.
local config = require "moonshard.config"
local connections = require "moonshard.pg.connection"
local dispatchers = require "moonshard.exec.dispatcher"
local dump = require "moonshard.admin.dump"
local host = require "moonshard.standalone.host"
local moonshard = require "moonshard"
local pools = require "moonshard.exec.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local resharding = require "moonshard.exec.record.resharding"
local sandbox = require "moonshard.sandbox.postgres"
local switch_records = require "moonshard.exec.record.switch"

local SHARDED = [[
- !SHARDING
  tables:
    acct:
      actualDataNodes: ds_${0..%d}.%s
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}
  shardingAlgorithms:
    by_id: {type: MOD, props: {sharding-count: %d}}
]]
local TABLES = { { name = "acct" } }
local COUNT, POINT = "SELECT count(*) FROM acct", "SELECT count(*) FROM acct WHERE id = $1"

local function sharded(count, node)
  return "rules:\n" .. SHARDED:format(count - 1, node or "acct", count)
end

local function value(client, sql, ...)
  local rows, _, sqlstate = client:query(sql, ...)
  return sqlstate or rows[1] and select(2, next(rows[1])) or rows.affected_rows or "done"
end

local function await(is_done)
  local deadline = host.now() + 30
  while not is_done() do
    assert(host.now() < deadline, "waited in vain")
    host.sleep(0.01)
  end
end

describe("a resharding", function()
  local server, folder, databases, engines, rules, own_pools, command, node_name

  local function on(i, sql) return server:query(databases[i], sql).rows end

  local function file(name, count, text, more_sources)
    local lines = { "dataSources:" }
    for i = 1, count do lines[i + 1] = ("  ds_%d: {url: '%s'}"):format(i - 1, server:url(databases[i])) end
    return process.write_file(folder .. "/" .. name, table.concat(lines, "\n") .. "\n" .. (more_sources or "") .. text)
  end

  local function open(name)
    engines[#engines + 1] = assert(moonshard.load(folder .. "/" .. name))
    return engines[#engines]
  end

  -- As if their second of trust had passed.
  local function let_notice(...)
    for _, engine in ipairs { ... } do
      local reviewed_at = engine.current.records.reviewed_at
      for source in pairs(reviewed_at) do reviewed_at[source] = -math.huge end
    end
  end

  -- Ids 1 to 12 under the old rules, and staged for the new ones.
  local function prepare(old_count, new_count, node)
    node_name = node or "acct"
    file("old.yaml", old_count, old_count > 1 and sharded(old_count) or "")
    file("final.yaml", new_count, sharded(new_count, node))
    rules = config.load(file("new.yaml", new_count, sharded(new_count, node) .. "previous: old.yaml\n"))
    own_pools = pools.new(rules, host)
    command = dispatchers.new(own_pools)
    local old = open "old.yaml"
    assert(old:query "CREATE TABLE acct (id int PRIMARY KEY, n int)")
    assert(old:query "CREATE TABLE other (n int)")
    assert(old:query "INSERT INTO acct SELECT g, 0 FROM generate_series(1, 12) g")
    for i = 1, new_count do
      on(i, "CREATE TABLE staged (id int PRIMARY KEY, n int)")
      on(i, ("INSERT INTO staged SELECT g, 0 FROM generate_series(1, 12) g WHERE g %% %d = %d")
        :format(new_count, i - 1))
    end
    return old
  end

  local function close_fence()
    local units = switch_records.units(own_pools, rules, TABLES)
    command:begin()
    command:run(units.lock, true)
    return units
  end

  local function finish(units)
    for _, step in ipairs { { rules.previous, "acct", "retired" }, { rules, "staged", node_name } } do
      for _, source in ipairs(step[1].source_names) do
        command:run({ { source = source, sql = ("ALTER TABLE %s RENAME TO %s"):format(step[2], step[3]) } }, true)
      end
    end
    command:run(units.record, true)
    command:commit()
  end

  local function switch()
    resharding.announce(own_pools, rules, TABLES)
    finish(close_fence())
  end

  -- Starts a call, and returns once it waits for the switch.
  local function waiting(engine, fn, ...)
    local watch = engine.current.records.watch
    local began, real, is_waiting = host.now(), watch.await, false
    function watch.await(...)
      is_waiting = true
      return real(...)
    end
    local task = host.spawn(fn, ...)
    await(function() return is_waiting and watch.polled_as_of > began end)
    watch.await = nil
    return function() return select(2, assert(host.wait(task))) end
  end

  before_each(function()
    server, folder, engines = postgres.shared(), process.make_folder(), {}
    databases = { server:fresh_database(), server:fresh_database(), server:fresh_database() }
  end)
  after_each(function()
    for _, engine in ipairs(engines) do engine:close() end
    if command then command:close() end
    if own_pools then own_pools:close() end
    command, own_pools = nil, nil
    process.remove_folder(folder)
  end)

  it("is followed with no reload, by statements that meet the switch and by sessions that outlast it", function()
    local stale = prepare(2, 3)
    local engine, idle = open "new.yaml", open "new.yaml"
    assert.equal("ds_2", engine:plan(POINT, 2).units[1].source)
    local locker, early, first, late = engine:session(), engine:session(), engine:session(), engine:session()
    assert.same({ 1, 1, 12, 1 }, { value(engine, POINT, 2), value(idle, POINT, 2), value(stale, COUNT),
      value(engine, "UPDATE acct SET n = 0 WHERE id = 4") })
    assert.equal("ds_0", engine:plan(POINT, 2).units[1].source)
    assert(locker:query "SELECT pg_advisory_lock(1)")
    assert(early:query "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM other")
    assert(late:query "BEGIN; INSERT INTO other VALUES (1)")
    assert(first:query "BEGIN; SET LOCAL application_name = 'kept'")

    local id = resharding.announce(own_pools, rules, TABLES)
    assert.equal(id, resharding.announce(own_pools, rules, TABLES))
    assert.same({ "announced", id }, { resharding.status(own_pools, rules) })
    let_notice(engine, stale)
    assert.same({ 12, 12 }, { value(engine, COUNT), value(stale, COUNT) })
    local units = close_fence()
    assert.equal(0, value(engine, "SELECT count(*) FROM other"))
    local answers = {
      waiting(engine, value, engine, POINT, 2),
      waiting(engine, value, engine, COUNT),
      waiting(engine, value, engine, "INSERT INTO acct VALUES (14, 0), (16, 0)"),
      waiting(engine, value, first, "UPDATE acct SET n = 1 WHERE id = 2"),
      waiting(engine, value, late, POINT, 2),
      waiting(engine, function()
        local count = 0
        for _ in engine:session():rows "SELECT id FROM acct WHERE id <= 12" do count = count + 1 end
        return count
      end),
      waiting(stale, value, stale, POINT, 2),
    }
    finish(units)
    for i, answer in ipairs(answers) do answers[i] = answer() end
    assert.is_true(answers[2] == 12 or answers[2] == 14)
    assert.same({ 1, answers[2], 2, 1, "40001", 12, "0A000" }, answers)
    assert.equal("kept", value(first, "SELECT current_setting('application_name') FROM acct WHERE id = 2"))
    assert(first:query "COMMIT")
    assert.same({ { "2", "1" }, { "14", "0" } }, on(3, "SELECT * FROM acct WHERE id IN (2, 14) ORDER BY 1"))
    assert.same({ 0, "40001" }, { value(early, "SELECT count(*) FROM other"), value(early, POINT, 2) })
    for _, session in ipairs { early, late, locker } do
      assert(session:query "ROLLBACK")
      assert.equal(1, value(session, POINT, 2))
    end
    assert.is_true(value(locker, "SELECT pg_advisory_unlock(1)"))
    let_notice(idle)
    for _, each in ipairs { idle, open "new.yaml", open "final.yaml" } do
      assert.same({ 1, 14 }, { value(each, POINT, 2), value(each, COUNT) })
    end
    assert.same({ "0A000", "0A000" }, { value(stale, POINT, 6), value(open "old.yaml", COUNT) })
    assert.same({ "switched", id }, { resharding.status(own_pools, rules) })
    assert.equal("55000", postgres.failure_of(resharding.abandon, own_pools, rules).sqlstate)
    assert(engine:reload())
    assert.equal(14, value(engine, COUNT))
    assert(engine:reload(folder .. "/final.yaml"))
    assert.equal(1, value(locker, POINT, 14))
    assert.equal(0, process.run { "build/moonshard", "verify", folder .. "/new.yaml" }.status)
  end)

  it("gives new snapshots to a REPEATABLE READ transaction whose first statement meets the switch", function()
    prepare(2, 3)
    local engine = open "new.yaml"
    assert.equal(12, value(engine, COUNT))
    resharding.announce(own_pools, rules, TABLES)
    let_notice(engine)
    local units, session = close_fence(), engine:session()
    assert(session:query "BEGIN ISOLATION LEVEL REPEATABLE READ")
    local read = waiting(engine, value, session, "SELECT n FROM acct WHERE id = 4")
    -- The last change that the resharding carries over. The row moves from ds_0 to ds_1.
    on(2, "UPDATE staged SET n = 7 WHERE id = 4")
    finish(units)
    assert.same({ 7, 12 }, { read(), value(session, COUNT) })
    session:close()
  end)

  it("waits for a transaction that has passed the fence, refuses DDL, and can be abandoned", function()
    local old = prepare(2, 3)
    local engine = open "new.yaml"
    assert.equal(0, process.run { "build/moonshard", "verify", folder .. "/new.yaml" }.status)
    resharding.announce(own_pools, rules, TABLES)
    let_notice(old)
    for _, sql in ipairs { "TRUNCATE acct", "ALTER TABLE acct ADD m int", "CREATE INDEX ON acct (n)", "DROP TABLE acct",
      "DROP INDEX acct_pkey", "CREATE VIEW v AS SELECT * FROM acct", "CREATE TYPE mood AS ENUM ('sad')" } do
      for _, each in ipairs { engine, old } do
        local _, message, sqlstate = each:query(sql)
        assert.same({ "0A000", "being resharded" }, { sqlstate, tostring(message):match "being resharded" }, sql)
      end
    end
    assert(engine:query "ALTER TABLE other ADD m int")
    assert(engine:query "ANALYZE acct")

    local session = engine:session()
    assert(session:query "BEGIN; UPDATE acct SET n = 1 WHERE id = 2")
    local closing = host.spawn(close_fence)
    await(function()
      return on(1, "SELECT FROM pg_locks WHERE relation = 'moonshard.reshard_fence_v1'::regclass AND NOT granted")[1]
    end)
    assert.equal(1, value(session, "UPDATE acct SET n = 1 WHERE id = 4"))
    assert(session:query "COMMIT")
    assert(host.wait(closing))
    local answer = waiting(engine, value, engine, "SELECT sum(n) FROM acct")
    command:rollback()
    assert.equal(2, answer())

    local other = config.load(file("other.yaml", 3, sharded(3, "acct_0") .. "previous: old.yaml\n"))
    assert.equal("55000", postgres.failure_of(resharding.announce, own_pools, other, TABLES).sqlstate)
    resharding.abandon(own_pools, rules)
    assert.equal("none", (resharding.status(own_pools, rules)))
    assert.equal(12, value(engine, COUNT))
    assert(old:query "TRUNCATE acct")
  end)

  it("is not held up by a transaction that it has failed, which can go back to its savepoint", function()
    prepare(3, 2)
    local engine = open "new.yaml"
    local session = engine:session()
    assert(session:query "BEGIN; INSERT INTO other VALUES (1); SAVEPOINT s")
    -- Once it has run a few times, the engine takes no savepoint of its own for it.
    for _ = 1, 3 do assert.equal(1, value(session, POINT, 2)) end
    resharding.announce(own_pools, rules, TABLES)
    let_notice(engine)
    assert.equal(1, value(session, "UPDATE acct SET n = 1 WHERE id = 1"))
    local closing = host.spawn(close_fence)
    local FENCE = "SELECT FROM pg_locks WHERE relation = 'moonshard.reshard_fence_v1'::regclass "
      .. "AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND "
    await(function() return on(3, FENCE .. "granted")[1] and on(2, FENCE .. "NOT granted")[1] end)
    local answer = waiting(engine, value, session, POINT, 2)
    await(function() return not on(2, FENCE .. "NOT granted")[1] end)
    assert(host.wait(closing))
    command:rollback()
    assert.same({ "40001", "25P02" }, { answer(), value(session, COUNT) })
    assert(session:query "ROLLBACK TO s; COMMIT")
    assert.same({ 1, 0 }, { value(engine, "SELECT count(*) FROM other"), value(engine, "SELECT sum(n) FROM acct") })
  end)

  it("stops an engine with no rules, even if its statement has waited through the whole of it", function()
    local old = prepare(1, 2)
    assert(old:query("CREATE FUNCTION total() RETURNS bigint LANGUAGE plpgsql AS "
      .. "'BEGIN RETURN (SELECT count(*) FROM acct); END'"))
    local engine, caller, point = open "new.yaml", open "old.yaml", open "old.yaml"
    assert.same({ 12, 12, 12 }, { value(engine, COUNT), value(old, COUNT), value(caller, "SELECT total()") })
    for _ = 1, 3 do assert.equal(1, value(point, POINT, 1)) end
    local answers, is_released = {}, false
    for i, each in ipairs { engine, old, point } do
      local pool, is_held = each.pools.named.ds_0, false
      -- Holds up the statement's own connection, and lets the engine's checks through.
      function pool.acquire(self, ...)
        local connection = getmetatable(self).acquire(self, ...)
        if not debug.traceback():find "control_pool" then
          is_held, self.acquire = true, nil
          await(function() return is_released end)
          let_notice(each)
        end
        return connection
      end
      answers[i] = host.spawn(value, each, POINT, 1)
      await(function() return is_held end)
    end
    switch()
    is_released = true
    for i, task in ipairs(answers) do answers[i] = select(2, assert(host.wait(task))) end
    assert.same({ 1, "0A000", "0A000" }, answers)
    let_notice(caller)
    assert.same({ "0A000", "0A000" }, { value(caller, "SELECT total()"), value(open "old.yaml", POINT, 1) })
  end)

  it("stops dynamic SQL in an engine with no rules", function()
    local old = prepare(1, 2)
    assert(old:query("CREATE FUNCTION total(OUT n bigint) LANGUAGE plpgsql AS "
      .. "$$BEGIN EXECUTE 'SELECT count(*) FROM acct' INTO n; END$$"))
    local DELETE = "DO $$BEGIN EXECUTE 'DELETE FROM acct'; END$$"
    assert.equal(12, value(old, "SELECT total()"))
    switch()
    let_notice(old)
    for _, engine in ipairs { old, open "old.yaml" } do
      assert.same({ "0A000", "0A000" }, { value(engine, "SELECT total()"), value(engine, DELETE) })
      assert.equal(0, value(engine, "SELECT count(*) FROM other"))
    end
  end)

  -- Holds each call between its last check and the sending of `text`, until a whole resharding has passed.
  local function paused_through_switch(text, calls)
    local probe = connections.open(server:source("probe", databases[1]), host)
    local class, held, is_over = getmetatable(probe), {}, false
    local flush = class.flush
    probe:close()
    finally(function() class.flush = flush end)
    function class.flush(connection, ...)
      if not is_over and connection.channel.output:tostring():find(text, 1, true) then
        held[#held + 1] = connection
        await(function() return is_over end)
      end
      return flush(connection, ...)
    end
    local tasks = {}
    for i, call in ipairs(calls) do
      tasks[i] = host.spawn(call)
      await(function() return held[i] end)
    end
    resharding.announce(own_pools, rules, TABLES)
    resharding.await_engines(own_pools, rules)
    finish(close_fence())
    is_over = true
    for i, task in ipairs(tasks) do tasks[i] = select(2, assert(host.wait(task))) end
    return tasks
  end

  it("stops statements whose process was paused after its last check, also with only the old rules", function()
    prepare(2, 3)
    -- Its key leads to ds_0 under the old rules, and to ds_2 under the new ones.
    local ID, calls = 1000004, {}
    for i, call in ipairs {
      function(engine) return value(engine, "INSERT INTO acct VALUES ($1, 0)", ID) end,
      function(engine) return value(engine, POINT, ID) end,
      function(engine) return value(engine:session(), POINT, ID) end,
      function(engine)
        local session = engine:session()
        assert(session:query "BEGIN; INSERT INTO other VALUES (1)")
        local answer = value(session, "INSERT INTO acct VALUES ($1, 0)", ID)
        session:query "COMMIT"
        return answer
      end,
      -- A statement that has run before takes the short path of a transaction block.
      function(engine)
        local session, insert = engine:session(), "INSERT INTO acct VALUES ($1, 0)"
        assert(session:query "BEGIN")
        for id = 100, 104, 2 do assert.equal(1, value(session, insert, id)) end
        assert(session:query "ROLLBACK")
        assert(session:query "BEGIN; INSERT INTO other VALUES (2)")
        local answer = value(session, insert, ID)
        session:query "COMMIT"
        return answer
      end,
      function(engine)
        local ok, failure = pcall(function()
          for _ in assert(engine:session():rows("SELECT n FROM acct WHERE id = $1", ID)) do end
        end)
        return not ok and tostring(failure):match "rules" and "0A000"
      end,
    } do
      local engine = open "old.yaml"
      calls[i] = function()
        for _ = 1, 3 do assert.equal(1, value(engine, POINT, 2)) end
        return call(engine)
      end
    end
    local engine = open "new.yaml"
    assert.equal(12, value(engine, COUNT))
    calls[#calls + 1] = function() return value(engine, "INSERT INTO acct VALUES ($1, 7)", ID) end
    assert.same({ "0A000", "0A000", "0A000", "40001", "40001", "0A000", 1 },
      paused_through_switch(tostring(ID), calls))
    assert.equal(13, value(engine, COUNT))
    assert.same({ { "7" } }, on(3, "SELECT n FROM acct WHERE id > 12"))
  end)

  it("undoes a TRUNCATE whose process was paused after its last check", function()
    prepare(2, 3)
    local engine = open "old.yaml"
    assert.equal(12, value(engine, COUNT))
    local function truncate() return value(engine, "TRUNCATE acct") end
    assert.same({ "40001" }, paused_through_switch("LOCK TABLE ONLY acct", { truncate }))
    assert.equal(12, value(open "new.yaml", COUNT))
  end)

  it("stops a transaction that holds a connection, and cannot look for a switch", function()
    local session = prepare(2, 3):session()
    finally(function() session:close() end)
    assert.equal(1, value(session, POINT, 2))
    assert(session:query "BEGIN; SELECT FROM other")
    switch()
    local records = session.generation.records
    records.reviewed_at.ds_0, records.looks.ds_0.at = host.now() + 60, -math.huge
    assert.equal("40001", value(session, POINT, 2))
  end)

  it("fails a dump that has chosen its rules just before the switch", function()
    prepare(2, 3)
    resharding.announce(own_pools, rules, TABLES)
    local engine = open "new.yaml"
    function engine.follow_record()
      engine.follow_record = nil
      engine:follow_record()
      finish(close_fence())
    end
    local failure = postgres.failure_of(dump.run, engine, { pg_dump = server.bin .. "/pg_dump" }, error, function() end)
    assert.equal("40001", failure.sqlstate, failure.message)
  end)

  it("lets its switch begin only when older statements have ended, and needs no old source after it", function()
    prepare(3, 2)
    resharding.announce(own_pools, rules, TABLES)
    command:begin()
    command:run({ { source = "ds_0", sql = "LOCK other" } }, true)
    local older = host.spawn(on, 1, "SELECT FROM other, acct")
    await(function() return on(1, "SELECT FROM pg_locks WHERE relation = 'other'::regclass AND NOT granted")[1] end)
    for i = 1, 3 do on(i, "UPDATE moonshard.reshard_v1 SET announced_at = clock_timestamp() - interval '2.1 s'") end
    local is_over = false
    local awaiting = host.spawn(function()
      resharding.await_engines(own_pools, rules)
      is_over = true
    end)
    host.sleep(0.3)
    assert.is_false(is_over)
    command:rollback()
    assert(host.wait(older))
    assert(host.wait(awaiting))
    finish(close_fence())
    server:query("postgres", ("DROP DATABASE %s (FORCE)"):format(databases[3]))
    assert.equal(12, value(open "new.yaml", COUNT))
  end)

  it("keeps reads off a replica until that has replayed the switch", function()
    prepare(1, 2)
    local standby = sandbox.start { replica_of = server }
    finally(function() standby:stop() end)
    local function on_standby(sql) return postgres.run(server.source(standby, "direct", "postgres"), sql).count == 1 end
    local function catch_up()
      local position = on(1, "SELECT pg_current_wal_lsn()")[1][1]
      await(function() return on_standby(("SELECT WHERE pg_last_wal_replay_lsn() >= '%s'"):format(position)) end)
    end
    local text = process.read_file(folder .. "/new.yaml"):gsub("  ds_0: ([^\n]*)\n",
      ("  main: %%1\n  copy: {url: '%s'}\n"):format(standby:url(databases[1])))
    local group = "- !READWRITE_SPLITTING\n  dataSourceGroups:\n"
      .. "    ds_0: {writeDataSourceName: main, readDataSourceNames: [copy]}\n"
    process.write_file(folder .. "/replica.yaml", (text:gsub("previous:", group .. "%0")))
    local engine = open "replica.yaml"
    local WHERE = "SELECT current_setting('in_hot_standby') || n FROM acct WHERE id = 2"
    catch_up()
    assert.equal("on0", value(engine, WHERE))
    on_standby "SELECT pg_wal_replay_pause()"
    await(function() return on_standby "SELECT WHERE pg_get_wal_replay_pause_state() = 'paused'" end)
    resharding.announce(own_pools, rules, TABLES)
    let_notice(engine)
    assert.equal("off0", value(engine, WHERE))
    on(1, "UPDATE staged SET n = 7")
    switch()
    assert.same({ "off7", "off7" }, { value(engine, WHERE), value(open "replica.yaml", WHERE) })
    on_standby "SELECT pg_wal_replay_resume()"
    catch_up()
    await(function() return value(open "replica.yaml", WHERE) == "on7" end)
  end)

  it("needs previous rules that exist, have none of their own, and name each database alike", function()
    local function problem(text) return (select(2, moonshard.load(file("new.yaml", 2, text)))) end
    assert.matches("new.yaml:4: cannot read the previous rules: .*gone.yaml", problem "previous: gone.yaml\n")
    assert.matches("new.yaml:4: previous rules cannot have previous rules", problem "previous: new.yaml\n")
    file("old.yaml", 1, "colour: red\n")
    assert.matches("old.yaml:3: ", problem "previous: old.yaml\n")
    file("old.yaml", 0, ("  ds_0: {url: '%s'}\n  main: {url: '%s'}\n")
      :format(server:url "other", server:url(databases[2])))
    assert.matches('"ds_0" is .* in the previous rules: give another database', problem "previous: old.yaml\n")
    assert.matches('"ds_1" is called "main" in the previous rules', problem "previous: old.yaml\n")
    file("old.yaml", 1, "")
    local diff = process.run { "build/moonshard", "diff", file("new.yaml", 2, sharded(2) .. "previous: old.yaml\n") }
    assert.matches("acct: added", diff.stdout)
  end)
end)
