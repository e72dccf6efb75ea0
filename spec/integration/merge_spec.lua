-- MERGE into a sharded table, and a read of the table that a write inside WITH changes.
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://localhost/a"}
  ds_1: {url: "postgresql://localhost/b"}
rules:
- !SHARDING
  autoTables:
    stock: &by_id
      actualDataSources: ds_0, ds_1
      shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: four}}
    delivery: *by_id
    loose: *by_id
    made:
      actualDataSources: ds_0, ds_1
      shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: four}}
      keyGenerateStrategy: {column: id, keyGeneratorName: ids}
  shardingAlgorithms:
    four: {type: MOD, props: {sharding-count: 4}}
  keyGenerators:
    ids: {type: SNOWFLAKE}
- !BROADCAST
  tables: [unit]
- !SINGLE
  tables: [ds_1.public.far]
]]

local SETUP = {
  "CREATE TABLE stock (id int PRIMARY KEY, n int DEFAULT 7 CHECK (n >= 0), name varchar(8), tags text[])",
  "CREATE TABLE delivery (id int, item int, n int)",
  "CREATE TABLE loose (id int, n int)",
  "CREATE TABLE made (id bigint PRIMARY KEY, name text)",
  "CREATE TABLE unit (id int PRIMARY KEY, n int)",
  "CREATE TABLE far (id int, n int)",
  "INSERT INTO delivery VALUES (1, 2, 10), (2, 3, 0), (3, 9, 30), (8, 8, NULL)",
  "INSERT INTO far VALUES (2, 5), (21, 6)",
}

local ROWS = {
  stock = "SELECT i, i, 'n' || i FROM generate_series(1, 6) i",
  loose = "VALUES (1, 1), (1, 1), (1, 2), (2, NULL)",
  unit = "VALUES (1, 1), (20, 2)",
}

local UPSERT = " WHEN MATCHED THEN UPDATE SET n = s.n + d.n WHEN NOT MATCHED THEN INSERT (id, n) VALUES (id, n)"

describe("a write that needs several statements", function()
  local w
  setup(function() w = world.new { rules = RULES, setup = SETUP } end)
  teardown(function() w:close() end)
  before_each(function()
    for name, rows in pairs(ROWS) do
      w:same("DELETE FROM " .. name)
      w:same(("INSERT INTO %s %s"):format(name, rows))
    end
  end)

  local function same_effect(sql, params)
    local _, _, sqlstate = w:same(sql, params)
    for name in pairs(ROWS) do w:same("SELECT * FROM " .. name) end
    return sqlstate
  end

  for _, case in ipairs {
    { "MERGE INTO stock s USING (VALUES (1, 5), (2, NULL), (30, 1)) d (id, n) ON s.id = d.id" .. UPSERT },
    { "MERGE INTO stock s USING delivery d ON (s.id = d.id)" .. UPSERT },
    { "MERGE INTO stock s USING (SELECT item AS id, sum(n) AS n FROM delivery GROUP BY 1) d ON s.id = d.id" .. UPSERT },
    { "MERGE INTO stock s USING far d ON s.id = d.id" .. UPSERT },
    { "MERGE INTO stock s USING unit d ON s.id = d.id" .. UPSERT },
    { "MERGE INTO stock s USING (SELECT id + 3 AS id, n FROM stock) d ON s.id = d.id" .. UPSERT },
    { "WITH d AS (SELECT item AS id, n FROM delivery) MERGE INTO stock s USING d ON s.id = d.id" .. UPSERT },
    { "WITH d AS (DELETE FROM loose WHERE id = 2 RETURNING *) MERGE INTO stock s USING d ON s.id = d.id" .. UPSERT },
    { "MERGE INTO stock s USING unnest($1::int[], $2::int[]) d (id, n) ON s.id = d.id" .. UPSERT,
      params = { "{1,40}", "{2,3}" } },
    { "MERGE INTO stock USING (SELECT $1::int AS k) d ON id = k WHEN MATCHED AND n < $2 THEN UPDATE SET n = $2, "
      .. "name = $3", params = { 2, 50, "it's" } },
    { "MERGE INTO stock s USING delivery d JOIN far f ON f.id = d.item ON s.id = f.id WHEN MATCHED THEN DELETE" },
    { [[MERGE INTO stock s USING generate_series(1, 9) i ON s.id = i WHEN MATCHED AND n = 1 THEN UPDATE SET n = 2
      WHEN MATCHED AND n = 2 THEN UPDATE SET (name, tags) = ('a "b",\', '{x,NULL}') WHEN MATCHED AND n = 3 THEN
      DO NOTHING WHEN MATCHED AND n = 4 THEN DELETE WHEN NOT MATCHED AND i = 7 THEN INSERT VALUES (i, DEFAULT, 'NULL')
      WHEN NOT MATCHED AND i = 8 THEN INSERT (name, id) VALUES (NULL, i)]] },
    { "MERGE INTO stock s USING far d ON s.id = d.id WHEN MATCHED THEN UPDATE SET n = DEFAULT" },
    { "MERGE INTO stock s USING far d ON s.id = d.id WHEN MATCHED THEN UPDATE SET n = (SELECT max(n) FROM delivery)" },
    { "MERGE INTO stock s USING far d ON s.id = d.id WHEN MATCHED THEN UPDATE SET id = s.id + 101" },
    { "MERGE INTO stock s USING far d ON false WHEN MATCHED THEN DELETE" },
    { "MERGE INTO loose s USING (VALUES (1, 1), (2, 1), (3, 3)) d (id, n) ON s.id = d.id" .. UPSERT },
    { "MERGE INTO loose s USING delivery d ON s.id = d.id" .. UPSERT },
    { "MERGE INTO stock s USING (VALUES (1, 1), (1, 2)) d (id, n) ON s.id = d.id "
      .. "WHEN MATCHED AND d.n = 2 THEN DELETE" },
    { "MERGE INTO stock s USING (VALUES (1, 1), (1, 1)) d (id, n) ON s.id = d.id" .. UPSERT, "21000" },
    { "MERGE INTO loose s USING (VALUES (1, 1), (1, 2)) d (id, n) ON s.id = d.id WHEN MATCHED THEN DELETE", "21000" },
    { "MERGE INTO stock s USING (VALUES (9, 1), (9, 1)) d (id, n) ON s.id = d.id" .. UPSERT, "23505" },
    { "MERGE INTO stock s USING (VALUES (1, 1), (9, -1)) d (id, n) ON s.id = d.id" .. UPSERT, "23514" },
    { "MERGE INTO stock s USING far d ON s.id = d.id WHEN MATCHED THEN UPDATE SET name = repeat('x', 9)", "22001" },
    { "MERGE INTO stock s USING far d ON s.id = d.id WHEN MATCHED THEN UPDATE SET n = name", "42804" },
    { "MERGE INTO stock s USING far d ON s.id = d.id WHEN NOT MATCHED THEN INSERT VALUES (s.id)", "42P01" },
    { "MERGE INTO stock s USING far d ON s.id = d.id WHEN NOT MATCHED THEN INSERT DEFAULT VALUES", "23502" },

    { "WITH i AS (INSERT INTO stock VALUES (1), (12) ON CONFLICT DO NOTHING RETURNING id) "
      .. "SELECT * FROM i UNION ALL SELECT id FROM stock" },
    { "WITH i AS (INSERT INTO stock (id) VALUES ($1), ($2) ON CONFLICT DO NOTHING RETURNING *) "
      .. "SELECT * FROM i UNION ALL SELECT * FROM stock WHERE id IN ($1, $2)", params = { 1, 12 } },
    { "WITH old AS (SELECT id FROM stock WHERE name = 'n2'), i AS (INSERT INTO stock (id, name) SELECT 12, 'n2' "
      .. "WHERE NOT EXISTS (SELECT FROM old) RETURNING id) SELECT id FROM i UNION ALL SELECT id FROM old" },
    { "WITH u AS (UPDATE stock SET n = 0 RETURNING id, n) SELECT u.n, stock.n FROM u JOIN stock USING (id)" },
    { "WITH d AS (DELETE FROM stock WHERE n > 2 RETURNING id) SELECT count(*), (SELECT count(*) FROM stock) FROM d" },
    { "WITH d AS (DELETE FROM stock RETURNING id) INSERT INTO loose SELECT id, n FROM stock WHERE id IN (TABLE d)" },
    { "WITH i AS (INSERT INTO unit VALUES (3, 3) RETURNING *) SELECT * FROM i UNION ALL SELECT * FROM unit" },
  } do
    it(case[1], function() assert.equal(case[2], same_effect(case[1], case.params)) end)
  end

  it("needs the right to write, even for a clause that meets no row", function()
    local function sqlstate(clause)
      return (select(3, w.session:raw("MERGE INTO stock s USING (VALUES (1)) d (id) ON s.id = d.id WHEN " .. clause)))
    end
    finally(function() assert(w.session:raw "ROLLBACK; RESET ROLE") end)
    assert(w.session:raw "BEGIN READ ONLY")
    assert.equal("25006", sqlstate "MATCHED AND false THEN DELETE")
    assert(w.session:raw "ROLLBACK")
    local role = "merger_" .. w.engine.rules.source_named.ds_0.database
    w:on("ds_0", ("CREATE ROLE %s IN ROLE pg_read_all_data"):format(role))
    assert(w.session:raw("GRANT UPDATE (n) ON stock TO " .. role))
    assert(w.session:raw("SET ROLE " .. role))
    assert.is_nil(sqlstate "MATCHED AND false THEN UPDATE SET n = 1")
    assert.equal("42501", sqlstate "MATCHED AND false THEN UPDATE SET name = 'a'")
    assert.equal("42501", sqlstate "MATCHED AND false THEN DELETE")
    assert.equal("42501", sqlstate "MATCHED THEN UPDATE SET n = 1 WHEN NOT MATCHED THEN INSERT VALUES (d.id)")
  end)

  it("generates keys for the rows that MERGE inserts", function()
    local sql = "MERGE INTO made USING far ON false WHEN NOT MATCHED THEN INSERT (name) VALUES (n)"
    assert.equal(2, assert(w.session:raw(sql)).count)
    assert.same({ { "2" } }, w.session:raw("SELECT count(DISTINCT id) FROM made").rows)
  end)

  it("asks the nodes only for the rows that a list matches", function()
    local limits = w.engine.rules.limits
    local before = limits.held_rows
    finally(function() limits.held_rows = before end)
    limits.held_rows = 3
    w:same("MERGE INTO stock s USING (VALUES (1, 5), (31, 1)) d (id, n) ON s.id = d.id" .. UPSERT)
  end)

  -- This leaves the reference behind, so it comes last.
  it("decides again about a row that another client has changed meanwhile", function()
    local kind, other = require "moonshard.exec.operators.substatement", w.engine:session()
    local run, changes = kind.run, { "DELETE FROM stock WHERE id = 2", "UPDATE stock SET n = 100 WHERE id = 1" }
    finally(function() kind.run = run end)
    function kind.run(...)
      local answer = run(...)
      while changes[1] do assert(other:raw(table.remove(changes))) end
      return answer
    end
    assert(w.session:raw("MERGE INTO stock s USING (VALUES (1, 5), (2, 9)) d (id, n) ON s.id = d.id" .. UPSERT))
    other:close()
    assert.same({ { "105" }, { "9" } }, w.session:raw("SELECT n FROM stock WHERE id < 3 ORDER BY id").rows)
  end)
end)
