-- A gathered subquery under IN tries a few rows for each value first, and the answer stays that of one server.
local json = require "cjson"
local world = require "spec.support.world"

-- Each of 20 customers has 100 sales, and each sale one line, which is not stored beside it. Most lines are 'common'.
-- Customer 1 has just one such line, customer 2 has none, and the sales of customer 3 have no units.
local SETUP = {
  [[INSERT INTO customer SELECT n, 'customer ' || n FROM generate_series(1, 24) n]],
  [[INSERT INTO sale SELECT n, n % 20 + 1, CASE WHEN n % 20 > 0 THEN 'a "' || n % 2 || '\' END, n,
    nullif(n % 20, 2) FROM generate_series(1, 2000) n]],
  [[INSERT INTO line SELECT n, n / 3, n / 7, CASE WHEN n % 20 > 1 OR n = 2000 THEN 'common' ELSE 'rare' END, n
    FROM generate_series(1, 2000) n]],
  "CREATE INDEX ON line (n)",
  "CREATE VIEW dice AS SELECT random() AS r",
  "ANALYZE",
}

local HAS_LINE = "(SELECT max(sku) FROM line WHERE n = s.sale_id) = 'common'"
local function customers(test) return "SELECT id FROM customer WHERE " .. test:gsub("HAS_LINE", HAS_LINE) end

describe("a subquery under IN", function()
  local w
  lazy_setup(function() w = world.new { setup = SETUP } end)
  lazy_teardown(function() w:close() end)

  local function find(node, test)
    local found = test(node) and node or nil
    for _, input in ipairs(node.Plans or {}) do found = found or find(input, test) end
    return found
  end

  -- Checks the answer, and gives the rows of `line` that were fetched for it.
  local function lines_fetched(sql)
    assert(w:same(sql))
    local plan = json.decode(assert(w.session:raw("EXPLAIN (ANALYZE, FORMAT JSON) " .. sql)).rows[1][1])[1].Plan
    local spool = find(plan, function(node) return (node.Detail or ""):find "^rows of line" end)
    return spool["Actual Rows"], find(plan, function(node) return node["Node Type"] == "First Match" end)
  end

  for name, test in pairs {
    ["one column"] = "id IN (SELECT customer_id FROM sale s WHERE HAS_LINE)",
    ["NOT IN"] = "id NOT IN (SELECT customer_id FROM sale s WHERE HAS_LINE)",
    ["a NULL among the values"] = "(id NOT IN (SELECT units FROM sale s WHERE HAS_LINE)) IS NULL",
    ["ALL"] = "id > ALL (SELECT customer_id FROM sale s WHERE HAS_LINE)",
    ["two columns, with NULLs and escapes"] =
      [[(id, 'a "1\') NOT IN (SELECT customer_id, state FROM sale s WHERE HAS_LINE)]],
    ["a subquery that runs first"] = "id IN (SELECT customer_id FROM sale s WHERE (SELECT max(sku) FROM line "
      .. "WHERE n = s.sale_id AND line_id IN (SELECT o.sale_id FROM sale o WHERE o.total > 2)) = 'common')",
  } do
    it("stops at the first matches, with " .. name, function()
      local rows, operator = lines_fetched(customers(test))
      assert.is_truthy(operator)
      assert.is_true(rows < 600, rows)
    end)
  end

  for name, test in pairs {
    ["a LIMIT"] = "id IN (SELECT customer_id FROM sale s WHERE HAS_LINE ORDER BY sale_id DESC LIMIT 3)",
    ["groups"] = "id IN (SELECT customer_id FROM sale s WHERE HAS_LINE GROUP BY 1 HAVING count(*) > 50)",
    ["an expression"] = "id IN (SELECT customer_id + sale_id / 1990 FROM sale s WHERE HAS_LINE)",
    ["a volatile function"] = "id IN (SELECT customer_id FROM sale s WHERE HAS_LINE AND random() < 2)",
    ["a sample, which each round would draw anew"] = "id IN (SELECT customer_id FROM sale s "
      .. "WHERE (SELECT max(sku) FROM line TABLESAMPLE BERNOULLI (100) WHERE n = s.sale_id) = 'common')",
    ["a view, which may give each round other rows"] =
      "id IN (SELECT customer_id FROM sale s WHERE HAS_LINE AND s.total > ALL (SELECT r FROM dice WHERE r < s.total))",
    ["no index for the keys"] =
      "id IN (SELECT customer_id FROM sale s WHERE (SELECT max(sku) FROM line WHERE customer_id = s.total) > 'd')",
    ["values from the nullable side of a join"] =
      "(id IN (SELECT s.customer_id FROM line l LEFT JOIN sale s ON l.n = s.sale_id)) IS NULL",
  } do
    it("runs once, with " .. name, function()
      assert.is_nil((select(2, lines_fetched(customers(test)))))
    end)
  end

  it("goes back to one round when few values match", function()
    local sql = customers "id IN (SELECT customer_id FROM sale s WHERE NOT (HAS_LINE))"
    assert(w:same(sql))
    local dispatcher, finishes = w.session.dispatcher, 0
    finally(function() dispatcher.run = nil end)
    local run = dispatcher.run
    function dispatcher.run(self, units, ...)
      for _, unit in ipairs(units) do finishes = finishes + (unit.sql:find "^SELECT DISTINCT %* FROM" and 1 or 0) end
      return run(self, units, ...)
    end
    assert(w:same(sql))
    assert.same(1, finishes)
  end)

  it("sees its transaction's writes, and serves a write", function()
    assert(w.session:raw "BEGIN")
    finally(function() w.session:raw "COMMIT" end)
    assert(w:same "UPDATE line SET sku = 'common' WHERE n = 1981")
    local test = ("id IN (SELECT customer_id FROM sale s WHERE %s)"):format(HAS_LINE)
    assert.same(20, #w:same(customers(test)).rows)
    assert.same(20, w:same("UPDATE customer SET town = 'Oslo' WHERE " .. test).count)
  end)
end)
