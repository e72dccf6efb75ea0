-- Each test stops a statement at a row of its first node, commits another transaction, and lets it go on.
local cqueues = require "cqueues"
local host = require "moonshard.standalone.host"
local sessions = require "spec.support.sessions"
local world = require "spec.support.world"

local column = sessions.column

local WAITING = "SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
-- Waits for as long as someone holds advisory lock 7.
local PAUSE = "CREATE FUNCTION pause(bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$BEGIN "
  .. "WHILE EXISTS (SELECT FROM pg_lock_status() WHERE locktype = 'advisory' AND objid = 7) "
  .. "LOOP PERFORM pg_sleep(0.005); END LOOP; RETURN true; END$$"
-- Sale 4 is on ds_0.sale_0, the first node. There is one new sale for each node.
local FIRST = "INSERT INTO sale (sale_id, customer_id, state, units) VALUES (4, 2, 'a', 0)"
local BATCH = "INSERT INTO sale (sale_id, customer_id, state, units) "
  .. "VALUES (10, 2, 'a', 0), (11, 2, 'a', 0), (12, 1, 'a', 0), (13, 1, 'a', 0)"

describe("the rows that a statement changes or locks", function()
  local w, session

  local function beside(change, sql, params)
    local blocker, loop, answer = w.engine:session(), cqueues.new(), nil
    blocker.dispatcher:begin()
    blocker.dispatcher:run { { source = "ds_0", sql = "SELECT pg_advisory_xact_lock(7)" } }
    loop:wrap(function() answer = column(session, sql, params) end)
    loop:wrap(function()
      local deadline = host.now() + 30
      while not answer and w:on("ds_0", WAITING).count == 0 do
        assert(host.now() < deadline, "the statement never paused")
        host.sleep(0.005)
      end
      assert(not answer, answer)
      assert(w.engine:query(change))
      blocker:close()
    end)
    local ok, failure = loop:loop()
    blocker:close()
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
end)
