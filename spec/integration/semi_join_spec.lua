-- The keys of the side that is fetched first filter and route the other, and the answer stays that of one server.
local json = require "cjson"
local world = require "spec.support.world"

local SETUP = {
  -- Customer 3 has made a great many visits, and customer 900 one.
  "INSERT INTO visit SELECT '2024-01-05'::timestamp + n * interval '20 min', 3, n FROM generate_series(1, 4000) n",
  "INSERT INTO visit VALUES ('2024-03-03', 900, 7)",
  "INSERT INTO sale (sale_id, customer_id, units) SELECT n, 30 + n % 50, n FROM generate_series(1001, 2500) n",
  "ALTER TABLE sale ADD due timestamp",
  "UPDATE sale SET due = '2024-01-05'::timestamp + sale_id * interval '10 min' WHERE sale_id < 1050",
  "ANALYZE",
}

describe("a semi-join across nodes", function()
  local w
  lazy_setup(function()
    w = world.new { setup = require "spec.fixtures.rows" }
    for _, sql in ipairs(SETUP) do w:same(sql) end
  end)
  lazy_teardown(function() w:close() end)

  -- Checks the answer, and gives the rows that the shards send for it.
  local function fetched(sql, params)
    w:same(sql, params)
    local plan = json.decode(assert(w.session:raw("EXPLAIN (ANALYZE, FORMAT JSON) " .. sql, params)).rows[1][1])
    local rows = 0
    local function visit(node)
      if node["Node Type"] == "Scatter" then rows = rows + (node["Actual Rows"] or 0) end
      for _, input in ipairs(node.Plans or {}) do visit(input) end
    end
    visit(plan[1].Plan)
    return rows
  end

  -- The data source of each unit whose SQL matches a pattern.
  local function tables_asked(sql, pattern)
    w:same(sql)
    local dispatcher, names = w.session.dispatcher, {}
    for _, method in ipairs { "run", "stream" } do
      local send = dispatcher[method]
      dispatcher[method] = function(self, units, ...)
        for _, unit in ipairs(units) do names[#names + 1] = unit.sql:match(pattern) and unit.source or nil end
        return send(self, units, ...)
      end
    end
    w:same(sql)
    dispatcher.run, dispatcher.stream = nil, nil
    return names
  end

  for name, sql in pairs {
    ["a join"] = "SELECT v.at, s.total FROM visit v JOIN sale s ON s.units = v.customer_id WHERE s.sale_id = 1001",
    ["the nullable side of an outer join"] = "SELECT c.name, v.at FROM customer c LEFT JOIN visit v "
      .. "ON v.customer_id = c.id WHERE c.town = 'Nowhere' AND c.id + 0 > 3",
    ["a correlated subquery"] = "SELECT (SELECT string_agg(score::text, ',' ORDER BY at) FROM visit "
      .. "WHERE customer_id = c.id) FROM customer c WHERE id > 17",
    ["LATERAL with LIMIT"] = "SELECT id, l.at FROM customer c, LATERAL (SELECT at FROM visit WHERE customer_id = c.id "
      .. "ORDER BY at LIMIT 1) l WHERE id > 17",
    ["the query around EXISTS"] = "SELECT sale_id FROM sale s WHERE EXISTS (SELECT FROM visit v "
      .. "WHERE v.customer_id = s.sale_id AND v.score = 2)",
    ["a chain from a single table"] = "SELECT v.at FROM town t JOIN customer c ON c.town = t.town "
      .. "JOIN visit v ON v.customer_id = c.id WHERE t.country = 'DK' AND c.id <> 3",
    ["a grouped subquery"] = "SELECT c.id, g.n FROM customer c JOIN (SELECT units, count(*) AS n FROM sale "
      .. "WHERE total > 5 OR total IS NULL GROUP BY units) g ON g.units = c.id WHERE c.id + 0 < 4",
    ["a composite key"] = "SELECT total, sku FROM line l JOIN sale s ON s.units = l.n AND s.customer_id = l.sale_id "
      .. "WHERE l.sku = 'sku-1'",
    ["conditions in an OR"] = "SELECT v.at FROM visit v JOIN sale s ON s.units = v.customer_id "
      .. "WHERE s.sale_id = 1001 AND v.score > 1 OR s.sale_id = 1002 AND v.score > 2",
    ["a join condition in each arm of an OR"] = "SELECT v.at FROM visit v, sale s WHERE s.units = v.customer_id "
      .. "AND s.sale_id = 1001 OR v.customer_id = s.units AND s.sale_id = 1002",
    ["a join inside IN, by the keys of the query around it"] = "SELECT name FROM customer WHERE name = 'big' "
      .. "AND id IN (SELECT s.units FROM sale s JOIN visit v ON v.customer_id = s.sale_id "
      .. "WHERE v.score > (SELECT min(n) FROM line WHERE n = s.units))",
    ["IN beside a correlated subquery"] = "SELECT sale_id FROM sale s WHERE customer_id IN (SELECT id FROM customer "
      .. "WHERE name = 'big') AND units < (SELECT max(score) FROM visit WHERE customer_id = s.units)",
  } do
    it("fetches few rows for " .. name, function()
      local rows = fetched(sql)
      assert.is_true(rows <= 70, rows .. " rows")
    end)
  end

  it("keeps the rows that have no partner where they count", function()
    for _, sql in ipairs {
      "SELECT v.at, c.name FROM visit v LEFT JOIN customer c ON c.id = v.customer_id AND c.name = 'big'",
      "SELECT s.sale_id, c.id FROM sale s FULL JOIN (SELECT * FROM customer WHERE id < 3) c ON c.id = s.units",
      "SELECT sale_id FROM sale s WHERE NOT EXISTS (SELECT FROM visit WHERE customer_id = s.units AND score = 2)",
      "SELECT sale_id FROM sale WHERE customer_id NOT IN (SELECT customer_id FROM visit WHERE score = 2)",
      "SELECT sale_id FROM sale s WHERE EXISTS (SELECT max(at) FROM visit WHERE customer_id = s.units AND score = 2)",
      "SELECT sale_id FROM sale s WHERE total > 9 OR customer_id IN (SELECT customer_id FROM visit WHERE score = 2)",
      "SELECT s.sale_id FROM sale s, customer c WHERE c.name = 'big' AND (s.units = c.id OR s.customer_id = c.id)",
      "SELECT id FROM customer WHERE id < 3 OR id IN (SELECT units FROM sale JOIN visit USING (customer_id))",
      "SELECT id FROM customer WHERE id < 9 AND id NOT IN (SELECT units FROM sale JOIN visit USING (customer_id))",
      "SELECT id FROM customer WHERE id > 2 AND id IN (SELECT units FROM sale JOIN visit USING (customer_id) "
        .. "ORDER BY 1 LIMIT 3)",
      "SELECT q.units FROM (SELECT units FROM sale ORDER BY sale_id LIMIT 30) q JOIN customer ON id = units "
        .. "WHERE id + 0 = 2",
    } do
      w:same(sql)
    end
  end)

  it("leaves a subquery on the shards if it lies beside the table that it tests", function()
    local join = "SELECT s.sale_id, c.name FROM customer c FULL JOIN town t USING (town), sale s WHERE s.units = c.id "
    local lines = "EXISTS (SELECT FROM line l WHERE l.customer_id = s.customer_id AND l.sale_id = s.sale_id AND %s)"
    local function fetches_lines(test)
      assert.is_truthy(w:same(join .. "AND random() < 2 AND " .. test).rows[1])
      return tables_asked(join .. "AND random() < 2 AND " .. test, "^SELECT [^(]* FROM line_%d")[1] ~= nil
    end
    assert.is_false(fetches_lines(lines:format "n > 1"))
    assert.is_false(fetches_lines("NOT " .. lines:format "n > 1"))
    assert.is_false(fetches_lines "(s.customer_id, s.sale_id) IN (SELECT customer_id, sale_id FROM line)")
    assert.is_true(fetches_lines(lines:format "n <> c.id"))
    assert.is_true(fetches_lines("(c.id = 2 OR " .. lines:format "n > 1" .. ")"))
    w:same("SELECT c.id, s.sale_id FROM customer c LEFT JOIN sale s ON s.units = c.id AND " .. lines:format "n > 1")
    w:same("SELECT c.id, s.sale_id FROM customer c LEFT JOIN sale s ON s.units = c.id WHERE NOT "
      .. lines:format "n > 1")
  end)

  it("sends any text, no keys, and many keys", function()
    w:same "SELECT c.id, w.uses FROM customer c JOIN word w ON w.word = c.name WHERE c.id + 0 < 15"
    w:same "SELECT c.id, v.at FROM customer c JOIN visit v ON v.customer_id = c.id WHERE c.name = 'nobody'"
    w:same "SELECT a.at, b.score FROM visit a JOIN visit b ON b.at = a.at AND b.customer_id = a.customer_id + 0 \z
      JOIN sale s ON s.sale_id = b.customer_id WHERE a.score < 1500"
    w:same "SELECT s.sale_id, v.at FROM sale s JOIN visit v ON v.customer_id = s.sale_id WHERE s.sale_id + 0 < 2300"
  end)

  it("asks only the nodes that can hold the keys", function()
    local visit = "FROM visit WHERE at = '2024-02-29 23:59:59.999999' AND score = 2"
    assert.same({ "ds_0", "ds_0" },
      tables_asked("SELECT count(*) FROM sale WHERE customer_id IN (SELECT customer_id " .. visit .. ")",
        "^SELECT.*sale_%d"))
    assert.same({ "ds_0" }, tables_asked("SELECT name FROM customer c JOIN (SELECT customer_id " .. visit
      .. ") v ON v.customer_id = c.id",
      "^SELECT.*customer_%d"))
  end)

  it("shows in EXPLAIN ANALYZE which units the keys ruled out", function()
    for id, source in pairs { [2] = "ds_0", [3] = "ds_1" } do
      local sql = "SELECT name FROM customer WHERE id IN (SELECT units FROM sale WHERE units = $1)"
      local found = #w:same(sql, { id }).rows
      local answer = assert(w.session:raw("EXPLAIN (ANALYZE, FORMAT JSON) " .. sql, { id }))
      local node = json.decode(answer.rows[1][1])[1].Plan
      while not node.Units do node = node.Plans[1] end
      assert.equal(1, found)
      for _, unit in ipairs(node.Units) do
        local has_run = unit["Data Source"] == source
        assert.same(has_run and { 1 } or { nil, true }, { unit["Actual Rows"], unit["Never Executed"] })
      end
    end
  end)

  it("starts from the other side when a value is unusually common", function()
    local sql = "SELECT v.score, s.sale_id FROM visit v JOIN sale s ON s.due = v.at WHERE v.customer_id = $1 \z
      AND s.units < 1050"
    assert.is_true(fetched(sql, { 900 }) <= 30)
    assert.is_true(fetched(sql, { 3 }) <= 400)
    assert.is_true(fetched(sql, { 900 }) <= 30)
  end)

  it("sees a transaction's own writes", function()
    w:same "BEGIN"
    w:same "INSERT INTO town VALUES ('Oslo', 'NO')"
    w:same "UPDATE customer SET town = 'Oslo' WHERE id = 2"
    local answer = w:same "SELECT v.at FROM town t JOIN customer c ON c.town = t.town \z
      LEFT JOIN visit v ON v.customer_id = c.id WHERE t.country = 'NO'"
    w:same "ROLLBACK"
    assert.is_true(#answer.rows > 0)
  end)
end)
