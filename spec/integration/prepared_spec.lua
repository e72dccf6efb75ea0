local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: { url: "postgresql://localhost/a%s", maxPoolSize: 1 }
  ds_1: { url: "postgresql://localhost/b", maxPoolSize: 1 }
rules:
- !SHARDING
  tables:
    t:
      actualDataNodes: ds_${0..1}.t
      databaseStrategy: { standard: { shardingColumn: id, shardingAlgorithmName: by_id } }
  shardingAlgorithms:
    by_id: { type: INLINE, props: { algorithm-expression: "ds_${id %% 2}" } }
]]
local SETUP = {
  "CREATE TABLE t (id int PRIMARY KEY, v int, at timestamptz)",
  "INSERT INTO t VALUES (1, 1, '2020-01-01 00:00Z'), (2, 2, '2020-01-01 00:00Z'), (4, 4, NULL)",
}

describe("prepared statements", function()
  local w

  local function open(query)
    w = world.new { rules = RULES:format(query or ""), setup = SETUP }
  end

  local function warm(sql, params)
    for _ = 1, 8 do w:same(sql, params) end
  end

  local function on_connection(sql)
    return require("moonshard.pg.result").raw(w.engine:session().dispatcher:run({ { source = "ds_0",
      sql = sql } })[1]).rows
  end

  local function kept(pattern)
    local count = 0
    for _, row in ipairs(on_connection "SELECT statement FROM pg_prepared_statements") do
      if row[1]:find(pattern) then count = count + 1 end
    end
    return count
  end

  local function behind_the_engine(sql)
    w:on("ds_0", sql)
    w:on("ds_1", sql)
    assert(w:reference(sql))
  end

  after_each(function() w:close() end)

  it("keeps a frequent text, and runs it by name", function()
    open()
    warm("SELECT v FROM t WHERE id = $1", { 2 })
    assert.same({ { "4" } }, on_connection [[
      SELECT generic_plans + custom_plans FROM pg_prepared_statements WHERE statement LIKE '%SELECT v %']])
  end)

  it("gives the same replies of any size, and around a notice", function()
    open "?prepareThreshold=1"
    for _, size in ipairs { 1, 0, 1, 3, 30000, 1 } do
      w:same("SELECT n, v FROM t, generate_series(1, $1::int) n WHERE id = 2", { size })
      w:same("SELECT FROM t WHERE id = 2 AND v = $1", { size + 1 })
      w:same("UPDATE t SET at = NULL WHERE id = 2 AND v = $1", { size + 1 })
      w:same("SELECT plainto_tsquery('english', $1) FROM t WHERE id = 2", { size == 1 and "the" or "cat" })
      w:same("SELECT v / $1 FROM t WHERE id = 2", { size })
    end
  end)

  it("keeps none with prepareThreshold=0", function()
    open "?prepareThreshold=0"
    warm("SELECT v FROM t WHERE id = $1", { 2 })
    assert.equal(0, kept ".")
  end)

  it("keeps no one-off text, long text, moment or statement over gathered rows", function()
    open()
    for i = 1, 50 do w:same("SELECT v FROM t WHERE id = 2 AND v < " .. i) end
    warm("SELECT v FROM t WHERE id = 2 AND v IN (" .. ("1, "):rep(4000) .. "2)")
    warm("SELECT v FROM t WHERE id = 2 AND at < 'now'")
    warm("SELECT a.id, rank() OVER (ORDER BY b.v) FROM t a JOIN t b ON a.v = b.id + 1")
    assert.equal(0, kept "^SELECT v" + kept "unnest")
  end)

  it("closes the least recently used beyond the limit", function()
    open "?preparedStatementCacheQueries=4&prepareThreshold=1"
    for i = 1, 20 do
      w:same("SELECT v AS hot FROM t WHERE id = $1", { 2 })
      w:same(("SELECT v AS c%d FROM t WHERE id = $1"):format(i), { 2 })
    end
    assert.equal(1, kept "AS hot")
    assert.is_true(kept "AS c" <= 3 and kept "." <= 8)
  end)

  it("sees a new column, inside a transaction too", function()
    open()
    for i, opening in ipairs { "SELECT 1", "BEGIN" } do
      warm("SELECT * FROM t WHERE id = 2")
      warm("SELECT * FROM t WHERE id = $1", { 2 })
      behind_the_engine("ALTER TABLE t ADD c" .. i .. " int DEFAULT 7")
      assert(w.session:query(opening))
      w:same("SELECT * FROM t WHERE id = 2")
      w:same("SELECT * FROM t WHERE id = $1", { 2 })
    end
  end)

  it("reads a parameter by its column's new type", function()
    open()
    warm("UPDATE t SET v = $1 WHERE id = $2", { "007", 2 })
    warm("SELECT id FROM t WHERE id = $1 AND v = $2", { 2, "007" })
    behind_the_engine "ALTER TABLE t ALTER v TYPE text"
    w:same("UPDATE t SET v = $1 WHERE id = $2", { "007", 2 })
    assert.same({ { "2" } }, w:same("SELECT id FROM t WHERE id = $1 AND v = $2", { 2, "007" }).rows)
  end)

  local function runs_of(pattern)
    return tonumber(on_connection(([[SELECT coalesce(sum(generic_plans + custom_plans), 0) FROM pg_prepared_statements
      WHERE statement ~ '%s' AND statement !~ 'pg_prepared']]):format(pattern))[1][1])
  end

  local function run(sql, ...)
    return assert(w.session:query(sql, ...))
  end

  it("runs a transaction's statements by name, and those of its commit", function()
    open "?prepareThreshold=1"
    local decisions = runs_of "^INSERT.*decision"
    for _ = 1, 3 do
      run "BEGIN"
      for _, id in ipairs { 2, 4, 1 } do run("UPDATE t SET v = v + 1 WHERE id = $1", id) end
      run("SELECT v FROM t WHERE id = $1", 2)
      run "COMMIT"
    end
    assert.same({ 6, 3, decisions + 3 }, { runs_of "^UPDATE", runs_of "SELECT v ", runs_of "^INSERT.*decision" })
  end)

  -- The earlier write is on the stale statement's source, or on the other one.
  for _, earlier in ipairs { 0, 1 } do
    it("replaces a stale one in a transaction that has written to ds_" .. earlier, function()
      open "?prepareThreshold=1"
      local source = "ds_" .. earlier
      w:on(source, "CREATE TABLE log (n int)")
      local read, change = "SELECT * FROM t WHERE id = $1", "UPDATE t SET v = $1 WHERE id = $2 RETURNING v"
      for i, ddl in ipairs { "ALTER TABLE t ADD c int DEFAULT 7", "ALTER TABLE t ALTER v TYPE text" } do
        warm(read, { 2 })
        warm(change, { "007", 2 })
        run "BEGIN"
        w.session.dispatcher:run({ { source = source, sql = "INSERT INTO log VALUES (1)" } }, true)
        behind_the_engine(ddl)
        for _ = 1, 2 do
          assert.equal(7, run(read, 2)[1].c)
          assert.equal(i == 1 and 7 or "007", run(change, "007", 2)[1].v)
        end
        run "COMMIT"
      end
      assert.same({ { "2" } }, w:on(source, "SELECT count(*) FROM log").rows)
    end)
  end

  it("sees a change after a savepoint has unlocked the table, and the transaction's own DDL", function()
    open "?prepareThreshold=1"
    local read = "SELECT * FROM t WHERE id = $1"
    run "BEGIN"
    run "SAVEPOINT s"
    run(read, 2)
    run "ROLLBACK TO s"
    behind_the_engine "ALTER TABLE t ADD c int DEFAULT 7"
    assert.equal(7, run(read, 2)[1].c)
    run "ALTER TABLE t ADD d int DEFAULT 8"
    assert.equal(8, run(read, 2)[1].d)
    run "COMMIT"
  end)

  it("survives DEALLOCATE, the engine's own DDL and a bad value", function()
    open()
    local sql = "SELECT * FROM t WHERE id = $1 AND v = $2"
    warm(sql, { 2, 2 })
    on_connection "DEALLOCATE ALL"
    warm(sql, { 2, 2 })
    w:same "ALTER TABLE t DROP at"
    warm(sql, { 2, 2 })
    assert.equal("22P02", select(3, w:same(sql, { 2, "x" })))
    warm(sql, { 2, 2 })
    assert.equal(1, kept "AND v =")
  end)

  it("reads a literal by the session's own settings", function()
    open()
    local sql = "SELECT id FROM t WHERE id = 2 AND at = '2020-01-01 09:00'"
    for zone, count in pairs { UTC = 0, ["Asia/Tokyo"] = 1 } do
      assert(w.session:query(("SET TIME ZONE '%s'"):format(zone)))
      for _ = 1, 8 do assert.equal(count, #assert(w.session:query(sql))) end
    end
  end)
end)
