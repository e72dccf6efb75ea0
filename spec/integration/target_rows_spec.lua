-- Each test stops a statement at a row of its first node, commits another transaction, and lets it go on.
local cqueues = require "cqueues"
local host = require "moonshard.standalone.host"
local sessions = require "spec.support.sessions"
local world = require "spec.support.world"

local column = sessions.column

local WAITING = "SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database() "
  .. "AND query_start > $1"
-- Waits for as long as someone holds advisory lock 7, or for row 98, lock 8.
local PAUSE = "CREATE FUNCTION pause(bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$BEGIN "
  .. "WHILE EXISTS (SELECT FROM pg_lock_status() WHERE locktype = 'advisory' "
  .. "AND objid::int = CASE $1 WHEN 98 THEN 8 ELSE 7 END) LOOP PERFORM pg_sleep(0.005); END LOOP; RETURN true; END$$"
-- Sale 4 is on ds_0.sale_0, the first node. There is one new sale for each node.
local FIRST = "INSERT INTO sale (sale_id, customer_id, state, units) VALUES (4, 2, 'a', 0)"
local BATCH = "INSERT INTO sale (sale_id, customer_id, state, units) "
  .. "VALUES (10, 2, 'a', 0), (11, 2, 'a', 0), (12, 1, 'a', 0), (13, 1, 'a', 0)"

describe("the rows that a statement changes or locks", function()
  local w, session

  -- `second_change` commits while the statement's next try is stopped at row 98.
  local function beside(change, sql, params, second_change)
    local blockers, loop, answer = { w.engine:session(), w.engine:session() }, cqueues.new(), nil
    for i, blocker in ipairs(blockers) do
      blocker.dispatcher:begin()
      blocker.dispatcher:run { { source = "ds_0", sql = ("SELECT pg_advisory_xact_lock(%d)"):format(6 + i) } }
    end
    loop:wrap(function() answer = column(session, sql, params) end)
    loop:wrap(function()
      local deadline, since = host.now() + 30, "-infinity"
      for i, each in ipairs { change, second_change } do
        while not answer and w:on("ds_0", WAITING, { since }).count == 0 do
          assert(host.now() < deadline, "the statement never paused")
          host.sleep(0.005)
        end
        assert(not answer, answer)
        assert(w.engine:query(each))
        since = w:on("ds_0", "SELECT now()").rows[1][1]
        blockers[i]:close()
      end
    end)
    local ok, failure = loop:loop()
    for _, blocker in ipairs(blockers) do blocker:close() end
    assert(ok, failure)
    local ids = {}
    for id in answer:gmatch "%S+" do ids[#ids + 1] = tonumber(id) or error(answer) end
    table.sort(ids)
    return table.concat(ids, " ")
  end

  lazy_setup(function()
    w = world.new {}
    session = w.session
    for _, source in ipairs { "ds_0", "ds_1" } do w:on(source, PAUSE) end
  end)
  lazy_teardown(function() w:close() end)
  before_each(function() assert(session:raw("DELETE FROM sale; DELETE FROM line; DELETE FROM visit; " .. FIRST)) end)
  after_each(function() session:close() end)

  for _, first in ipairs { "SELECT", "BEGIN" } do
    for _, case in ipairs {
      { "UPDATE sale SET units = units + 1 WHERE state = 'a' AND pause(sale_id) RETURNING sale_id" },
      { "UPDATE ONLY sale AS s SET units = $1 FROM (VALUES ('a')) v (x) WHERE s.state = x AND units < $1::int + $2 "
        .. "AND pause(sale_id) RETURNING sale_id", { 1, 2 } },
      { "WITH v AS (SELECT 'a' AS x) DELETE FROM sale USING v WHERE state = x AND pause(sale_id) RETURNING sale_id" },
      { "DELETE FROM sale WHERE sale_id IN (4, 10, 11, 12, 13) AND pause(sale_id) RETURNING sale_id" },
      { "WITH gone AS (DELETE FROM sale WHERE pause(sale_id) RETURNING sale_id) SELECT * FROM gone" },
      { "SELECT sale_id FROM sale WHERE pause(sale_id) FOR UPDATE" },
      { "SELECT sale_id FROM sale WHERE pause(sale_id) FOR UPDATE NOWAIT" },
      { "SELECT s.sale_id FROM sale s JOIN sale t USING (customer_id, sale_id) WHERE pause(s.sale_id) FOR UPDATE" },
      { "SELECT * FROM (SELECT sale_id FROM sale WHERE pause(sale_id) FOR UPDATE) locked" },
      { "WITH l AS (SELECT sale_id FROM sale WHERE pause(sale_id) FOR UPDATE) SELECT count(*) FROM l", nil, "5" },
      { "SELECT count(*) FROM (SELECT FROM sale WHERE pause(sale_id) FOR UPDATE) locked", nil, "5" },
      { "SELECT sale_id FROM sale s (sale_id) WHERE pause(sale_id) FOR UPDATE" },
      { "SELECT sale_id FROM sale WHERE pause(sale_id) AND random() < 2 FOR UPDATE" },
      { "UPDATE sale SET units = 1 WHERE pause(sale_id) AND random() < 2 RETURNING sale_id" },
      { "SELECT sale_id FROM sale WHERE pause(sale_id) ORDER BY sale_id FOR UPDATE", nil, "4" },
    } do
      it(("has all of a concurrent INSERT or none, after %s: %s"):format(first, case[1]), function()
        assert(session:raw(first))
        assert.equal(case[3] or "4 10 11 12 13", beside(BATCH, case[1], case[2]))
      end)
    end

    it("are those of the moment at which the rest of a WITH reads, after " .. first, function()
      assert(session:raw(first))
      assert.equal("4 10 110", beside("WITH s AS (INSERT INTO sale (sale_id, customer_id) VALUES (10, 2)) "
        .. "INSERT INTO line (line_id, sale_id, customer_id) VALUES (110, 10, 2)",
        "WITH w AS (UPDATE sale SET units = 1 WHERE customer_id = 2 AND sale_id IN (4, 10) AND pause(sale_id) "
        .. "RETURNING sale_id) SELECT sale_id FROM w UNION ALL SELECT line_id FROM line"))
    end)
  end

  it("changes each row once, and keeps the transaction's earlier work", function()
    assert(session:raw "BEGIN; UPDATE sale SET units = 5")
    beside(BATCH, "UPDATE sale SET units = units + 1 WHERE pause(sale_id)")
    assert.equal("6 1 1 1 1", column(session, "SELECT units FROM sale ORDER BY sale_id"))
  end)

  it("has all the rows that a transaction on one source makes match", function()
    assert(session:raw(BATCH:gsub("'a'", "'b'") .. ""))
    assert.equal("4 10 11", beside("UPDATE sale SET state = 'a' WHERE customer_id = 2 AND state = 'b'",
      "UPDATE sale SET units = 1 WHERE CASE WHEN state = 'a' THEN pause(sale_id) END AND customer_id = 2 "
      .. "RETURNING sale_id"))
  end)

  it("needs no primary key", function()
    assert(session:raw "INSERT INTO visit VALUES ('2024-01-01', 1, 0)")
    assert.equal("1 2 3", beside("INSERT INTO visit VALUES ('2024-01-02', 2, 0), ('2024-02-02', 3, 0)",
      "UPDATE visit SET score = 1 WHERE pause(customer_id) RETURNING customer_id"))
  end)

  it("are found at REPEATABLE READ when a lone statement has to run again", function()
    assert.equal("1 1 1 1 1", beside(BATCH, "DELETE FROM sale WHERE pause(sale_id) AND random() < 2 "
      .. "RETURNING (current_setting('transaction_isolation') = 'repeatable read')::int"))
  end)

  it("needs no right to read the whole table", function()
    local role = "columns_only_" .. w.engine.rules.sources[1].database
    w:on("ds_0", "CREATE ROLE " .. role)
    for _, source in ipairs { "ds_0", "ds_1" } do
      w:on(source, "GRANT UPDATE, SELECT (sale_id) ON sale_0, sale_1 TO " .. role)
    end
    assert(session:raw("BEGIN; SET LOCAL ROLE " .. role))
    assert.equal("4 10 11 12 13", beside(BATCH, "UPDATE sale SET units = 1 WHERE pause(sale_id) RETURNING sale_id"))
  end)

  it("needs no primary key to lock in order", function()
    assert(session:raw "INSERT INTO visit VALUES ('2024-01-01', 1, 0)")
    assert.equal("1", beside("INSERT INTO visit VALUES ('2024-01-02', 2, 0), ('2024-02-02', 3, 0)",
      "SELECT customer_id FROM visit WHERE pause(customer_id) ORDER BY customer_id FOR UPDATE"))
  end)

  it("does not delete a new sale because its line came after the subquery", function()
    assert(session:raw "INSERT INTO line (line_id, sale_id, customer_id) VALUES (4, 4, 2)")
    assert.equal("", beside("WITH s AS (" .. BATCH .. " RETURNING sale_id, customer_id) "
      .. "INSERT INTO line (line_id, sale_id, customer_id) SELECT sale_id, sale_id, customer_id FROM s",
      "DELETE FROM sale WHERE sale_id NOT IN (SELECT line_id FROM line WHERE pause(line_id)) RETURNING sale_id"))
  end)

  it("needs no primary key to lock in order in a subquery", function()
    assert(session:raw "INSERT INTO visit VALUES ('2024-01-01', 1, 0)")
    assert.equal("1", beside("INSERT INTO visit VALUES ('2024-01-02', 2, 0), ('2024-03-02', 3, 0)",
      "SELECT * FROM (SELECT customer_id FROM visit WHERE pause(customer_id) ORDER BY 1 LIMIT 9 FOR UPDATE) locked"))
  end)

  for _, first in ipairs { "SELECT", "BEGIN" } do
    describe("with a subquery that is fetched first, after " .. first, function()
      local LINES = "(SELECT line_id FROM line WHERE pause(line_id))"
      local VISITS = "INSERT INTO visit VALUES ('2024-01-01', 4, 0), ('2024-03-01', 4, 0)"

      before_each(function()
        assert(session:raw("DELETE FROM state; DELETE FROM town; INSERT INTO line VALUES (4, 4, 2); " .. VISITS))
        assert(session:raw(first))
      end)

      for _, sql in ipairs {
        "SELECT customer_id FROM visit WHERE customer_id NOT IN %s ORDER BY 1 FOR UPDATE",
        "SELECT sale_id FROM sale WHERE sale_id NOT IN %s FOR UPDATE",
        "SELECT sale_id FROM sale WHERE customer_id = 1 AND sale_id = 13 AND sale_id NOT IN %s FOR UPDATE",
        "SELECT sale_id FROM sale WHERE sale_id NOT IN %s LIMIT 1 FOR UPDATE SKIP LOCKED",
        "SELECT sale_id FROM sale JOIN sale t USING (customer_id, sale_id) WHERE sale_id NOT IN %s FOR UPDATE",
        "SELECT * FROM (SELECT sale_id FROM sale WHERE sale_id NOT IN %s FOR UPDATE) locked",
        "SELECT town FROM town WHERE town::int NOT IN %s FOR UPDATE",
        "DELETE FROM town WHERE town::int NOT IN %s RETURNING town",
        "DELETE FROM state WHERE state::int NOT IN %s RETURNING state",
      } do
        it("has no row that came with its line: " .. sql, function()
          assert.equal("", beside("INSERT INTO line VALUES (13, 13, 1); INSERT INTO sale VALUES (13, 1); "
            .. "INSERT INTO visit VALUES ('2024-03-02', 13); INSERT INTO town VALUES ('13'); "
            .. "INSERT INTO state VALUES ('13')", sql:format(LINES)))
        end)
      end

      for _, case in ipairs {
        { "UPDATE sale SET sale_id = 6", "6" }, { "UPDATE sale SET sale_id = 7", "7" },
        { "UPDATE sale SET sale_id = 8, customer_id = 1", "8" }, { "UPDATE sale SET units = 4", "" },
        { "DELETE FROM sale", "" },
      } do
        it("locks the latest version after " .. case[1], function()
          assert.equal(case[2], beside(case[1],
            ("SELECT sale_id FROM sale WHERE units NOT IN %s ORDER BY 1 FOR UPDATE"):format(LINES)))
        end)
      end

      it("follows a row without a primary key, and keeps its snapshot", function()
        assert.equal("2 2", beside("UPDATE visit SET score = 1; UPDATE visit SET score = 2; " .. VISITS,
          ("SELECT score FROM visit WHERE customer_id IN %s ORDER BY at FOR UPDATE"):format(LINES)))
      end)

      for _, case in ipairs { { "", "2 2" }, { "AND at = '2024-01-01'", "2" } } do
        it("changes a row without a primary key that is updated during the second try " .. case[1], function()
          assert.equal(case[2], beside("INSERT INTO line VALUES (98, 4, 2)",
            ("UPDATE visit SET score = score + 1 WHERE customer_id IN %s %s RETURNING score"):format(LINES, case[1]),
            nil, "UPDATE visit SET score = 1"))
        end)
      end
    end)

    it("come with the unlocked rows of one moment, after " .. first, function()
      assert(session:raw "INSERT INTO sale VALUES (13, 1)")
      assert(session:raw "INSERT INTO line VALUES (4, 4, 2, '', 5), (13, 13, 1, '', 5)")
      assert(session:raw(first))
      assert.equal("4 6", beside("UPDATE line SET n = CASE line_id WHEN 4 THEN 4 ELSE 6 END",
        "SELECT n FROM sale s JOIN line USING (customer_id, sale_id) WHERE pause(sale_id) ORDER BY sale_id "
        .. "FOR UPDATE OF s"))
    end)
  end
end)
