-- Each test stops a statement at its first row, commits another transaction, and lets the statement go on.
local Engine = require "moonshard.engine"
local cqueues = require "cqueues"
local host = require "moonshard.standalone.host"
local sessions = require "spec.support.sessions"
local world = require "spec.support.world"

local column = sessions.column

-- One sale on each node. Sale 4 is on ds_0.sale_0.
local SETUP = {
  "INSERT INTO sale (sale_id, customer_id, state, units) VALUES (4, 2, 'a', 10), (1, 2, 'a', 10), (2, 1, 'a', 10), "
    .. "(3, 1, 'a', 10)",
  "INSERT INTO line (line_id, sale_id, customer_id, n) "
    .. "VALUES (4, 4, 2, 0), (1, 1, 2, 0), (2, 2, 1, 0), (3, 3, 1, 0)",
  "INSERT INTO state VALUES ('a', '0')",
}
-- Waits for as long as someone holds advisory lock 7.
local PAUSE = "CREATE FUNCTION pause(bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$BEGIN "
  .. "WHILE EXISTS (SELECT FROM pg_lock_status() WHERE locktype = 'advisory' AND objid = 7) "
  .. "LOOP PERFORM pg_sleep(0.005); END LOOP; RETURN true; END$$"
local WAITING = "SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
local TRANSFER = "UPDATE sale SET units = units + CASE sale_id WHEN 4 THEN -3 ELSE 1 END"

describe("a statement's snapshot", function()
  local w, session, other

  local function open(props)
    local file = assert(io.open "spec/fixtures/rules.yaml")
    local rules = file:read "*a" .. "props: {" .. props .. "}\n"
    file:close()
    local opened = world.new { rules = rules, setup = SETUP }
    for _, source in ipairs { "ds_0", "ds_1" } do opened:on(source, PAUSE) end
    return opened
  end

  local function beside(in_world, change, fn)
    local blocker, loop, answer = in_world.engine:session(), cqueues.new(), nil
    local dispatcher = blocker.dispatcher
    dispatcher:begin()
    dispatcher:run { { source = "ds_0", sql = "SELECT pg_advisory_xact_lock(7)" } }
    loop:wrap(function() answer = fn() end)
    loop:wrap(function()
      local deadline = host.now() + 30
      while not answer and in_world:on("ds_0", WAITING).count + in_world:on("ds_1", WAITING).count == 0 do
        assert(host.now() < deadline, "the statement never paused")
        host.sleep(0.005)
      end
      assert(not answer, answer)
      assert(in_world.engine:query(change))
      blocker:close()
    end)
    local ok, failure = loop:loop()
    blocker:close()
    assert(ok, failure)
    return answer
  end

  local function run_beside(change, sql, params)
    return beside(w, change, function() return column(session, sql, params) end)
  end

  lazy_setup(function()
    w = open ""
    session, other = w.session, w.engine:session()
  end)
  lazy_teardown(function() w:close() end)
  after_each(function()
    session:close()
    other:close()
    for _, sql in ipairs {
      "UPDATE sale SET units = 10", "UPDATE line SET n = 0", "UPDATE state SET label = '0'", "DELETE FROM customer",
    } do
      assert(session:raw(sql))
    end
  end)

  for _, case in ipairs {
    { "SELECT sum(units) FROM sale WHERE pause(sale_id)", "140" },
    { "SELECT units FROM sale WHERE pause(sale_id) AND customer_id = 2 ORDER BY sale_id", "110 10" },
    { "SELECT units FROM sale WHERE pause(sale_id) AND sale_id IN ($1, $2, $3) AND units % $4 = 0 ORDER BY sale_id",
      "110 10 10", { 1, 2, 4, 10 } },
    { "SELECT (SELECT sum(units) FROM sale WHERE pause(sale_id) AND sale_id = 4) + sum(units) FROM sale "
      .. "WHERE sale_id <> 4", "140" },
  } do
    it("has the transaction's own writes, and no part of a later commit: " .. case[1], function()
      assert(session:raw "BEGIN; UPDATE sale SET units = 110 WHERE customer_id = 2 AND sale_id = 1")
      assert.equal(case[2], run_beside(TRANSFER .. " WHERE sale_id <> 1", case[1], case[3]))
      assert.equal("110 11 11 7", column(session, "SELECT units FROM sale ORDER BY sale_id"))
    end)
  end

  it("covers the nodes of one source", function()
    assert(session:raw "BEGIN")
    assert.equal("20", run_beside(TRANSFER, "SELECT sum(units) FROM sale WHERE pause(sale_id) AND customer_id = 2"))
  end)

  it("covers the tables that the last step reads in place", function()
    assert(session:raw "BEGIN")
    assert.equal("40 0", run_beside(TRANSFER .. "; UPDATE state SET label = '1'", "SELECT total || ' ' || label "
      .. "FROM (SELECT sum(units) AS total FROM sale WHERE pause(sale_id)) q, state"))
  end)

  it("lasts through a stream, whose loop may write", function()
    assert(session:raw "BEGIN; INSERT INTO customer (id, name) SELECT g, 'old' FROM generate_series(1, 2000) g")
    local count = 0
    for row in session:rows("SELECT name FROM customer WHERE id > $1", 0) do
      if count == 0 then assert(session:raw "UPDATE customer SET name = 'new'") end
      count = count + (row.name == "old" and 1 or 0)
    end
    assert.equal(2000, count)
  end)

  it("leaves no cursor open, and passes parameters and names on as they are", function()
    assert(session:raw "BEGIN")
    w:same("SELECT $1, $2::char(3), $3::int[], $4::int, '$1 %s' FROM sale", { "it's \\ %1$s", "ab", "{1}", n = 4 })
    local on_server = "/* SHARDINGSPHERE_HINT: DATA_SOURCE_NAME=ds_0 */ "
    assert.equal("", column(session, on_server .. "SELECT name FROM pg_cursors WHERE name <> ''"))
    assert(session:raw "ALTER TABLE sale ADD COLUMN extra int")
    assert.equal("22P02", column(session, "SELECT 1 FROM sale WHERE units = $1", { "x" }))
  end)

  it("covers what INSERT ... SELECT reads", function()
    assert.equal("40", run_beside(TRANSFER,
      "INSERT INTO customer (id) SELECT sum(units) FROM sale WHERE pause(sale_id) RETURNING id"))
  end)

  it("covers a write's subquery", function()
    assert.equal("40 40 40 40", run_beside(TRANSFER,
      "UPDATE line SET n = (SELECT sum(units) FROM sale WHERE pause(sale_id)) RETURNING n"))
  end)

  local COPY = "UPDATE line l SET n = s.units FROM sale s "
    .. "WHERE (s.customer_id, s.sale_id) = (l.customer_id, l.sale_id) AND pause(l.line_id)"

  for _, first in ipairs { "SELECT", "BEGIN" } do
    it("covers a join that the nodes of a write run, after " .. first, function()
      assert(session:raw(first))
      assert.equal("", run_beside(TRANSFER, COPY))
      assert.equal("40", column(session, "SELECT sum(n) FROM line"))
    end)
  end

  it("covers a write inside WITH", function()
    assert(session:raw "BEGIN")
    assert.equal("40", run_beside(TRANSFER, "WITH w AS (" .. COPY .. " RETURNING n) SELECT sum(n) FROM w"))
  end)

  for _, sql in ipairs {
    "UPDATE line SET n = label::int FROM state WHERE pause(line_id)",
    "UPDATE line SET n = (SELECT label::int FROM state WHERE label::int > -line_id) WHERE pause(line_id)",
  } do
    it("covers a broadcast table that a write reads: " .. sql, function()
      assert.equal("", run_beside("UPDATE state SET label = '1'", sql))
      assert.equal("1", column(session, "SELECT count(DISTINCT n) FROM line"))
    end)
  end

  it("fails a write that may be torn and is too large to fetch", function()
    local small = open "max-gather-rows: 2"
    finally(function() small:close() end)
    assert.equal("40001", beside(small, TRANSFER, function() return column(small.session, COPY) end))
    assert.equal("0 0 0 0", column(small.session, "SELECT n FROM line"))
  end)

  describe("under SERIALIZABLE", function()
    local BEGIN = "BEGIN ISOLATION LEVEL SERIALIZABLE"
    local ON_0, ON_1 = "SELECT units FROM sale WHERE customer_id = 2", "SELECT units FROM sale WHERE customer_id = 1"

    it("finds write skew on one source", function()
      for _, each in ipairs { session, other } do assert(each:raw(BEGIN) and each:raw(ON_1)) end
      assert(session:raw "UPDATE sale SET units = 0 WHERE customer_id = 1 AND sale_id = 2")
      assert(other:raw "UPDATE sale SET units = 0 WHERE customer_id = 1 AND sale_id = 3")
      assert.same({ "", "40001" }, { column(session, "COMMIT"), column(other, "COMMIT") })
    end)

    it("refuses a second source, but not for the catalog or a broadcast table", function()
      w.engine.current.schema_cache:forget()
      assert(session:raw(BEGIN))
      assert.equal("10 10", column(session, ON_1))
      assert.equal("0", column(session, "SELECT label FROM state"))
      assert.equal("1", column(session, "SELECT 1"))
      assert(session:raw "SAVEPOINT a")
      for _, sql in ipairs { ON_0, "DELETE FROM line WHERE customer_id = 2 AND sale_id = 4", "DELETE FROM state" } do
        assert.equal("0A000", column(session, sql), sql)
        assert(session:raw "ROLLBACK TO a")
      end
    end)

    local function check_default(each)
      assert.equal("10 10", column(each, ON_1))
      for _, sql in ipairs { "SELECT sum(units) FROM sale", "UPDATE sale SET units = 0", ON_0 .. "; " .. ON_1 } do
        assert.equal("0A000", column(each, sql), sql)
      end
      assert.equal("40", column(each, "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT sum(units) FROM sale"))
    end

    it("does so when that is the session's default", function()
      assert(session:raw "SET default_transaction_isolation = serializable")
      check_default(session)
    end)

    it("does so when that is the servers' default", function()
      local strict = open ""
      finally(function() strict:close() end)
      for _, source in ipairs(strict.engine.rules.sources) do
        strict:on(source.name,
          "ALTER DATABASE " .. source.database .. " SET default_transaction_isolation = serializable")
      end
      local engine = Engine.new(strict.engine.rules, host, {})
      local each = engine:session()
      check_default(each)
      each:close()
      engine:close()
    end)
  end)
end)
