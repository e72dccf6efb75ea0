local config = require "moonshard.config"
local world = require "spec.support.world"

describe("strategies", function()
  local w, session

  setup(function()
    w = world.new { rules = "spec/fixtures/strategies.yaml", setup = {
      "CREATE TABLE pair (id int PRIMARY KEY, a int, b bigint)", "CREATE TABLE note (id int)",
      "CREATE TABLE memo (id int)", "CREATE TABLE plain (id int)", "CREATE TABLE everywhere (id int)",
      "CREATE TABLE event (id int, day date)", "CREATE TABLE detail (id int, day date)",
      "CREATE TABLE dealt (id bigint)", "CREATE TABLE banded (id int)",
      "INSERT INTO pair SELECT g, g % 5, g / 5 FROM generate_series(0, 39) g", "INSERT INTO plain VALUES (1), (2)",
    } }
    session = w.session
  end)
  teardown(function() w:close() end)
  after_each(function() session:hint(nil) end)

  local function nodes(sql, ...)
    local list = {}
    for i, unit in ipairs(assert(w.engine:plan(sql, ...)).units) do
      list[i] = unit.source .. "." .. (unit.sql:match "FROM (%S+)" or ""):gsub('"', "")
    end
    return table.concat(list, " ")
  end

  local function ids(sql, ...)
    local list = {}
    for i, row in ipairs(assert(session:query(sql, ...))) do list[i] = row.id end
    table.sort(list)
    return list
  end

  local function assert_fails(sqlstate, pattern, sql)
    local rows, message, state = session:query(sql)
    assert.same({ nil, sqlstate }, { rows, state }, sql)
    assert.matches(pattern, message)
  end

  it("lay out auto tables", function()
    for _, name in ipairs { "dealt", "banded" } do
      w:same(("INSERT INTO %s SELECT generate_series(0, 30)"):format(name))
      w:same(("SELECT * FROM %s WHERE id IN (3, 10, 25) OR id BETWEEN 8 AND 12"):format(name))
    end
    assert.equal("ds_1.banded_1", nodes "SELECT * FROM banded WHERE id >= 10 AND id < 20")
  end)

  it("place enum labels by a LIST", function()
    w:same "CREATE TYPE region AS ENUM ('us', 'eu', 'asia')"
    w:same "CREATE TABLE ticket (id int, region region)"
    w:same "INSERT INTO ticket VALUES (1, 'eu'), (2, 'us'), (3, ('as' || 'ia')::region), (4, 'eu'::region)"
    assert.same({ { "1" }, { "4" } }, w:on("ds_1", "SELECT id FROM ticket ORDER BY id").rows)
    for _, sql in ipairs {
      "SELECT id FROM ticket WHERE region = 'eu'", "SELECT id FROM ticket WHERE region > 'us' ORDER BY region, id",
      "SELECT id FROM ticket WHERE region IN ('asia', 'eu')", "SELECT id FROM ticket WHERE region = 'mars'",
      "SELECT count(*) FROM ticket GROUP BY region", "UPDATE ticket SET region = 'asia' WHERE id = 2",
      "INSERT INTO ticket VALUES (5, 'mars')",
    } do
      w:same(sql)
    end
    assert.equal("ds_1.ticket", nodes "SELECT * FROM ticket WHERE region = 'eu'")
    assert(w:same "UPDATE ticket SET region = 'eu' WHERE id = 2")
    assert(w:same "SELECT id FROM ticket WHERE region = 'eu'")
    assert_fails("0A000", "cannot be renamed", "ALTER TYPE region RENAME VALUE 'eu' TO 'europe'")
  end)

  describe("on several columns", function()
    it("narrow only when every column is given", function()
      assert.equal("ds_1.pair_0", nodes("SELECT * FROM pair WHERE a = 1 AND b = $1", 2))
      assert.equal("ds_1.pair_0 ds_1.pair_1", nodes "SELECT * FROM pair WHERE a = 1 AND b IN (2, 3)")
      assert.equal("ds_0.pair_2 ds_1.pair_0", nodes "SELECT * FROM pair WHERE (a, b) IN ((1, 2), (2, 0))")
      assert.equal("ds_1.pair_0 ds_1.pair_1 ds_1.pair_2", nodes "SELECT * FROM pair WHERE a = 1 AND b > 2")
    end)

    it("answer as one database does", function()
      for _, condition in ipairs {
        "a = 1 AND b = 2", "a IN (1, 2, NULL) AND b = ANY('{0,4,5}')", "(b, a) IN ((1, 2), (2, 0), (NULL, 1))",
        "b = 3", "a = 1 AND b = NULL", "a = 1 AND b = 2 OR a = 4 AND b = 1 + 1", "a = b AND a = 3",
        "(a, id) IN ((1, 6), (2, 7)) AND b = 1",
      } do
        w:same("SELECT * FROM pair WHERE " .. condition)
      end
      w:same "SELECT x.id, y.id FROM pair x JOIN pair y ON x.a = y.b AND x.b = y.a"
      w:same "SELECT x.id, y.id FROM pair x JOIN pair y ON x.a = y.a"
      w:same "SELECT b, count(*) FROM pair GROUP BY b"
      assert.equal("concat", w.engine:plan("SELECT 1 FROM pair x JOIN pair y USING (a, b)").tier)
    end)

    it("keep every row on its node", function()
      w:same "UPDATE pair SET b = b + 3 WHERE id = 7"
      w:same "UPDATE pair SET b = 7 WHERE id = 7"
      assert(w:same "UPDATE pair SET b = 5 WHERE id = 7")
      assert(w:same "SELECT id FROM pair WHERE (a, b) IN (SELECT a, 5 FROM pair WHERE id = 7)")
      assert_fails("0A000", "no node takes that value", "UPDATE pair SET a = 0, b = -1 WHERE id = 7")
      assert_fails("23502", "pair.b", "INSERT INTO pair (id, a) VALUES (99, 1)")
      assert_fails("23514", "a = 0 and b = %-1", "INSERT INTO pair VALUES (99, 0, -1)")
      w:same "SELECT * FROM pair"
    end)
  end)

  describe("by hint", function()
    it("need one to insert", function()
      assert_fails("0A000", "needs a database hint", "INSERT INTO note VALUES (1)")
      session:hint { database = 1 }
      assert_fails("0A000", "needs a table hint", "INSERT INTO note VALUES (1)")
      session:hint { database = { 0, 1 }, table = 0 }
      assert_fails("0A000", "one node", "INSERT INTO note VALUES (1)")
      session:hint { table = 7 }
      assert_fails("0A000", "names no node", "DELETE FROM note")
    end)

    it("follow the session, and a comment where the session gives no value", function()
      session:hint { database = 3, table = 0 }
      assert(session:query "INSERT INTO note VALUES (10)")
      local comment = "/* SHARDINGSPHERE_HINT: SHARDING_TABLE_VALUE=1 */ "
      assert.same({ 10 }, ids(comment .. "SELECT id FROM note"))
      session:hint { database = 3 }
      assert(session:query(comment .. "INSERT INTO note SELECT 9 + id + id FROM plain"))
      session:hint { table = 0 }
      assert(session:query "INSERT INTO note VALUES (0) /* ShardingSphere hint: NOTE.SHARDING_DATABASE_VALUE=-2 */")
      assert.same({ { "11" }, { "13" } }, w:on("ds_1", "SELECT id FROM note_1 ORDER BY 1").rows)
      session:hint { database = 3, table = 0 }
      assert.same({ 10 }, ids "SELECT id FROM note")
      session:hint { database = 0, tables = { note = { database = 1 } } }
      assert.same({ 10, 11, 13 }, ids "SELECT note.id FROM note JOIN plain ON plain.id = 2")
      session:hint(nil)
      assert.same({ 0, 10, 11, 13 }, ids "SELECT id FROM note")
    end)

    it("read each call's own comments, and no strings", function()
      local sql = "/* SHARDINGSPHERE_HINT: SHARDING_DATABASE_VALUE=%d, shardingTableValue=1 */ SELECT * FROM note"
      assert.equal("ds_0.note_1", nodes(sql:format(0)))
      assert.equal("ds_1.note_1", nodes(sql:format(1)))
      assert.equal(4, #w.engine:plan("/* no hint */ SELECT * FROM note").units)
      assert.equal(4, #w.engine:plan("/**/ SELECT '/* SHARDINGSPHERE_HINT: SHARDING_TABLE_VALUE=1 */' FROM note").units)
    end)

    it("touch nothing beyond the hint when the key lies elsewhere", function()
      session:hint { database = 0 }
      assert(session:query "INSERT INTO memo VALUES (2)")
      assert_fails("23514", "id = 1", "INSERT INTO memo VALUES (1)")
      session:hint { database = 1 }
      assert.equal(0, session:query("DELETE FROM memo WHERE id = 2").affected_rows)
    end)

    it("leave other strategies alone", function()
      session:hint { database = 0, table = 0, primary = true }
      w:same "INSERT INTO plain VALUES (3)"
      w:same "SELECT * FROM plain"
      assert.same({ { "3" } }, w:on("ds_1", "DELETE FROM plain WHERE id = 3 RETURNING id").rows)
    end)

    it("confine a statement to a data source, also a cached point", function()
      local on = "/* SHARDINGSPHERE_HINT: DATA_SOURCE_NAME=ds_%d, WRITE_ROUTE_ONLY=true */ "
      assert.same({ 1 }, ids(on:format(1) .. "SELECT id FROM plain"))
      for _ = 1, 3 do
        assert.same({ 1 }, ids("/* */ SELECT id FROM plain WHERE id = $1", 1))
        assert.same({}, ids(on:format(0) .. "SELECT id FROM plain WHERE id = $1", 1))
      end
      assert.is_true(w.engine:plan(on:format(0) .. "SELECT 1").call.hint.primary)
      assert.same({ w.engine.rules.sources[2].database }, ids(on:format(1) .. "SELECT current_database() AS id"))
      assert_fails("0A000", "belongs on ds_1", on:format(0) .. "INSERT INTO plain VALUES (5)")
      assert_fails("0A000", "broadcast", on:format(0) .. "INSERT INTO everywhere VALUES (5)")
      assert_fails("0A000", "DDL", on:format(0) .. "DROP TABLE plain")
      assert_fails("0A000", "not a data source", on:format(9) .. "SELECT 1")
      session:hint { source = "ds_0" }
      assert.same({}, ids("/* */ SELECT id FROM plain WHERE id = $1", 1))
      assert.same({ 2 }, ids "SELECT 1; SELECT max(id) AS id FROM plain")
    end)

    it("hold to that data source for broadcast and unsharded tables", function()
      w:same "INSERT INTO everywhere VALUES (1)"
      w:same "CREATE TABLE lone (id int)"
      assert(session:query "BEGIN; SELECT * FROM lone")
      session:hint { source = "ds_1" }
      assert.same({ w.engine.rules.sources[2].database }, ids "SELECT current_database() AS id FROM everywhere")
      assert(session:query "COMMIT")
      assert_fails("0A000", "no node of lone", "SELECT * FROM pair JOIN lone USING (id)")
      assert_fails("0A000", "no node of lone", "INSERT INTO lone VALUES (1)")
    end)

    it("refuse what they cannot honour", function()
      for text, pattern in pairs {
        ["SKIP_SQL_REWRITE=true"] = "not supported", ["SHARDING_TABEL_VALUE=1"] = "not supported",
        ["WRITE_ROUTE_ONLY"] = "KEY=value", ["nota.SHARDING_TABLE_VALUE=1"] = "no rule",
        ["WRITE_ROUTE_ONLY=1"] = "true or false", ["dataSourceName=ds_0, DATA_SOURCE_NAME=ds_1"] = "twice",
      } do
        assert_fails("0A000", pattern, ("/* SHARDINGSPHERE_HINT: %s */ SELECT * FROM plain WHERE id = 1"):format(text))
      end
      for _, given in ipairs { { databse = 1 }, { table = 1.5 }, { source = "x" }, { tables = { x = {} } }, 1 } do
        assert.has_error(function() session:hint(given) end)
      end
    end)
  end)

  describe("by INTERVAL with no upper bound", function()
    local function create(source, name)
      w:on(source, ("CREATE TABLE %s (LIKE %s)"):format(name, (name:gsub("%d+$", "202401"))))
    end

    it("take a month once its table exists", function()
      w:same "INSERT INTO event VALUES (1, '2024-01-05'), (2, '2024-01-06')"
      assert_fails("23514", "2024%-02%-01", "INSERT INTO event VALUES (2, '2024-02-01')")
      w:same "SELECT * FROM event WHERE id = 2 AND day = '2024-02-01'"
      create("ds_0", "event_202402")
      create("ds_1", "event_203107")
      w:same "INSERT INTO event VALUES (2, '2024-02-01')"
      w:same "INSERT INTO event VALUES (3, '2031-07-31'), (4, '2024-02-29')"
      assert_fails("23514", "2024%-02%-01", "INSERT INTO event VALUES (1, '2024-02-01')")
      w:same "SELECT * FROM event WHERE day > '2024-01-31'"
    end)

    it("read at once a table that someone else has filled, and no stray one", function()
      create("ds_1", "event_202403")
      create("ds_1", "event_2024031")
      w:on("ds_1", "INSERT INTO event_2024031 VALUES (7, '2024-03-03')")
      w:on("ds_1", "INSERT INTO event_202403 VALUES (5, '2024-03-03')")
      assert(w:reference "INSERT INTO event VALUES (5, '2024-03-03')")
      w:same "SELECT * FROM event WHERE id = 5 AND day = '2024-03-03'"
      w:same "SELECT count(*) FROM event"
    end)

    it("keep bound tables paired", function()
      create("ds_1", "detail_202403")
      w:same "INSERT INTO detail VALUES (5, '2024-03-03'), (1, '2024-01-05')"
      w:same "SELECT * FROM event JOIN detail USING (id, day)"
      w:same "SELECT * FROM detail LEFT JOIN event USING (id, day)"
    end)

    it("see a table that is newer than the transaction's snapshot, and go by the schema", function()
      w:same "BEGIN ISOLATION LEVEL REPEATABLE READ"
      w:same "SELECT * FROM public.event"
      create("ds_0", "event_202406")
      assert(w.engine:query "SELECT * FROM event")
      w.engine.pools.host.sleep(1) -- until the deepest check is due
      w:same "INSERT INTO event VALUES (8, '2024-06-06')"
      w:same "SELECT * FROM event"
      w:same "COMMIT"
      w:same "CREATE SCHEMA other"
      w:same "CREATE TABLE other.event (id int, day date)"
      w:same "SELECT * FROM other.event"
      w:same "DROP SCHEMA other CASCADE"
      w:same "SELECT * FROM event"
    end)

    it("forget a table that was dropped", function()
      w:on("ds_1", "DROP TABLE event_203107")
      assert(w:reference "DELETE FROM event WHERE id = 3")
      w:same "SELECT * FROM event WHERE id = 3 AND day = '2031-07-31'"
      w:same "SELECT * FROM event"
    end)

    it("run DDL on the tables that exist", function()
      create("ds_0", "event_202412")
      w:same "ALTER TABLE event ADD COLUMN more int DEFAULT 7"
      w:same "INSERT INTO event VALUES (6, '2024-12-01', 8)"
      w:same "SELECT * FROM event"
      w:same "DROP TABLE event, detail"
      local left = "SELECT relname FROM pg_class WHERE relname ~ '^(event|detail)_'"
      assert.same({ {}, { { "event_2024031" } } }, { w:on("ds_0", left).rows, w:on("ds_1", left).rows })
    end)
  end)
end)

describe("default strategies", function()
  local RULES = [[
dataSources: {ds_0: {url: "postgresql://localhost/a"}, ds_1: {url: "postgresql://localhost/b"}}
rules:
- !SHARDING
  tables: {t: {actualDataNodes: "ds_${0..1}.t_${0..1}"}}
  defaultDatabaseStrategy: {hint: {shardingAlgorithmName: named}}
  defaultTableStrategy: {complex: {shardingColumns: "a, b", shardingAlgorithmName: both}}
  shardingAlgorithms:
    named: {type: HINT_INLINE}
    both: {type: COMPLEX_INLINE, props: {algorithm-expression: "t_${(a + b.length()) % 2}"}}
- !ENCRYPT
  tables: {t: {columns: {secret: {cipher: {name: hidden, encryptorName: aes}}}}}
  encryptors: {aes: {type: AES, props: {aes-key-value: key, digest-algorithm-name: SHA-1}}}
]]

  it("may be hint and complex ones, and hints outlive a decorator's pass", function()
    local w = world.new { rules = RULES, setup = { "CREATE TABLE t (a int, b text, secret text)" } }
    finally(function() w:close() end)
    local hint = "/* SHARDINGSPHERE_HINT: SHARDING_DATABASE_VALUE=ds_%d */ "
    w:same(hint:format(1) .. "INSERT INTO t VALUES (1, 'xy', 'one')")
    assert.same({ { "1" } }, w:on("ds_1", "SELECT a FROM t_1").rows)
    w:same(hint:format(1) .. "SELECT * FROM t WHERE secret = 'one'")
    assert.equal(0, #w.engine:query(hint:format(0) .. "SELECT * FROM t WHERE secret = 'one'"))
  end)

  it("stop the load when the algorithm does not suit them", function()
    for pattern, change in pairs {
      ["is for a complex strategy"] = { "Name: named", "Name: both" },
      ["is for a hint strategy"] = { "Name: both", "Name: named" },
      ["not among the sharding columns"] = { '"a, b"', '"a, c"' }, ["listed twice"] = { '"a, b"', '"a, A"' },
      ["lenght"] = { "length", "lenght" },
    } do
      local ok, failure = pcall(config.parse, (RULES:gsub(unpack(change))))
      assert.is_false(ok)
      assert.matches(pattern, failure.message)
    end
  end)
end)
