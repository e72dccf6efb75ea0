-- The small side of a join goes to the shards, unless that would change the answer or it is not small after all.
local world = require "spec.support.world"

local SENT = {
  "SELECT s.sale_id FROM visit v JOIN sale s USING (customer_id) WHERE v.score > 80 ORDER BY s.total, 1 LIMIT 3",
  "SELECT c.town, sum(s.total), count(*) FROM customer c JOIN sale s ON s.units = c.id GROUP BY 1",
  "SELECT country, count(*) FROM sale JOIN town ON length(town) = units GROUP BY 1",
  "SELECT c.id, c.name, avg(s.units) FROM customer c JOIN sale s ON s.units = c.id GROUP BY c.id",
  "SELECT w.word, sum(l.n) FROM word w JOIN sale s ON s.units = w.uses JOIN line l USING (sale_id, customer_id) "
    .. "WHERE w.uses > 2 GROUP BY 1",
  "SELECT name, max(t) FROM (SELECT c.name, s.total * 2 AS t FROM customer c, sale s WHERE s.units = c.id) q "
    .. "GROUP BY 1",
  "SELECT count(*), count(c.id) FROM sale s LEFT JOIN customer c ON s.units = c.id AND c.name < 'c'",
  "SELECT count(*) FROM sale s LEFT JOIN customer c ON s.units = c.id WHERE c.name IS NULL",
  "SELECT count(*) FROM sale s, customer c WHERE s.units = c.id AND (c.name < 'c' AND s.total > 9 OR(c.id = 3))",
  "SELECT count(*) FROM sale s WHERE NOT EXISTS (SELECT FROM customer c WHERE c.id = s.units AND c.name < 'c')",
  "SELECT name, rank() OVER (ORDER BY n) FROM (SELECT c.name, count(*) AS n FROM customer c "
    .. "JOIN sale s ON s.units = c.id GROUP BY 1) q",
  "SELECT count(*) FROM sale s JOIN (SELECT id FROM customer ORDER BY id LIMIT 4) c ON s.units = c.id",
}

-- Each node would add the small side's unmatched rows, or would evaluate something that one server evaluates once.
local GATHERED = {
  "SELECT c.id, count(s.sale_id) FROM customer c LEFT JOIN sale s ON s.units = c.id GROUP BY 1",
  "SELECT count(*) FROM customer c FULL JOIN sale s ON s.units = c.id",
  "SELECT count(*) FROM customer c WHERE NOT EXISTS (SELECT FROM sale s WHERE s.units = c.id)",
  "SELECT count(*) FROM customer c JOIN sale s ON s.units = c.id WHERE random() < 2",
}

describe("the small side of a join", function()
  local w
  lazy_setup(function()
    w = world.new { setup = require "spec.fixtures.rows" }
    assert(w.session:raw "ANALYZE")
  end)
  lazy_teardown(function() w:close() end)

  -- Counts the units that ran with fetched rows beside a node of `sale`.
  local function joins_on_shards(sql, params)
    local found, has_run = 0, false
    for _, row in ipairs(assert(w.session:raw("EXPLAIN ANALYZE " .. sql, params)).rows) do
      if has_run and row[1]:find "SQL: .*<rows of" and row[1]:find " sale_%d" then found = found + 1 end
      has_run = row[1]:find "Unit .*actual"
    end
    return found
  end

  for _, sql in ipairs(SENT) do
    it("is sent in " .. sql, function()
      assert.is_truthy(w:same(sql).rows[1])
      assert.is_true(joins_on_shards(sql) > 0)
    end)
  end

  for _, sql in ipairs(GATHERED) do
    it("is not sent in " .. sql, function()
      assert.is_truthy(w:same(sql))
      assert.equal(0, joins_on_shards(sql))
    end)
  end

  it("chooses the nodes by its keys", function()
    local sql = "SELECT count(*) FROM visit v JOIN sale s USING (customer_id) WHERE v.at = $1"
    w:same(sql, { "2024-02-01 00:00:00" })
    assert.equal(2, joins_on_shards(sql, { "2024-02-01 00:00:00" }))
  end)

  it("is chosen anew for each call's values", function()
    local sql = "SELECT count(*) FROM customer c JOIN sale s ON s.units = c.id WHERE c.id < $1 AND s.sale_id < $2"
    for _, case in ipairs({ { { 3, 1000 }, 4 }, { { 1000, 3 }, 0 }, { { 3, 1000 }, 4 } }) do
      w:same(sql, case[1])
      assert.equal(case[2], joins_on_shards(sql, case[1]))
    end
  end)

  it("is gathered after all when the estimate was far too low, in a transaction too", function()
    w:same "INSERT INTO word SELECT 'w' || i, 100 FROM generate_series(1, 1500) i"
    -- The servers take each of these conditions to pass few rows.
    local sql = "SELECT count(*) FROM word w JOIN sale s ON s.sale_id = w.uses "
      .. "WHERE w.uses + 0 = 100 AND w.uses - $1 = "
    assert.equal("1500", w:same(sql .. "99", { 1 }).rows[1][1])
    assert(w.session:raw "BEGIN")
    assert.equal("1500", w:same(sql .. "98", { 2 }).rows[1][1])
    assert(w.session:raw "COMMIT")
    assert.equal(0, joins_on_shards(sql .. "97", { 3 }))
    assert.is_true(joins_on_shards(sql .. "0", { 4 }) > 0)
    w:same "DELETE FROM word WHERE uses = 100"
  end)

  it("goes in temporary tables when several inputs meet a large table, if the read may make them", function()
    w:same "INSERT INTO sale (sale_id, customer_id, units) SELECT n, n % 8, n % 40 FROM generate_series(1001, 23000) n"
    w:same "ANALYZE sale"
    local sql = "SELECT c.name, count(*), sum(v.score) FROM sale s JOIN customer c ON c.id = s.units "
      .. "JOIN visit v ON v.customer_id = c.id GROUP BY 1"
    local dispatcher, on_tables = w.session.dispatcher, 0
    local stream = dispatcher.stream
    function dispatcher.stream(self, units, ...)
      for _, unit in ipairs(units) do
        if unit.sql:find " sale_%d.*pg_temp%." then on_tables = on_tables + 1 end
      end
      return stream(self, units, ...)
    end
    w:same(sql)
    assert.equal(4, on_tables)
    for _, case in ipairs({ { "BEGIN", "COMMIT" }, { "SET default_transaction_read_only = on", "RESET ALL" } }) do
      assert(w.session:raw(case[1]))
      w:same(sql)
      assert(w.session:raw(case[2]))
    end
    dispatcher.stream = nil
    assert.equal(4, on_tables)
    w:same "DELETE FROM sale WHERE sale_id BETWEEN 1001 AND 23000"
  end)
end)
