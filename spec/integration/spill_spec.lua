-- Reads that are too large for the worker's memory, or heavy enough for several connections.
local heavy_reads = require "moonshard.exec.heavy_reads"
local result = require "moonshard.pg.result"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://localhost/a"}
  ds_1: {url: "postgresql://localhost/b"}
rules:
- !SHARDING
  tables:
    doc:
      actualDataNodes: ds_${0..1}.doc_${0..1}
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: source}}
      tableStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: node}}
  shardingAlgorithms:
    source: {type: INLINE, props: {algorithm-expression: "ds_${id % 2}"}}
    node: {type: INLINE, props: {algorithm-expression: "doc_${id.intdiv(2) % 2}"}}
]]
-- 6 MB, with all that COPY must escape.
local SETUP = {
  "CREATE DOMAIN score AS int NOT NULL",
  [[CREATE TABLE doc (id int PRIMARY KEY, other int, body text, tag text COLLATE "C", price numeric(8, 2), s score)]],
  [[INSERT INTO doc SELECT n, nullif(n * 7 % 600, 0), repeat(md5(n::text), 320) || E'\t\n\r\\.\\Né',
    (ARRAY['a', 'B', '', '\N', '\.', NULL])[n % 6 + 1], n / 8.0, n FROM generate_series(1, 600) n]],
}
local SPILLING = {
  [[SELECT a.id, md5(a.body || b.body), a.tag, b.price FROM doc a FULL JOIN doc b ON b.id = a.other
    ORDER BY a.tag, a.id, b.id]],
  "SELECT a.id, md5(a.body || b.body), b.s, pg_typeof(b.s)::text FROM doc a FULL JOIN doc b ON b.id = a.other",
  "SELECT md5(string_agg(body, tag ORDER BY id)) FROM doc",
  "SELECT DISTINCT body FROM doc ORDER BY body",
  "SELECT id, body, rank() OVER (ORDER BY other) FROM doc",
}

describe("a heavy read", function()
  local w, limits
  lazy_setup(function()
    w = world.new { rules = RULES, setup = SETUP }
    limits = w.session.generation.rules.limits
    limits.held_bytes = 2 ^ 20
  end)
  lazy_teardown(function() w:close() end)

  local function count_on(source, sql)
    return tonumber(w:on(source, sql).rows[1][1])
  end

  local function assert_nothing_left()
    for name, pool in pairs(w.session.generation.pools.named) do
      assert.equal(0, pool.in_use)
      assert.equal(0, count_on(name, "SELECT count(*) FROM pg_class WHERE relpersistence = 't'"))
    end
  end

  for _, sql in ipairs(SPILLING) do
    it("spills " .. sql, function()
      assert.is_truthy(w:same(sql))
      assert_nothing_left()
    end)
  end

  it("streams its answer, and may be left early", function()
    local count = 0
    for _ in w.session:rows(SPILLING[5]) do count = count + 1 end
    assert.equal(600, count)
    for _ in w.session:rows(SPILLING[5]) do break end -- luacheck: ignore 512
    assert(w.session:raw "SELECT count(*) FROM doc")
    assert_nothing_left()
  end)

  it("lets the host's other work run while its rows are built", function()
    local clock, pauses = 0, 0
    local host = { now = function() clock = clock + 0.004 return clock end, pause = function() pauses = pauses + 1 end }
    local unit = { source = "ds_0", sql = "SELECT repeat('x', 100) FROM generate_series(1, 10000)" }
    assert.equal(10000, #result.keyed(w.session.dispatcher:run({ unit })[1], nil, host))
    assert.is_true(pauses > 0)
  end)

  it("lets other coroutines run during a pause of the standalone host", function()
    local loop, order = require("cqueues").new(), {}
    for _, name in ipairs { "a", "b" } do
      loop:wrap(function()
        table.insert(order, "before")
        w.session.dispatcher.pools.host.pause()
        table.insert(order, name)
      end)
    end
    assert(loop:loop())
    assert.same({ "before", "before" }, { order[1], order[2] })
  end)

  it("keeps to max-gather-rows", function()
    local rows = limits.rows
    finally(function() limits.rows = rows end)
    limits.rows = 590
    assert.equal("54000", select(3, w.session:raw(SPILLING[3])))
    assert_nothing_left()
  end)

  for before, after in pairs { BEGIN = "ROLLBACK", ["SET default_transaction_read_only = on"] = "RESET ALL" } do
    it("stays in memory after " .. before, function()
      finally(function()
        limits.held_bytes = 2 ^ 20
        assert(w.session:raw(after))
      end)
      assert(w.session:raw(before))
      limits.held_bytes = 2 ^ 24
      assert.is_truthy(w:same(SPILLING[3]))
      limits.held_bytes = 2 ^ 20
      assert.matches("in memory.*outside a transaction", (select(2, w.session:raw(SPILLING[3]))))
    end)
  end

  describe("that was slow", function()
    local was_slow = heavy_reads.was_slow
    lazy_setup(function() heavy_reads.was_slow = function() return true end end)
    lazy_teardown(function() heavy_reads.was_slow = was_slow end)

    -- The planner counts the subquery for each row, though it never runs.
    local COSTLY = [[SELECT pg_backend_pid() AS pid FROM doc
      WHERE id > 0 OR (SELECT count(*) FROM generate_series(id, 1000000)) > 0]]

    local function backends(sql)
      local seen, count, rows = {}, 0, 0
      for _, row in ipairs(assert(w.session:query(sql))) do
        if not seen[row.pid] then count = count + 1 end
        seen[row.pid], rows = true, rows + 1
      end
      assert.equal(600, rows)
      return count
    end

    it("uses a connection for each node only if it is costly", function()
      assert.equal(4, backends(COSTLY))
      assert.equal(2, backends "SELECT pg_backend_pid() AS pid FROM doc")
      assert_nothing_left()
    end)

    it("leaves a small pool alone", function()
      local pool = w.session.generation.pools.named.ds_0.source.pool
      local size = pool.size
      finally(function() pool.size = size end)
      pool.size = 3
      assert.equal(3, backends(COSTLY))
    end)

    -- Runs `fn` after the first connections have their snapshots and locks, and before the others do.
    local function meanwhile(fn)
      local pool = w.session.generation.pools.named.ds_0
      pool.inspect = function()
        if pool.in_use < 2 then return end
        pool.inspect = nil
        fn()
      end
    end

    it("sees one snapshot on all of them", function()
      meanwhile(function() w:on("ds_0", "INSERT INTO doc_1 (id, s) VALUES (602, 1)") end)
      assert.equal(4, backends(COSTLY))
      assert.equal(1, w:on("ds_0", "DELETE FROM doc_1 WHERE id = 602").count)
    end)

    it("does without one that would wait behind DDL", function()
      local source = w.session.generation.pools.named.ds_0.source
      local other = require("moonshard.pg.connection").open(source, require "moonshard.standalone.host")
      finally(function() other:close() end)
      meanwhile(function()
        other:queue "DO 'BEGIN LOCK doc_1; END'"
        other:flush()
        repeat until count_on("ds_0", "SELECT count(*) FROM pg_locks WHERE NOT granted") > 0
      end)
      assert.equal(3, backends(COSTLY))
      assert(other:read())
    end)
  end)
end)
