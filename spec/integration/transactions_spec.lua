local cqueues = require "cqueues"
local sessions = require "spec.support.sessions"

local column = sessions.column
local NAMES = "SELECT name FROM customer ORDER BY id"

describe("transactions", function()
  local w

  local function state(sql, ...)
    return (select(3, w.session:query(sql, ...)))
  end

  local function open_transactions()
    local sql = "SELECT count(*) FROM pg_stat_activity WHERE state LIKE 'idle in%' AND datname = current_database()"
    return w:on("ds_0", sql).rows[1][1]
  end

  setup(function() w = sessions.world("cross-source-lock-timeout-milliseconds: 300", "maxPoolSize: 2") end)
  teardown(function() w.close() end)
  after_each(function() w.steps "ROLLBACK\n DISCARD ALL\n UPDATE customer SET name = chr(96 + id::int)" end)

  it("follow PostgreSQL's rules outside a block, and after a failure", function()
    w.steps [[
      COMMIT
      ABORT
      COMMIT AND CHAIN
      SAVEPOINT a
      RELEASE a
      ROLLBACK TO a
      SET TRANSACTION READ ONLY
      BEGIN
      BEGIN
      UPDATE customer SET name = 'lost'
      SELEC 1
      SELECT 1
      SELEC 1
      SELECT * FROM nowhere
      SET work_mem = 100
      SAVEPOINT a
      BEGIN
      ROLLBACK TO a
      COMMIT
      SELECT name FROM customer ORDER BY id
      BEGIN
      VACUUM customer
      ROLLBACK
      BEGIN
      DISCARD ALL]]
  end)

  it("are aborted by a refusal, and free their locks at once", function()
    assert.is_nil(state "BEGIN; DELETE FROM customer")
    assert.same({ "0A000", "25P02" }, { state "PREPARE TRANSACTION 'x'", state "SELECT 1" })
    assert.equal("0", open_transactions())
  end)

  it("keep savepoints for sources that join later", function()
    w.steps [[
      BEGIN
      SAVEPOINT a
      UPDATE customer SET name = 'one' WHERE id = 1
      SAVEPOINT "B"
      SAVEPOINT a
      UPDATE customer SET name = 'two' WHERE id = 2
      RELEASE b
      ROLLBACK TO a
      SELECT name FROM customer ORDER BY id
      RELEASE a
      UPDATE customer SET name = name || 1 / (id - 2)
      ROLLBACK TO "B"
      SELECT name FROM customer ORDER BY id
      ROLLBACK TO a
      ROLLBACK TO "B"
      ROLLBACK TO a
      UPDATE customer SET name = 'kept' WHERE id = 2
      END
      SELECT name FROM customer ORDER BY id]]
  end)

  it("go on from a savepoint when a statement was never sent, or a later source is lost", function()
    assert(w.session:query "BEGIN; UPDATE customer SET name = 'kept' WHERE id = 1; SAVEPOINT a")
    assert.has_error(function() w.session:query("UPDATE customer SET name = $1", print) end)
    assert(w.session:query "ROLLBACK TO a")
    assert.equal("57P01", state "SELECT pg_terminate_backend(pg_backend_pid()) FROM customer WHERE id = 2")
    assert(w.session:query "ROLLBACK TO a; COMMIT")
    assert.equal("kept b c", column(w.session, NAMES))
  end)

  it("give every source their modes, and chain them", function()
    local modes = "SELECT DISTINCT current_setting('transaction_isolation'), current_setting('transaction_read_only') "
      .. "FROM customer"
    w.steps((([[
      BEGIN ISOLATION LEVEL SERIALIZABLE
      SET TRANSACTION ISOLATION LEVEL REPEATABLE READ
      SELECT 1 FROM customer WHERE id = 1
      SET TRANSACTION READ ONLY
      MODES
      COMMIT AND CHAIN
      MODES
      SET TRANSACTION ISOLATION LEVEL SERIALIZABLE
      ROLLBACK AND CHAIN
      DELETE FROM customer WHERE id = 2
      ROLLBACK
      BEGIN
      SET transaction_isolation = 'serializable'
      SHOW TRANSACTION ISOLATION LEVEL
      MODES WHERE id = 1
      COMMIT
      SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY
      MODES
      SHOW transaction_isolation
      DELETE FROM customer WHERE id = 2
      TRUNCATE town
      BEGIN READ WRITE
      MODES]]):gsub("MODES", modes)))
  end)

  for _, change in ipairs {
    "SET TRANSACTION READ ONLY", "SET LOCAL transaction_read_only = on", "SAVEPOINT a; SET TRANSACTION READ ONLY",
    "SAVEPOINT a; SET TRANSACTION READ ONLY; RELEASE a; SET TRANSACTION READ ONLY; SAVEPOINT b",
  } do
    it("commit on several sources after " .. change, function()
      w.steps("BEGIN\n UPDATE customer SET name = 'kept'\n" .. change:gsub(";", "\n") .. [[

        SAVEPOINT c
        UPDATE customer SET name = 'lost'
        ROLLBACK TO c
        COMMIT
      ]] .. NAMES)
      assert(w.session:raw("UPDATE customer SET name = 'again'; SET TRANSACTION READ ONLY; SELECT 1"))
      assert.equal("again again again", column(w.session, NAMES))
    end)
  end

  it("take a mode by its setting's name, whatever the session has set before", function()
    w.steps [[
      SELECT set_config('search_path', 'public', false)
      BEGIN
      SET transaction_isolation = 'serializable'
      SET transaction_isolation = 'repeatable read'
      SELECT current_setting('transaction_isolation') FROM customer
    ]]
  end)

  it("defer constraints on sources that join later", function()
    w.steps [[
      ALTER TABLE customer ADD CONSTRAINT once UNIQUE (name) DEFERRABLE
      BEGIN
      SET CONSTRAINTS ALL DEFERRED
      UPDATE customer SET name = 'c' WHERE id = 1
      SET CONSTRAINTS ALL IMMEDIATE
      ROLLBACK
      ALTER TABLE customer DROP CONSTRAINT once]]
  end)

  it("have one now(), and a statement_timestamp() for each statement", function()
    assert(w.session:query "BEGIN")
    local now = column(w.session, "SELECT now() FROM customer WHERE id = 1")
    assert.equal(now, column(w.session, "SELECT now() FROM customer WHERE id = 2"))
    assert.equal(now, column(w.session, "SELECT DISTINCT CURRENT_TIMESTAMP FROM customer"))
    assert.equal("t", column(w.session, "SELECT DISTINCT statement_timestamp() > now() FROM customer"))
    assert(w.session:query "COMMIT")
    assert.not_equal(now, column(w.session, "SELECT DISTINCT now() FROM customer"))
  end)

  it("keep their DDL to themselves", function()
    w.steps [[
      BEGIN
      CREATE TABLE fresh (id int)
      SELECT count(*) FROM fresh JOIN customer USING (id)
      SAVEPOINT a
      ALTER TABLE fresh ADD name text
      SELECT * FROM fresh NATURAL FULL JOIN customer ORDER BY id
      ROLLBACK TO a
      SELECT * FROM fresh NATURAL FULL JOIN customer ORDER BY id]]
    assert.is_nil(w.engine.schema_cache.catalog:get(nil, "fresh"))
    w.steps "ROLLBACK\n SELECT * FROM fresh"
  end)

  it("commit what a function in a SELECT wrote, or none of it", function()
    w.engine.rules.local_functions.mark = true
    assert(w.session:query [[CREATE FUNCTION mark(id bigint, bad int) RETURNS bigint LANGUAGE plpgsql AS
      $$ BEGIN INSERT INTO state VALUES (id); RETURN 1 / (id - bad); END $$]])
    local function marks()
      return #w:on("ds_0", "TABLE state").rows + #w:on("ds_1", "TABLE state").rows
    end
    assert.equal("22012", state "SELECT mark(id, 1) FROM customer")
    assert.equal(0, marks())
    assert.is_nil(state "SELECT mark(id, 9) FROM customer")
    assert.equal(3, marks())
  end)

  it("can gather many rows and then commit on several sources", function()
    assert(w.session:query [[BEGIN; INSERT INTO word SELECT 'w' || n, n FROM generate_series(1, 500) n;
      SELECT count(*) FROM word a JOIN word b ON a.uses = b.uses + 1; COMMIT]])
    assert.equal("500", column(w.session, "SELECT count(*) FROM word"))
  end)

  it("end a wait across sources by the lock timeout that the rules set", function()
    local loop, outcomes, ready = cqueues.new(), {}, 0
    for first = 1, 2 do
      loop:wrap(function()
        outcomes[first] = select(3, w.engine:transaction(function(session)
          assert(session:query("UPDATE customer SET name = name WHERE id = $1", first))
          ready = ready + 1
          while ready < 2 do cqueues.sleep(0.01) end
          return session:query("UPDATE customer SET name = name WHERE id = $1", 3 - first)
        end)) or "ok"
      end)
    end
    assert(loop:loop())
    assert.truthy(outcomes[1] == "55P03" or outcomes[2] == "55P03")
  end)

  it("limit lock waits only across sources, and only if the user has not", function()
    local function timeouts(where)
      return column(w.session, "SELECT DISTINCT current_setting('lock_timeout') FROM customer" .. where)
    end
    assert(w.session:query "BEGIN")
    assert.same({ "0", "300ms" }, { timeouts " WHERE id = 1", timeouts "" })
    assert(w.session:query "ROLLBACK; SET lock_timeout = 0; BEGIN")
    assert.equal("0", timeouts "")
  end)

  it("leave no connection behind a dropped session, or engine:query", function()
    assert.equal("0A000", select(3, w.engine:query "BEGIN; UPDATE customer SET name = 'lost'"))
    local function drop_one() assert(w.engine:session():query "BEGIN; SELECT count(*) FROM customer") end
    for _ = 1, 5 do coroutine.wrap(drop_one)() end
    collectgarbage()
    assert.equal("a b c", column(w.session, NAMES))
    assert.equal(0, w.engine.pools:of("ds_0").lent)
    assert.equal("0", open_transactions())
  end)

  it("raise when two coroutines use one session at once", function()
    local loop = cqueues.new()
    loop:wrap(function() assert.equal("57014", state "SELECT pg_sleep(60)") end)
    loop:wrap(function()
      while not w.session.busy do cqueues.sleep(0) end
      assert.error_matches(function() w.session:query "SELECT 1" end, "each coroutine needs its own")
      assert.is_true(w.session:cancel())
    end)
    assert(loop:loop())
  end)

  it("say on which node a statement that cannot be atomic failed", function()
    local _, message, sqlstate = w.session:query "CREATE UNIQUE INDEX CONCURRENTLY by_town ON customer (town)"
    assert.equal("23505", sqlstate)
    assert.matches("failed on ds_1.customer_1, node 2 of 2; it is done on ds_0.customer_0", message, 1, true)
    assert(w.session:query "DROP INDEX by_town")
  end)

  describe("by engine:transaction", function()
    local function renaming(finish, options)
      return { w.engine:transaction(function(session)
        session:query "UPDATE customer SET name = 'new'"
        return finish(session)
      end, options) }
    end

    it("commit and pass on the results", function()
      assert.same({ 1, 2 }, renaming(function() return 1, 2 end))
      assert.same({ true }, renaming(function() end))
      assert.equal("new new new", column(w.session, NAMES))
    end)

    it("roll back on every kind of failure", function()
      assert.same({ nil, "no" }, renaming(function() return false, "no" end))
      local division = { nil, "division by zero", "22012" }
      assert.same(division, renaming(function(session) return session:query "SELECT 1 / 0" end))
      assert.same(division, renaming(function(session) error((select(2, session:query "SELECT 1 / 0"))) end))
      assert.same(division, renaming(function(session)
        session:query "SELECT 1 / 0"
        session:query "SELECT 1"
      end))
      assert.error_matches(function() renaming(function() error "mine" end) end, "mine")
      assert.equal("25006", renaming(function() end, { read_only = true, isolation = "repeatable read" })[3])
      assert.error_matches(function() renaming(print, { isolation = "none" }) end, "no isolation level")
      assert.equal("a b c", column(w.session, NAMES))
    end)
  end)

  describe("in a string of several statements", function()
    it("give the last result, with the earlier ones", function()
      local sql = "UPDATE customer SET name = ';'; SELECT 1 AS one; ; SELECT count(*) FROM customer;"
      assert.same({ { count = 3 }, earlier = { { affected_rows = 3 }, { { one = 1 } } } }, w.session:query(sql))
      assert.same({ { "1" } }, w.session:raw(sql).earlier[2].rows)
      assert.equal(5, #w.engine:plan(sql).units)
    end)

    for sql, expected in pairs {
      ["X; SELECT 1 / 0"] = { "22012", "a" },
      ["X; COMMIT; SELEC"] = { "42601", "a" },
      ["X; COMMIT; SELECT $1"] = { "42601", "a" },
      ["X; COMMIT; DELETE FROM customer; SELECT 1 / 0"] = { "22012", "x" },
      ["X; ROLLBACK; SELECT 1"] = { "1", "a" },
      ["X; BEGIN; ROLLBACK"] = { "", "a" },
      ["X; BEGIN; SELECT 1 / 0; ROLLBACK"] = { "22012", "25P02" },
      ["X; SAVEPOINT a"] = { "25P01", "a" },
      ["X; COMMIT AND CHAIN"] = { "25P01", "a" },
      ["X; VACUUM"] = { "25001", "a" },
      ["X; SET LOCAL work_mem = '5MB'; SHOW work_mem"] = { "5MB", "x" },
    } do
      it("follow PostgreSQL for " .. sql, function()
        local outcome = column(w.session, (sql:gsub("X", "UPDATE customer SET name = 'x'")))
        assert.same(expected, { outcome, column(w.session, "SELECT DISTINCT min(name) FROM customer") })
      end)
    end
  end)

  describe("and EXPLAIN", function()
    it("show one unit's plan as it is, and several under headings", function()
      local point = column(w.session, "EXPLAIN SELECT * FROM customer WHERE id = $1", { 1 })
      assert.matches("^%a+ Scan.* on customer_1", point)
      assert.matches('"Plan"', column(w.session, "EXPLAIN (FORMAT JSON) SELECT 1"))
      assert.matches("^Finish.*Unit 1 of 2, on ds_0:.*customer_0.*Unit 2 of 2, on ds_1:.*customer_1",
        column(w.session, "EXPLAIN VERBOSE SELECT count(*) FROM customer"))
      assert.is_nil(state "EXPLAIN SELECT * FROM customer a JOIN customer b ON a.name = b.town")
    end)

    it("write only under ANALYZE, and then all or nothing", function()
      assert.is_nil(state "EXPLAIN (ANALYZE off) DELETE FROM customer")
      assert.equal("22012", state "EXPLAIN ANALYZE UPDATE customer SET name = 1 / (id - 1)")
      assert.equal("a b c", column(w.session, NAMES))
      assert.is_nil(state "EXPLAIN ANALYZE UPDATE customer SET name = 'x'")
      assert.equal("x x x", column(w.session, NAMES))
    end)
  end)
end)
