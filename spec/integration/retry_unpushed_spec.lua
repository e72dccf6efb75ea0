-- A part that runs ahead on the shards must not fail a statement that PostgreSQL answers.
local world = require "spec.support.world"

-- Some sales have no units, and no word is a number.
local ANSWERED = {
  "SELECT id, CASE WHEN id < 0 THEN (SELECT sum(10 / units) FROM sale) END FROM customer",
  "SELECT coalesce(id, (SELECT word::int FROM word ORDER BY word LIMIT 1)) FROM customer",
  "SELECT (SELECT count(*) FROM sale WHERE 10 / units > 1) FROM customer WHERE id < 0",
  "WITH unread AS (SELECT word::int FROM word) SELECT count(*) FROM customer",
  "SELECT * FROM (SELECT units, 10 / max(units) AS share FROM sale GROUP BY units) q WHERE units > 0",
  "SELECT units FROM (SELECT units, 10 / max(units) FROM sale GROUP BY units) q",
  "SELECT * FROM (SELECT units, 10 / units FROM sale UNION ALL SELECT n, 10 / n FROM line) q WHERE units > 0",
  "SELECT share FROM (SELECT units, 10 / units AS share FROM sale) q JOIN line ON n = units",
  "SELECT units, sum(10 / units) FROM sale GROUP BY units HAVING units <> 0",
  "SELECT EXISTS (SELECT 10 / (units - n) FROM sale JOIN line ON n = units)",
  "SELECT (q.pair).key FROM (SELECT jsonb_each(jsonb_build_object(word, uses)) AS pair FROM word) q, town",
  "SELECT DISTINCT jsonb_each(jsonb_build_object('uses', uses)) FROM word",
  "UPDATE sale SET total = CASE WHEN sale_id < 0 THEN (SELECT max(word::int) FROM word) ELSE total + 1 END",
  [[INSERT INTO sale VALUES (CASE WHEN now() IS NULL THEN (SELECT max(word::int) FROM word)
    ELSE (SELECT max(sale_id) + 1 FROM sale) END, 4, 'open', '1.50', NULL, '2024-03-04')]],
}
local DEAD = ANSWERED[1]
local LIVE = "SELECT id, (SELECT sum(10 / units) FROM sale) FROM customer"

describe("a part that runs ahead", function()
  local w
  lazy_setup(function() w = world.new { setup = require "spec.fixtures.rows" } end)
  lazy_teardown(function() w:close() end)

  for _, sql in ipairs(ANSWERED) do
    it("does not fail " .. sql, function()
      assert.is_truthy(w:same(sql))
      assert(w.session:raw "BEGIN")
      local answer = w:same(sql)
      assert(w.session:raw "COMMIT")
      assert.is_truthy(answer)
      w:same "SELECT * FROM sale"
    end)
  end

  it("takes parameters, and streams", function()
    local sql = "SELECT id, CASE WHEN id < $1 THEN (SELECT sum($2 / units) FROM sale) END FROM customer WHERE id > $1"
    local expected, count = assert(w:same(sql, { 0, 10 })), 0
    for _ in w.session:rows(sql, 0, 10) do count = count + 1 end
    assert.same(#expected.rows, count)
  end)

  it("keeps the transaction's earlier writes", function()
    assert(w.session:raw "BEGIN")
    assert(w:same "UPDATE customer SET name = 'kept'")
    assert.is_truthy(w:same(DEAD))
    assert(w.session:raw "COMMIT")
    w:same "SELECT * FROM customer"
  end)

  it("still fails where PostgreSQL does, and aborts the transaction", function()
    assert.same("22012", select(3, w:same(LIVE)))
    assert(w.session:raw "BEGIN")
    assert(w.session:raw "SAVEPOINT before")
    assert.same("22012", select(3, w:same(LIVE)))
    assert.same("25P02", select(3, w.session:raw(DEAD)))
    assert(w.session:raw "ROLLBACK TO before")
    assert.is_truthy(w:same(DEAD))
    assert(w.session:raw "COMMIT")
  end)

  it("shows its own error if the tables are too large to gather", function()
    local limits = w.engine.rules.limits
    local rows = limits.rows
    finally(function() limits.rows = rows end)
    limits.rows = 50
    assert.same("22012", select(3, w.session:raw(LIVE)))
  end)
end)
