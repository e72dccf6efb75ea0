-- INSERT ... SELECT that fetches more than the worker may hold in memory.
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://localhost/a"}
  ds_1: {url: "postgresql://localhost/b"}
rules:
- !SHARDING
  tables:
    doc:
      actualDataNodes: ds_${0..1}.doc
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: two}}
    digest:
      actualDataNodes: ds_${0..1}.digest
      databaseStrategy: {standard: {shardingColumn: other, shardingAlgorithmName: two}}
  shardingAlgorithms: {two: {type: MOD, props: {sharding-count: 2}}}
- !BROADCAST
  tables: [kind, summary]
]]
-- 5 MB, with all that COPY must escape.
local SETUP = {
  "CREATE TABLE doc (id int PRIMARY KEY, other int, body text)",
  "CREATE TABLE digest (other int CHECK (other >= 0), body text)",
  "CREATE TABLE summary (other int, body text)",
  "CREATE TABLE report (other int, body text)",
  "CREATE TABLE kind (id int)",
  "INSERT INTO kind VALUES (0), (1)",
  [[INSERT INTO doc SELECT n, n * 7 % 50, repeat(md5(n::text), 3200) || E'\t\n\\.\\Né' FROM generate_series(1, 50) n]],
}
local JOIN = "SELECT b.id, md5(a.body || b.body) FROM doc a JOIN doc b ON b.id = a.other"
local QUERIES = {
  ["a table with another key"] = "SELECT other, body FROM doc",
  ["a join across nodes"] = JOIN,
  ["a join that also reads a broadcast table"] = JOIN .. " JOIN kind k ON k.id = (a.id + b.id / 2) % 3",
  ["groups"] = "SELECT count(*), md5(body) FROM doc GROUP BY body",
  ["sorted rows"] = "SELECT DISTINCT other, body FROM doc ORDER BY body LIMIT 3",
  ["a correlated subquery"] = "SELECT id, (SELECT md5(b.body) FROM doc b WHERE b.other = a.id) FROM doc a",
}

describe("INSERT ... SELECT past the memory bound", function()
  local w
  lazy_setup(function()
    w = world.new { rules = RULES, setup = SETUP }
    w.session.generation.rules.limits.held_bytes = 2 ^ 20
  end)
  lazy_teardown(function() w:close() end)

  local function assert_same_rows(name)
    assert.is_true(w:same(("SELECT other, md5(body) FROM %s"):format(name)).count > 0)
    w:same("DELETE FROM " .. name)
    for _, source in ipairs { "ds_0", "ds_1" } do
      assert.same({}, w:on(source, "SELECT relname FROM pg_class WHERE relname ~ '^moonshard_rows'").rows)
    end
  end

  for name, query in pairs(QUERIES) do
    it("spills " .. name, function()
      assert.is_truthy(w:same("INSERT INTO digest " .. query))
      assert_same_rows "digest"
    end)
  end

  it("fills a broadcast table", function()
    assert.equal(49, w:same("INSERT INTO summary " .. JOIN).count)
    assert.equal(0, w:same("INSERT INTO summary " .. JOIN .. " WHERE a.body = b.body || 'x'").count)
    assert_same_rows "summary"
  end)

  it("fills and changes a single table", function()
    assert.equal(49, w:same("INSERT INTO report " .. JOIN).count)
    assert.equal(49, w:same("UPDATE report r SET body = d.body FROM doc d WHERE d.id = r.other").count)
    assert_same_rows "report"
  end)

  it("writes a single table though another client commits after its rows are fetched", function()
    local dispatcher = w.session.dispatcher
    finally(function() dispatcher.stream = nil end)
    for _, sql in ipairs {
      "INSERT INTO report SELECT id, 'a' FROM doc",
      "INSERT INTO report SELECT d.id, 'b' FROM doc d JOIN report r ON r.other = d.other JOIN kind k ON k.id < r.other",
      "MERGE INTO report r USING doc d ON d.id = r.other WHEN MATCHED THEN UPDATE SET body = d.other",
    } do
      function dispatcher.stream(...)
        dispatcher.stream = nil
        w:on("ds_0", "SELECT txid_current()")
        return dispatcher.stream(...)
      end
      assert.is_truthy(w:same(sql))
      assert.is_nil(rawget(dispatcher, "stream"))
    end
    assert_same_rows "report"
  end)

  it("reads its transaction's writes, and leaves nothing when it fails", function()
    assert.equal("23514", select(3, w:same("INSERT INTO digest " .. JOIN:gsub("b.id,", "b.id - 9,"))))
    for _, isolation in ipairs { "READ COMMITTED", "REPEATABLE READ" } do
      w:same("BEGIN ISOLATION LEVEL " .. isolation)
      w:same "UPDATE doc SET body = body || 'x' WHERE id < 3"
      assert.is_truthy(w:same("INSERT INTO digest " .. QUERIES["a join that also reads a broadcast table"]))
      w:same "COMMIT"
    end
    assert_same_rows "digest"
  end)

  it("is measured by EXPLAIN ANALYZE", function()
    assert(w.session:query "BEGIN")
    assert(w.session:query("EXPLAIN ANALYZE INSERT INTO digest " .. JOIN))
    assert(w.session:query "ROLLBACK")
  end)
end)
