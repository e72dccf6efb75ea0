local control_pool = require "moonshard.pg.control_pool"
local cqueues = require "cqueues"
local cursor = require "moonshard.pg.cursor"
local dispatchers = require "moonshard.exec.dispatcher"
local host = require "moonshard.standalone.host"
local null = require "moonshard.util.null"
local pools = require "moonshard.exec.pools"
local postgres = require "spec.support.postgres"
local result = require "moonshard.pg.result"

local failure_of = postgres.failure_of

local function in_controller(fn)
  return function()
    assert(cqueues.new():wrap(fn):loop())
  end
end

describe("a dispatcher", function()
  local server, databases, all, dispatcher

  local function open(limits)
    if all then all:close() end
    all = pools.new({
      sources = { server:source("a", databases.a, limits), server:source("b", databases.b, limits) },
    }, host)
    dispatcher = dispatchers.new(all)
  end

  local function unit(source, sql, ...)
    return { source = source, sql = sql, params = { n = select("#", ...), ... } }
  end

  local function rows(source, sql, ...)
    return result.raw(dispatcher:run({ unit(source, sql, ...) }, false)[1]).rows
  end

  local function scalar(source, sql, ...)
    return rows(source, sql, ...)[1][1]
  end

  local function backend(source)
    return scalar(source, "SELECT pg_backend_pid()")
  end

  local function counts()
    return { scalar("a", "SELECT count(*) FROM t"), scalar("b", "SELECT count(*) FROM t") }
  end

  local function insert(source, id)
    return unit(source, "INSERT INTO t VALUES ($1)", id)
  end

  local function terminate(pid)
    assert.same({ { "t" } }, server:query("postgres", "SELECT pg_terminate_backend($1, 10000)", { pid }).rows)
  end

  setup(function()
    server = postgres.shared()
    databases = { a = server:fresh_database(), b = server:fresh_database() }
    for _, database in pairs(databases) do
      server:query(database, "CREATE TABLE t (id int UNIQUE DEFERRABLE INITIALLY DEFERRED CHECK (id > 0))")
    end
  end)

  before_each(function()
    open { size = 1 }
    dispatcher:run({ unit("a", "TRUNCATE t"), unit("b", "TRUNCATE t") }, true)
  end)

  teardown(function() all:close() end)

  it("blames a silent source, and no statement timeout, when the engine's own look at it takes too long", function()
    local controls = control_pool.new(all, dispatcher.deadline)
    local _, failure = pcall(controls.on_source_briefly, controls, "a", function(control)
      return control:read "SELECT pg_sleep(4)"
    end)
    assert.same({ "08006", 'data source "a": the server did not answer within 3 seconds' },
      { failure.sqlstate, failure.message })
  end)

  it("returns a cursor for each unit, in order", function()
    local cursors = dispatcher:run({
      unit("b", "SELECT 1"), unit("a", "SELECT generate_series(2, 3)"), unit("b", "SELECT 4 WHERE false"),
      unit("a", "SELECT 5"),
    }, false)
    local whole = cursor.concat(cursors)
    assert.same({ { "1" }, { "2" }, { "3" }, { "5" } }, result.raw(whole).rows)
    assert.same({ 4, "SELECT 4" }, { whole.count, whole.tag })
    assert.same({}, dispatcher:run({}, true))
  end)

  it("sends parameters exactly", function()
    assert.same(
      { { null, "", "é'\\", "-9223372036854775808", "t", "t", '{"a\\"b",NULL,"NULL"}', "9007199254740991" } },
      rows("a", "SELECT $1, $2, $3, $4::int8, $5::bool, $6 = 0.1::float8 + 0.2, $7::text[], $8::int8",
        nil, "", "é'\\", -9223372036854775807LL - 1, true, 0.1 + 0.2, { 'a"b', null, "NULL" }, 2 ^ 53 - 1))
  end)

  it("declares only the types that are given", function()
    local columns, params = dispatcher:describe("a", "SELECT $1 + 1 AS x, $2::varchar(3) AS y", { [2] = 25 })
    assert.same({ { name = "x", type = 23, typmod = -1 }, { name = "y", type = 1043, typmod = 7 } }, columns)
    assert.same({ 23, 25 }, params)
    assert.same({ {}, { 23 } }, { dispatcher:describe("a", "INSERT INTO t VALUES ($1)") })
    assert.equal("42P01", failure_of(dispatcher.describe, dispatcher, "a", "TABLE missing").sqlstate)
    local typed = { source = "a", sql = "SELECT pg_typeof($1)", params = { 1 }, types = { 20 } }
    assert.same({ { "bigint" } }, result.raw(dispatcher:run({ typed })[1]).rows)
  end)

  it("takes 65,535 parameters and no more", function()
    local params = {}
    for i = 1, 65535 do params[i] = i end
    local types = setmetatable({ [65535] = 23 }, { __index = function() return 23 end })
    local big = { source = "a", sql = "SELECT $65535", params = params, types = types }
    assert.same({ { "65535" } }, result.raw(dispatcher:run({ big })[1]).rows)
    params[65536] = 1
    assert.equal("54000", failure_of(dispatcher.run, dispatcher, { big }).sqlstate)
  end)

  it("handles empty statements, rows without columns, notices and large values", function()
    assert.same({}, rows("a", ""))
    assert.same({ {}, {} }, rows("a", "SELECT FROM generate_series(1, 2)"))
    assert.same({}, rows("a", "DO $$ BEGIN RAISE NOTICE 'hello'; END $$"))
    local large = ("x"):rep(3e6)
    assert.is_true(large == scalar("a", "SELECT $1", large))
    assert.equal(50000, #rows("a", "SELECT generate_series(1, 50000)"))
  end)

  it("raises the first failing unit's error and keeps the connections", function()
    local before = { backend("a"), backend("b") }
    local failure = failure_of(dispatcher.run, dispatcher, {
      unit("a", "SELECT 1"), unit("b", "SELECT 1 / (3 - n) FROM generate_series(1, 5) n"), unit("a", "TABLE missing"),
    })
    assert.same({ "22012", "division by zero", "b" }, { failure.sqlstate, failure.message, failure.source })
    assert.same(before, { backend("a"), backend("b") })
  end)

  it("sends nothing when a unit cannot be encoded", function()
    assert.error_matches(function() dispatcher:run({ insert("a", 1), insert("b", print) }, true) end, "function cannot")
    assert.equal("22021", failure_of(dispatcher.run, dispatcher, { insert("a", 1), unit("b", "SELECT 1\0") }).sqlstate)
    assert.same({ "0", "0" }, counts())
  end)

  it("runs a single unit outside a transaction block", function()
    assert.equal("VACUUM", dispatcher:run({ unit("a", "VACUUM t") }, false)[1].tag)
    assert.equal("CREATE INDEX", dispatcher:run({ unit("a", "CREATE INDEX CONCURRENTLY ON t (id)") }, true)[1].tag)
  end)

  it("reports a failure of a single write's implicit commit", function()
    assert.equal("23505", failure_of(dispatcher.run, dispatcher, { unit("a", "INSERT INTO t VALUES (1), (1)") },
      true).sqlstate)
    assert.same({ "0", "0" }, counts())
  end)

  it("writes everywhere or nowhere", function()
    local before = { backend("a"), backend("b") }
    assert.equal("23514", failure_of(dispatcher.run, dispatcher, { insert("a", 1), insert("b", -1) }, true).sqlstate)
    assert.equal("23505", failure_of(dispatcher.run, dispatcher, { insert("a", 1), insert("b", 2), insert("b", 2) },
      true).sqlstate)
    assert.same({ "0", "0" }, counts())
    local written = dispatcher:run({ insert("a", 1), insert("b", 2), insert("b", 3) }, true)
    assert.same({ affected_rows = 3 }, result.keyed(cursor.concat(written)))
    assert.same({ "1", "2" }, counts())
    assert.same(before, { backend("a"), backend("b") })
  end)

  it("shares one transaction inside atomically", function()
    assert.error_matches(function()
      dispatcher:atomically(function()
        dispatcher:run({ insert("a", 1) }, true)
        dispatcher:atomically(dispatcher.run, dispatcher, { insert("b", 1) }, true)
        assert.same({ "1", "1" }, counts())
        error("changed my mind")
      end)
    end, "changed my mind")
    assert.same({ "0", "0" }, counts())
    assert.same({ 1, 2 }, { dispatcher:atomically(function(...)
      dispatcher:run({ insert("b", 1) }, true)
      return ...
    end, 1, 2) })
    assert.same({ "0", "1" }, counts())
  end)

  it("does not commit after a failure that was swallowed", function()
    assert.equal("25P02", failure_of(dispatcher.atomically, dispatcher, function()
      dispatcher:run({ insert("a", 1) }, true)
      failure_of(dispatcher.run, dispatcher, { insert("b", -1) }, true)
      assert.equal("25P02", failure_of(rows, "a", "SELECT 1").sqlstate)
    end).sqlstate)
    assert.same({ "0", "0" }, counts())
  end)

  it("rolls back everywhere when a source dies before the commit", function()
    local failure = failure_of(dispatcher.atomically, dispatcher, function()
      dispatcher:run({ insert("a", 1), insert("b", 1) }, true)
      terminate(backend("b"))
    end)
    assert.matches('data source "b"', failure.message)
    assert.same({ "0", "0" }, counts())
  end)

  it("replaces a dead idle connection unseen", function()
    local pid = backend("a")
    terminate(pid)
    dispatcher:run({ insert("a", 1) }, true)
    assert.not_equal(pid, backend("a"))
    assert.same({ "1", "0" }, counts())
  end)

  it("does not retry a statement whose connection dies", function()
    rows("a", "CREATE SEQUENCE attempts")
    local fatal = unit("a", "SELECT nextval('attempts'), pg_terminate_backend(pg_backend_pid()), pg_sleep(5)")
    assert.equal("57P01", failure_of(dispatcher.run, dispatcher, { fatal }, true).sqlstate)
    assert.equal("2", scalar("a", "SELECT nextval('attempts')"))
  end)

  it("cannot tell a write's outcome when its session ends during the commit", function()
    rows("a", [[CREATE FUNCTION die() RETURNS trigger LANGUAGE plpgsql
      AS 'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(60); END']])
    rows("a", "CREATE CONSTRAINT TRIGGER die AFTER INSERT ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION die()")
    finally(function() rows("a", "DROP FUNCTION die CASCADE") end)
    assert.equal("08007", failure_of(dispatcher.run, dispatcher, { insert("a", 1) }, true).sqlstate)
  end)

  it("does not report a committed write as refused", function()
    local write = unit("a", "INSERT INTO t SELECT length(set_config('client_encoding', 'LATIN1', false))")
    assert.equal("08007", failure_of(dispatcher.run, dispatcher, { write }, true).sqlstate)
    assert.same({ "1", "0" }, counts())
  end)

  it("passes on a write's error of class 08 from a server that is still there", function()
    local write = unit("a", "DO 'BEGIN RAISE connection_failure; END'")
    assert.equal("08006", failure_of(dispatcher.run, dispatcher, { write }, true).sqlstate)
  end)

  for sql, refused in pairs {
    ["COPY t FROM STDIN"] = true, ["COPY t TO STDOUT"] = true, ["SET client_encoding = LATIN1"] = true,
    ["SET standard_conforming_strings = off"] = true, ["BEGIN"] = false,
  } do
    it("gives up the connection after " .. sql, function()
      local pid = backend("a")
      if refused then assert.equal("0A000", failure_of(rows, "a", sql).sqlstate) else rows("a", sql) end
      assert.not_equal(pid, backend("a"))
    end)
  end

  it("replaces connections past their lifetime or idle time", function()
    for _, limits in ipairs { { lifetime = 1e-9 }, { idle_timeout = 1e-9 } } do
      open(limits)
      assert.not_equal(backend("a"), backend("a"))
    end
  end)

  it("refuses work once the pools are closed", function()
    all:close()
    assert.equal("55000", failure_of(backend, "a").sqlstate)
  end)

  for place, wrap in pairs { ["outside a controller"] = function(fn) return fn end, ["in one"] = in_controller } do
    describe(place, function()
      it("has every source working at once", wrap(function()
        -- Source a ends only when it has seen b's statement, which is later in every order.
        dispatcher:run({ unit("a", [[DO $$ BEGIN
          FOR i IN 1..2000 LOOP
            PERFORM pg_stat_clear_snapshot();
            IF EXISTS (SELECT FROM pg_stat_activity WHERE query = 'SELECT 4242') THEN RETURN; END IF;
            PERFORM pg_sleep(0.005);
          END LOOP;
          RAISE 'alone';
        END $$]]), unit("b", "SELECT 4242") })
        assert.equal("1", scalar("a", "SELECT 1"))
      end))

      it("survives pipelines larger than the sockets' buffers", wrap(function()
        local large, units = ("x"):rep(1e6), {}
        for i = 1, 40 do units[i] = unit(i % 2 == 0 and "a" or "b", "SELECT $1::int, $2", i, large) end
        for i, row in ipairs(result.raw(cursor.concat(dispatcher:run(units))).rows) do
          assert.is_true(row[1] == tostring(i) and row[2] == large)
        end
      end))

      it("queues many users for few connections", wrap(function()
        local tasks = {}
        for i = 1, 20 do
          local first, second = i % 2 == 0 and "a" or "b", i % 2 == 0 and "b" or "a"
          tasks[i] = host.spawn(function()
            local units = { unit(first, "SELECT $1::int", i), unit(second, "SELECT $1::int", -i) }
            return result.raw(cursor.concat(dispatchers.new(all):run(units))).rows
          end)
        end
        for i, task in ipairs(tasks) do
          assert.same({ true, { { tostring(i) }, { tostring(-i) } } }, { host.wait(task) })
        end
      end))

      it("polls a new socket that reuses a closed one's descriptor", wrap(function()
        open { lifetime = 1e-9 }
        for i = 1, 5 do assert.equal(tostring(i), scalar("a", "SELECT $1::int", i)) end
      end))

      it("gives up waiting for a full pool", wrap(function()
        dispatcher:atomically(function()
          backend("b")
          all:of("b").source.pool.connect_timeout = 0.01
          local other = dispatchers.new(all)
          local failure = failure_of(other.run, other, { unit("a", "SELECT 1"), unit("b", "SELECT 1") })
          assert.equal("53300", failure.sqlstate)
          assert.equal('data source "b": all 1 connections are in use', failure.message)
        end)
        assert.same({ "0", "0" }, counts())
      end))
    end)
  end
end)
