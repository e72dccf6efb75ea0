local cqueues = require "cqueues"
local dispatchers = require "moonshard.exec.dispatcher"
local host = require "moonshard.standalone.host"
local moonshard = require "moonshard"
local pools = require "moonshard.exec.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local random = require "moonshard.ffi.random"
local sandbox = require "moonshard.sandbox.postgres"

local failure_of = postgres.failure_of

describe("atomic commit", function()
  local server, a, b, folder, opened

  local function scalar(database, sql)
    return server:query(database, sql).rows[1][1]
  end

  local function counts(relation)
    local sql = "SELECT count(*)::int FROM " .. (relation or "t")
    return { tonumber(scalar(a, sql)), tonumber(scalar(b, sql)) }
  end

  local function prepared()
    return counts("pg_prepared_xacts WHERE database = current_database()")
  end

  local function source(name, database, user)
    local described = server:source(name, database, { size = 1 })
    if user then described.user, described.password = user, "secret" end
    return described
  end

  local function link_to(sources, commit)
    opened[#opened + 1] = pools.new({ sources = sources or { source("a", a), source("b", b) }, commit = commit }, host)
    return dispatchers.new(opened[#opened])
  end

  -- Takes a source's name and a statement, in turn.
  local function write(dispatcher, ...)
    local units, words = {}, { ... }
    for i = 1, #words, 2 do units[#units + 1] = { source = words[i], sql = words[i + 1] } end
    return dispatcher:run(units, true)
  end

  local function write_both(dispatcher, id)
    local sql = ("INSERT INTO public.t VALUES (%d)"):format(id)
    return write(dispatcher, "a", sql, "b", sql)
  end

  local function new_role()
    local name = "role_" .. random.uuid(4, false)
    server:query(a, ("CREATE ROLE %s LOGIN PASSWORD 'secret'"):format(name))
    for _, database in ipairs { a, b } do server:query(database, "GRANT ALL ON t TO " .. name) end
    return name
  end

  local function rules_file(urls, rest)
    local lines = { "dataSources:" }
    for i = 1, #urls, 2 do lines[#lines + 1] = ('  %s: {url: "%s"}'):format(urls[i], urls[i + 1]) end
    return process.write_file(folder .. "/rules.yaml", table.concat(lines, "\n") .. "\n" .. (rest or ""))
  end

  local function engine_on(urls, rest)
    opened[#opened + 1] = assert(moonshard.load(rules_file(urls or { "a", server:url(a), "b", server:url(b) }, rest)))
    return opened[#opened]
  end

  local function summary(report)
    return { report.committed, report.rolled_back, report.pending, report.foreign, report.cleaned }
  end

  local function database_id(database)
    return scalar(database, [[SELECT system_identifier || '.' || oid FROM pg_control_system(), pg_database
      WHERE datname = current_database()]])
  end

  local function prepare(database, gid, sql)
    local connection = require("moonshard.pg.connection").open(source("raw", database), host)
    for _, each in ipairs { "BEGIN", sql, ("PREPARE TRANSACTION '%s'"):format(gid) } do connection:queue(each) end
    connection:flush()
    for _ = 1, 3 do assert(connection:read()) end
    connection:close()
  end

  -- What a dead coordinator leaves on b, spelt as docs/recovery.md gives version 1 of the format.
  local function leave_behind(id, decided)
    if scalar(a, "SELECT to_regclass('moonshard.decision_v1') IS NULL") == "t" then
      server:query(a, [[CREATE SCHEMA moonshard
        CREATE TABLE decision_v1 (id uuid PRIMARY KEY, participants text[] NOT NULL)]])
    end
    local uuid = random.uuid(4, true)
    local identity = database_id(a) .. "." .. scalar(a, "SELECT 'moonshard.decision_v1'::regclass::oid")
    local decision = ("INSERT INTO moonshard.decision_v1 VALUES ('%s', '{%s:b}')"):format(uuid, database_id(b))
    local dispatcher = link_to()
    dispatcher:atomically(function()
      if decided then write(dispatcher, "a", decision) end
      prepare(b, ("moonshard:1:%s:1:%s:a"):format(uuid, identity), ("INSERT INTO t VALUES (%d)"):format(id))
    end)
    dispatcher.pools:close()
    return decision
  end

  -- The URL of a database that is not there.
  local nowhere

  setup(function()
    server, folder = postgres.shared(), process.make_folder()
  end)

  before_each(function()
    a, b, opened = server:fresh_database(), server:fresh_database(), {}
    for _, database in ipairs { a, b } do
      server:query(database, "CREATE TABLE t (id int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    end
    nowhere = server:url(a .. "_missing")
  end)

  after_each(function()
    for _, each in ipairs(opened) do each:close() end
    assert.same({ 0, 0 }, prepared())
  end)

  teardown(function() process.remove_folder(folder) end)

  it("stays out of the search path of a role called moonshard", function()
    server:query(a, "CREATE ROLE moonshard SUPERUSER LOGIN PASSWORD 'secret'")
    finally(function() server:query(a, "ALTER ROLE moonshard RENAME TO retired") end)
    local dispatcher = link_to { source("a", a, "moonshard"), source("b", b, "moonshard") }
    write_both(dispatcher, 1)
    write(dispatcher, "a", "CREATE TABLE later ()", "b", "CREATE TABLE later ()")
    assert.same({ 0, 0 }, counts("public.later"))
    assert.equal("2", scalar(a, "SELECT count(*) FROM moonshard_commit.decision_v1"))
    assert.equal(2, dispatcher.pools.recovery:run().cleaned)
  end)

  it("makes its table on first need, with pools of one, while others do the same", function()
    local tasks = {}
    for id = 1, 6 do tasks[id] = host.spawn(write_both, link_to(), id) end
    for _, task in ipairs(tasks) do assert(host.wait(task)) end
    assert.same({ 6, 6 }, counts())
    assert.same({ 1, 0 }, counts("pg_class WHERE relname = 'decision_v1'"))
    assert.equal(("{%s:b}"):format(database_id(b)), scalar(a, "SELECT participants FROM moonshard.decision_v1"))
    assert.same({ 0, 0, 0, 0, 6 }, summary(engine_on():recover()))
  end)

  it("commits plainly when only one source changed anything, or under LOCAL", function()
    write(link_to(), "a", "DELETE FROM t", "b", "INSERT INTO t VALUES (1)")
    write_both(link_to(nil, engine_on(nil, "transaction: {defaultType: LOCAL}").rules.commit), 2)
    assert.same({ 1, 2 }, counts())
    assert.same({ 0, 0 }, counts("pg_class WHERE relname = 'decision_v1'"))
    -- A pass of recovery could delete the decision before it is counted.
    local atomic = engine_on(nil, "transaction: {defaultType: XA, recoveryIntervalMilliseconds: 0}")
    write_both(link_to(nil, atomic.rules.commit), 3)
    assert.equal("1", scalar(a, "SELECT count(*) FROM moonshard.decision_v1"))
  end)

  it("commits two sources that are one database", function()
    write(link_to { source("a", a), source("b", a), source("c", a) },
      "a", "INSERT INTO t VALUES (1)", "b", "INSERT INTO t VALUES (2)", "c", "INSERT INTO t VALUES (3)")
    assert.same({ 3, 0 }, counts())
  end)

  it("keeps a pooler's server from the PREPARE of a branch to its end", function()
    local sources, statuses = { source("a", a), source("b", b), source("c", b) }, {}
    for _, each in ipairs(sources) do each.pgbouncer = true end
    local dispatcher = link_to(sources)
    dispatcher:atomically(function()
      write_both(dispatcher, 1)
      local connection = dispatcher.transaction.branch_on.b.connection
      function connection:flush(shielded)
        statuses[self.status] = true
        return getmetatable(self).flush(self, shielded)
      end
    end)
    assert.same({ open = true }, statuses)
    assert.same({ 1, 1 }, counts())
    assert.equal("0A000", failure_of(write, dispatcher,
      "a", "INSERT INTO t VALUES (2)", "b", "INSERT INTO t VALUES (2)", "c", "CREATE TEMP TABLE x ()").sqlstate)
    write_both(dispatcher, 3)
    assert.same({ 2, 2 }, counts())
  end)

  -- b's connection breaks just before its COMMIT PREPARED, and no new one can be opened.
  local function lose_b_after_prepare(dispatcher)
    local connection = dispatcher.transaction.branch_on.b.connection
    function connection:queue(sql, ...)
      if sql:find "^COMMIT PREPARED" then
        server:query("postgres", ("ALTER DATABASE %s ALLOW_CONNECTIONS false"):format(b))
        server:query("postgres", ("SELECT pg_terminate_backend(pid, 20000) FROM pg_stat_activity WHERE datname = '%s'")
          :format(b))
      end
      return getmetatable(self).queue(self, sql, ...)
    end
  end

  it("neither reports success nor frees an advisory lock while a participant's share is invisible", function()
    local home = server:fresh_database()
    server:query(home, "CREATE SCHEMA moonshard CREATE TABLE lock_source_v1 ()")
    local dispatcher = link_to { source("home", home), source("a", a), source("b", b) }
    local failure = failure_of(dispatcher.atomically, dispatcher, function()
      dispatcher:run { { source = "home", sql = "SELECT pg_advisory_xact_lock(7)" } }
      dispatcher.transaction.branch_on.home.commits_last = true
      write_both(dispatcher, 1)
      lose_b_after_prepare(dispatcher)
    end)
    assert.equal("08007", failure.sqlstate)
    assert.matches('is committed, but may not be visible on data source "b"', failure.message)
    assert.same({ 0, 0, 1, 0, 0 }, summary(dispatcher.pools.recovery:run()))
    assert.equal("f", scalar(home, "SELECT pg_try_advisory_xact_lock(7)"))
    server:query("postgres", ("ALTER DATABASE %s ALLOW_CONNECTIONS true"):format(b))
    assert.same({ 2, 0, 0, 0, 1 }, summary(dispatcher.pools.recovery:run()))
    assert.equal("t", scalar(home, "SELECT pg_try_advisory_xact_lock(7)"))
    assert.same({ 1, 1 }, counts())
  end)

  it("knows the server's default isolation level with one data source", function()
    server:query(a, ("ALTER DATABASE %s SET default_transaction_isolation = 'repeatable read'"):format(a))
    local dispatcher = link_to { source("a", a) }
    dispatcher:atomically(function()
      write(dispatcher, "a", "INSERT INTO t VALUES (1)")
      assert.is_true(dispatcher.transaction:keeps_snapshot())
    end)
  end)

  it("gives a deferred constraint's own SQLSTATE, wherever it fails", function()
    local good, bad = "INSERT INTO t VALUES (1)", "INSERT INTO t VALUES (1), (1)"
    assert.equal("23505", failure_of(write, link_to(), "a", bad, "b", good).sqlstate)
    assert.equal("23505", failure_of(write, link_to(), "a", good, "b", bad).sqlstate)
    assert.same({ 0, 0 }, counts())
  end)

  it("rolls back the prepared branches when another cannot be prepared", function()
    local dispatcher = link_to { source("a", a), source("b", b), source("c", b) }
    assert.equal("0A000", failure_of(write, dispatcher,
      "a", "INSERT INTO t VALUES (1)", "b", "INSERT INTO t VALUES (1)", "c", "CREATE TEMP TABLE x ()").sqlstate)
    assert.same({ 0, 0 }, counts())
  end)

  for _, level in ipairs { "REPEATABLE READ", "SERIALIZABLE" } do
    it("commits under " .. level .. ", with a snapshot older than its table", function()
      local dispatcher, set = link_to(), "SET TRANSACTION ISOLATION LEVEL " .. level
      for id = 1, 2 do
        dispatcher:atomically(function()
          write(dispatcher, "a", set, "b", set)
          write_both(dispatcher, id)
        end)
      end
      assert.same({ 2, 2 }, counts())
    end)
  end

  for _, loser in ipairs { "a", "b" } do
    it("undoes everything after a serialization failure on " .. loser, function()
      local dispatcher, rival = link_to(), link_to()
      local function skew(on, id)
        write(on, loser, "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", loser, "TABLE t",
          loser, ("INSERT INTO t VALUES (%d)"):format(id))
      end
      assert.equal("40001", failure_of(dispatcher.atomically, dispatcher, function()
        write(dispatcher, "a", "SHOW role", "b", "SHOW role")
        skew(dispatcher, 1)
        write_both(dispatcher, 2)
        rival:atomically(skew, rival, 3)
      end).sqlstate)
      assert.same({ 0, 0 }, counts("t WHERE id < 3"))
    end)
  end

  it("is not misled by the user's role and search path", function()
    local dispatcher, role = link_to(), new_role()
    server:query(a, "CREATE FUNCTION set_config(text, text, bool) RETURNS text LANGUAGE sql AS 'SELECT (1/0)::text'")
    for id, scope in ipairs { "LOCAL", "SESSION" } do
      dispatcher:atomically(function()
        for _, name in ipairs { "a", "b" } do
          write(dispatcher, name, ("SET %s ROLE %s"):format(scope, role), name,
            "SET LOCAL search_path = public, pg_catalog")
        end
        write_both(dispatcher, id)
      end)
    end
    assert.same({ 2, 2 }, counts())
  end)

  it("names the SQL that gives an ordinary role what it needs", function()
    for id = 1, 2 do
      local role = new_role()
      local dispatcher = link_to { source("a", a, role), source("b", b, role) }
      local failure = failure_of(write_both, dispatcher, id)
      assert.equal("42501", failure.sqlstate)
      assert.equal(id == 1, failure.message:find("CREATE SCHEMA") ~= nil)
      for sql in failure.message:match("on each: (.*)"):gmatch "[^;]+" do
        for _, database in ipairs { a, b } do server:query(database, sql) end
      end
      write_both(dispatcher, id)
      assert.same({ id, id }, counts())
      local report = dispatcher.pools.recovery:run()
      assert.same({ 1, {} }, { report.cleaned, report.failures })
    end
  end)

  it("names max_prepared_transactions and the way out", function()
    local plain = sandbox.start { settings = { max_prepared_transactions = 0 } }
    local sources = { source("a", a), server.source(plain, "b", "postgres") }
    postgres.run(sources[2], "CREATE TABLE t (id int)")
    local failure = failure_of(write_both, link_to(sources), 1)
    write_both(link_to(sources, { best_effort = true }), 2)
    local rows = postgres.run(sources[2], "TABLE t").count
    plain:stop()
    assert.equal("55000", failure.sqlstate)
    assert.matches('"b": max_prepared_transactions is 0.*transaction: {defaultType: LOCAL}', failure.message)
    assert.same({ 1, 1 }, { counts()[1], rows })
  end)

  it("rolls back when a cancel ends a participant's wait for its synchronous standby", function()
    local lonely = sandbox.start { settings = { synchronous_standby_names = "absent", synchronous_commit = "local" } }
    finally(function() lonely:stop() end)
    local sources = { source("a", a), server.source(lonely, "b", "postgres") }
    local function count(relation) return postgres.run(sources[2], "SELECT FROM " .. relation).count end
    postgres.run(sources[2], "CREATE TABLE t (id int)")
    local dispatcher, controller, failure = link_to(sources), cqueues.new(), nil
    dispatcher.deadline:begin_call()
    controller:wrap(function() failure = failure_of(write_both, dispatcher, 1) end)
    controller:wrap(function()
      repeat cqueues.sleep(0.01) until count "pg_stat_activity WHERE wait_event = 'SyncRep'" == 1
      dispatcher.deadline:ring()
    end)
    assert(controller:loop(60))
    assert.equal("57014", failure.sqlstate)
    assert.same({ 0, 0, 0 }, { counts()[1], count "t", count "pg_prepared_xacts" })
  end)

  describe("recovery", function()
    it("follows the decisions, under any names and order of the sources", function()
      leave_behind(1, true)
      leave_behind(2, false)
      local engine = engine_on { "a", server:url(b), "z", server:url(a), "again", server:url(b) }
      assert.same({ 1, 1, 0, 0, 1 }, summary(engine:recover()))
      assert.equal("1", scalar(b, "SELECT sum(id) FROM t"))
      assert.same({ passes = 1, failed_passes = 0, committed = 1, rolled_back = 1, cleaned = 1, pending = 0 },
        engine.pools.recovery.totals)
    end)

    it("waits for a decider that is still open", function()
      local decision, dispatcher, engine = leave_behind(1, false), link_to(), engine_on()
      dispatcher:atomically(function()
        write(dispatcher, "a", decision)
        assert.same({ 0, 0, 1, 0, 0 }, summary(engine:recover()))
      end)
      assert.same({ 1, 0, 0, 0, 1 }, summary(engine:recover()))
    end)

    it("does not take a copy of the decider for the decider", function()
      local decision, copy = leave_behind(1, false), a .. "_copy"
      server:query("postgres", ("CREATE DATABASE %s TEMPLATE %s"):format(copy, a))
      server:query(a, decision)
      assert.same({ 0, 0, 0, 1, 0 }, summary(engine_on({ "a", server:url(copy), "b", server:url(b) }):recover()))
      assert.same({ 1, 0, 0, 0, 1 }, summary(engine_on():recover()))
    end)

    it("leaves alone what is not its own", function()
      local gids = { "someone's", "moonshard:2:later" }
      for _, gid in ipairs(gids) do prepare(b, gid:gsub("'", "''"), "SELECT") end
      assert.same({ 0, 0, 0, 1, 0 }, summary(engine_on():recover()))
      for _, gid in ipairs(gids) do server:query(b, ("ROLLBACK PREPARED '%s'"):format(gid:gsub("'", "''"))) end
    end)

    it("keeps a branch while its decider is away, and a decision while its participant is", function()
      leave_behind(1, true)
      local report = engine_on({ "a", nowhere, "b", server:url(b) }):recover()
      assert.same({ 0, 0, 1, 0, 0 }, summary(report))
      assert.same({ 1, "a", "3D000" }, { #report.failures, report.failures[1].source, report.failures[1].sqlstate })
      assert.same({ 0, 0, 0, 0, 0 }, summary(engine_on({ "a", server:url(a), "b", nowhere }):recover()))
      assert.same({ 0, 0, 0, 0, 0 }, summary(engine_on({ "a", server:url(a) }):recover()))
      assert.same({ 1, 0, 0, 0, 1 }, summary(engine_on():recover()))
    end)

    it("cleans up more rows than one page", function()
      leave_behind(1, true)
      server:query(a, [[INSERT INTO moonshard.decision_v1
        SELECT gen_random_uuid(), participants FROM moonshard.decision_v1, generate_series(1, 4500)]])
      assert.same({ 1, 0, 0, 0, 4501 }, summary(engine_on():recover()))
    end)

    it("runs from the command line", function()
      leave_behind(1, true)
      local function recover(url)
        return process.run { "build/moonshard", "recover", rules_file { "a", url, "b", server:url(b) } }
      end
      local failed = recover(nowhere)
      assert.equal(1, failed.status)
      assert.matches('data source "a".*still pending', failed.stderr)
      local line = "committed 1, rolled back 0, pending 0, foreign 0, decision rows deleted 1\n"
      assert.same({ status = 0, stderr = "", stdout = line }, recover(server:url(a)))
      prepare(b, "moonshard:2:later", "INSERT INTO t VALUES (2)")
      local foreign = recover(server:url(a))
      server:query(b, "ROLLBACK PREPARED 'moonshard:2:later'")
      assert.equal(1, foreign.status)
      assert.matches("some transactions are foreign", foreign.stderr)
    end)

    for place, run in pairs {
      ["without an event loop"] = function(fn) fn() end,
      ["in a loop, which still ends"] = function(fn) assert(cqueues.new():wrap(fn):loop()) end,
    } do
      it("frees a statement that waits for a lock, at first use and on its timer, " .. place, function()
        local urls = { "b", server:url(b) .. "?options=-c%20lock_timeout%3D20s", "a", server:url(a), "c", nowhere }
        local on_b = "rules:\n- !SINGLE\n  tables: [b.t]\n"
        leave_behind(1, false)
        local hourly = engine_on(urls, on_b .. "transaction: {recoveryIntervalMilliseconds: 3600000}")
        run(function() assert(hourly:query("INSERT INTO t VALUES (1)")) end)
        local engine = engine_on(urls, on_b .. "transaction: {recoveryIntervalMilliseconds: 100}")
        for id = 2, 3 do
          leave_behind(id, true)
          run(function() assert.equal("23505", select(3, engine:query("INSERT INTO t VALUES ($1)", id))) end)
        end
      end)
    end

    it("does not hold up a statement, or keep a loop alive, for a source that never answers", function()
      local silent = assert(require("cqueues.socket").listen("127.0.0.1", 0):listen())
      local url = ("postgresql://x@127.0.0.1:%d/x"):format(select(3, silent:localname()))
      local engine = engine_on { "a", server:url(a), "b", url }
      assert(cqueues.new():wrap(function() assert(engine:query("SELECT 1")) end):loop())
      assert.truthy(engine.pools.recovery.running)
      silent:close()
    end)
  end)
end)
