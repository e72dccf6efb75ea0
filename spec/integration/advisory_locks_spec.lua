-- An advisory lock has one holder across the data sources, and lasts as long as it would on one server.
local Engine = require "moonshard.engine"
local blocked = require("spec.support.contention").blocked
local config = require "moonshard.config"
local host = require "moonshard.standalone.host"
local sessions = require "spec.support.sessions"

local column = sessions.column

describe("advisory locks", function()
  local w, a, b

  setup(function() w = sessions.world() end)
  teardown(function() w.close() end)
  before_each(function() a, b = w.engine:session(), w.engine:session() end)

  local function is_free(key)
    return assert(w.engine:query("SELECT pg_try_advisory_xact_lock($1) AS free", key))[1].free
  end

  local function pinned()
    return w.engine.pools.named.ds_0.in_use
  end

  after_each(function()
    a:close()
    b:close()
    assert.equal(0, pinned())
  end)

  it("have one holder, whichever tables the statement reads", function()
    assert(a:query "BEGIN")
    assert.equal("t", column(a, "SELECT pg_try_advisory_xact_lock(7) FROM customer WHERE id = 1"))
    for _, from in ipairs { "", "FROM customer WHERE id = 1", "FROM customer WHERE id = 2", "FROM word LIMIT 0" } do
      assert.equal(from:find "word" and "" or "f", column(b, "SELECT pg_try_advisory_xact_lock(7) " .. from))
    end
    assert.equal("", column(b, "SELECT id FROM customer WHERE (SELECT pg_try_advisory_xact_lock(7))"))
    assert.equal("1", column(a, "SELECT id FROM (SELECT id FROM customer ORDER BY id) c "
      .. "WHERE pg_try_advisory_xact_lock(id) LIMIT 1"))
    assert.same({ false, true, true }, { is_free(1), is_free(2), is_free(3) })
    assert(a:query "COMMIT")
    assert.is_true(is_free(7))
  end)

  it("are refused where they would be taken on another source", function()
    assert(a:query [[CREATE FUNCTION grab(key int) RETURNS bool LANGUAGE sql
      AS 'SELECT pg_try_advisory_xact_lock(key)']])
    assert(a:query "BEGIN; SELECT grab(7)")
    assert.is_false(is_free(7))
    assert.equal("0A000", column(b, "SELECT grab(7) FROM customer WHERE id = 1"))
    assert.equal("0A000", column(b, "DELETE FROM customer WHERE id = 1 AND pg_try_advisory_xact_lock(7)"))
    b:hint { source = "ds_1" }
    assert.equal("0A000", column(b, "SELECT pg_try_advisory_xact_lock(7)"))
  end)

  for name, writes in pairs { ["wrote nothing"] = "id = 1", ["wrote too"] = "id IN (1, 2)" } do
    it("outlast the other branches, when their own source " .. name, function()
      assert(a:query("BEGIN; SELECT pg_advisory_xact_lock(7); UPDATE customer SET name = name || '+' WHERE " .. writes))
      -- Looks at the lock just before the statement that commits ds_1 is sent.
      local connection, was_free = a.dispatcher.transaction.branch_on.ds_1.connection, nil
      function connection.queue(self, sql, ...)
        if sql:find "^COMMIT" then was_free = w:on("ds_0", "SELECT pg_try_advisory_xact_lock(7)").rows[1][1] end
        return getmetatable(self).queue(self, sql, ...)
      end
      assert(a:query "COMMIT")
      connection.queue = nil
      assert.equal("f", was_free)
      assert.is_true(is_free(7))
    end)
  end

  it("of a session follow PostgreSQL's rules", function()
    w.steps [[
      SELECT pg_advisory_unlock(7)
      SELECT pg_advisory_lock(7), pg_try_advisory_lock(7)
      BEGIN
      SELECT pg_try_advisory_xact_lock(7), pg_try_advisory_lock_shared(1, 2)
      SELECT 1 / 0
      ROLLBACK
      SELECT pg_advisory_unlock(7), pg_advisory_unlock(7), pg_advisory_unlock(7)
      SELECT pg_advisory_unlock_shared(1, 2)
      BEGIN
      UPDATE customer SET town = town
      SELECT pg_try_advisory_lock(id) FROM customer ORDER BY id
      COMMIT
      SELECT pg_advisory_unlock(3)
      SELECT pg_advisory_unlock_all()
      SELECT pg_advisory_unlock(1)
      BEGIN ISOLATION LEVEL REPEATABLE READ
      SELECT town FROM customer WHERE id = 1
      SELECT pg_try_advisory_lock(9)
      COMMIT
      SELECT count(*) FROM customer
      BEGIN ISOLATION LEVEL REPEATABLE READ
      SELECT pg_advisory_unlock(9)
      COMMIT
    ]]
  end)

  it("of a session keep a connection only while one is held", function()
    assert.equal("t", column(a, "SELECT pg_try_advisory_lock(7)"))
    assert.equal("f", column(b, "SELECT pg_try_advisory_lock(7)"))
    assert(a:query "CREATE TABLE migrated (n int); UPDATE customer SET town = town")
    for _ in a:rows "SELECT id FROM customer" do assert.equal("f", column(a, "SELECT pg_advisory_unlock(8)")) end
    assert(a:query "SET statement_timeout = 20")
    assert.equal("57014", column(a, "SELECT pg_sleep(60)"))
    assert(a:query "RESET statement_timeout")
    assert.equal(1, pinned())
    local answer = blocked(w, b, "SELECT 'mine' FROM pg_advisory_lock(7)")
    assert.equal("t", column(a, "SELECT pg_advisory_unlock(7)"))
    assert.equal("mine", answer())
    assert.equal(1, pinned())
  end)

  it("of a session outlast the DO block or the procedure that takes them", function()
    assert(a:query "CREATE PROCEDURE hold() LANGUAGE plpgsql AS $$BEGIN COMMIT; PERFORM pg_advisory_lock(7); END$$")
    local take = "DO $$BEGIN PERFORM pg_advisory_lock(7); END$$"
    for _, sql in ipairs { take, "BEGIN; " .. take .. "; COMMIT", "CALL hold()" } do
      assert(a:query(sql))
      assert.is_false(is_free(7), sql)
      assert(a:query "DO $$BEGIN PERFORM pg_advisory_unlock(7); END$$")
      assert.same({ 0, true }, { pinned(), is_free(7) })
    end
  end)

  it("of a session end with it, or with DISCARD ALL", function()
    assert.equal("22012", column(a, "SELECT 1 / (pg_try_advisory_lock(7)::int - 1)"))
    assert(b:query "BEGIN; SELECT pg_advisory_lock(8)")
    assert.same({ false, false }, { is_free(7), is_free(8) })
    assert(a:query "DISCARD ALL")
    b:close()
    assert.same({ true, true }, { is_free(7), is_free(8) })
  end)

  it("of a session that was never closed end when it is collected", function()
    (function() assert(w.engine:session():query "SELECT pg_advisory_lock(7)") end)()
    collectgarbage()
    collectgarbage()
    assert(a:query "SELECT pg_advisory_xact_lock(7)")
  end)

  it("of a session are not lost in silence", function()
    local pid = column(a, "SELECT pg_backend_pid() FROM pg_advisory_lock(7)")
    w:on("ds_0", "SELECT pg_terminate_backend(" .. pid .. ")")
    while not is_free(7) do host.sleep(0.005) end
    assert.is_nil((a:query "SELECT 1"))
    assert.matches("advisory locks", (select(2, a:query "SELECT name FROM customer WHERE id = 1")))
    a:close()
    assert.equal("1", column(a, "SELECT 1"))
  end)

  it("are refused, as are locks on broadcast rows, on a host with another default source", function()
    local LOCK_STATES = "SELECT FROM state FOR UPDATE"
    local function try_on_other_host(sql)
      local rules = config.load "spec/fixtures/rules.yaml"
      for _, source in ipairs(rules.sources) do
        source.host, source.port, source.user = w.server.host, w.server.port, w.server.user
        source.password, source.database = w.server.password, w.engine.rules.source_named[source.name].database
      end
      rules.default_source = "ds_1"
      local engine = Engine.new(rules, host, {})
      local _, message, sqlstate = engine:query(sql)
      engine:close()
      return sqlstate or "ok", message
    end
    assert.is_true(is_free(7))
    for _, sql in ipairs { "SELECT pg_try_advisory_xact_lock(7)", LOCK_STATES } do
      local sqlstate, message = try_on_other_host(sql)
      assert.equal("0A000", sqlstate)
      assert.matches('make "ds_0" the default', message)
    end
    assert.equal("ok", (try_on_other_host "SELECT FROM state"))
    w:on("ds_0", "DROP TABLE moonshard.lock_source_v1")
    assert.equal("ok", (try_on_other_host(LOCK_STATES)))
    w:on("ds_1", "DROP TABLE moonshard.lock_source_v1")
  end)

  it("work where two data sources are schemas of one database", function()
    local rules, database = config.load "spec/fixtures/rules.yaml", w.server:fresh_database()
    for _, source in ipairs(rules.sources) do
      source.host, source.port, source.user = w.server.host, w.server.port, w.server.user
      source.password, source.database, source.options.currentSchema = w.server.password, database, source.name
    end
    local engine = Engine.new(rules, host, {})
    finally(function() engine:close() end)
    assert.is_true(assert(engine:query "SELECT pg_try_advisory_xact_lock(7) AS got")[1].got)
  end)

  it("of a session are refused by engine:query", function()
    assert.equal("0A000", select(3, w.engine:query "SELECT pg_advisory_lock(7)"))
    assert.is_true(is_free(7))
  end)
end)

describe("a session whose advisory lock keeps the pool's last connection", function()
  it("does not wait for that pool when its tables are compared with their records", function()
    local w = sessions.world(nil, "maxPoolSize: 1")
    finally(w.close)
    assert(w.session:query "SELECT pg_advisory_lock(7)")
    local records, started = w.session.generation.records, host.now()
    records.reviewed_at.ds_0 = nil
    assert.equal("b", column(w.session, "SELECT name FROM customer WHERE id = 2"))
    assert.is_true(records.looks.ds_0.at >= started)
    assert.equal("0", column(w.session, "SELECT count(*) FROM word"))
    assert.is_true(host.now() - started < 2)
  end)
end)
