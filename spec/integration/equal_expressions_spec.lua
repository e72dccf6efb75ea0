-- Expressions that PostgreSQL takes to be equal must not be told apart by a plan that spans nodes.
local world = require "spec.support.world"

local ANSWERED = {
  "SELECT DISTINCT sum(units) FROM sale GROUP BY state ORDER BY sum((units))",
  "SELECT DISTINCT ON (max(units)) max(units) FROM sale GROUP BY state ORDER BY pg_catalog.max(units::int)",
  "SELECT sum(units) AS n, sum((units)) AS n FROM sale GROUP BY state ORDER BY n",
  "SELECT (units) + 1, count(*) FROM sale GROUP BY units + 1",
  "SELECT grouping((units) + 1), count(*) FROM sale GROUP BY units + 1",
  "SELECT DISTINCT sum(units) FROM sale JOIN word ON uses = units GROUP BY word ORDER BY sum((units))",
  "SELECT * FROM (SELECT DISTINCT sum(units) FROM sale GROUP BY state ORDER BY sum((units)) LIMIT 2) q, town",
  [[SELECT DISTINCT (SELECT max(n) FROM line), sum(units) FROM sale GROUP BY state
    ORDER BY (SELECT max(n) FROM line), sum((units))]],
  [[SELECT DISTINCT CASE WHEN id < 0 THEN (SELECT sum(10 / units) FROM sale) END FROM customer
    ORDER BY CASE WHEN id < 0 THEN (SELECT sum(10 / units) FROM sale) END]],
  [[UPDATE customer SET name = 'seen'
    WHERE id IN (SELECT DISTINCT max(units) FROM sale GROUP BY state ORDER BY max((units))) RETURNING id, name]],
  [[INSERT INTO visit SELECT DISTINCT timestamp '2024-01-05', sum(units) FROM sale GROUP BY state
    ORDER BY sum((units)) RETURNING *]],
  [[WITH changed AS (UPDATE word SET uses = uses + 1 RETURNING uses)
    SELECT DISTINCT sum(units) FROM sale GROUP BY state ORDER BY sum((units))]],
  [[WITH changed AS (UPDATE word SET uses = uses + 1 RETURNING uses)
    SELECT DISTINCT ON (EXISTS (SELECT FROM word)) (SELECT sum(uses) FROM word) FROM changed
    GROUP BY (SELECT sum(uses) FROM word) ORDER BY EXISTS (SELECT FROM word)]],
}

local REFUSED = {
  "SELECT DISTINCT (SELECT max(n) FROM line) FROM sale ORDER BY (SELECT max((n)) FROM line)",
  "SELECT (SELECT max(n) FROM line WHERE n < units) FROM sale GROUP BY (SELECT max(n) FROM line WHERE n < (units))",
  [[WITH changed AS (UPDATE word SET uses = uses + 1 RETURNING uses)
    SELECT DISTINCT (SELECT max(uses) FROM word) FROM changed ORDER BY (SELECT max((uses)) FROM word)]],
}

local INVALID = {
  ["SELECT DISTINCT sum(units) FROM sale GROUP BY state ORDER BY sum(total)"] = "42P10",
  ["SELECT DISTINCT (SELECT max(n) FROM line) FROM sale ORDER BY (SELECT min(n) FROM line)"] = "42P10",
  ["SELECT units + 2, count(*) FROM sale GROUP BY units + 1"] = "42803",
  ["SELECT sum(units) AS n, sum(total) AS n FROM sale ORDER BY n"] = "42702",
  ["SELECT DISTINCT sum(units) FROM sale GROUP BY state ORDER BY sum((units)) LIMIT no_such_function()"] = "42883",
  ["INSERT INTO customer SELECT DISTINCT id FROM customer ORDER BY 1 ON CONFLICT (id, name) DO NOTHING"] = "42P10",
}

describe("equal expressions", function()
  local w
  lazy_setup(function() w = world.new { setup = require "spec.fixtures.rows" } end)
  lazy_teardown(function() w:close() end)

  local function allow_rows(count)
    local limits = w.engine.rules.limits
    local rows = limits.rows
    limits.rows = count
    return function() limits.rows = rows end
  end

  for _, sql in ipairs(ANSWERED) do
    it("stay equal in " .. sql, function()
      assert.is_truthy(w:same(sql))
      assert(w.session:raw "BEGIN")
      assert(w:same "UPDATE word SET uses = uses + 1")
      local answer = w:same(sql)
      assert(w.session:raw "COMMIT")
      assert.is_truthy(answer)
      w:same "SELECT * FROM word"
    end)
  end

  it("take parameters, and stream", function()
    local sql = "SELECT DISTINCT sum(units + $1) FROM sale GROUP BY state ORDER BY sum((units) + $1)"
    local expected, count = assert(w:same(sql, { 1 })), 0
    for _ in w.session:rows(sql, 1) do count = count + 1 end
    assert.same(#expected.rows, count)
  end)

  for _, sql in ipairs(REFUSED) do
    it("are refused, and change nothing, in " .. sql, function()
      assert(w:reference("EXPLAIN " .. sql))
      local _, message, sqlstate = w.session:raw(sql)
      assert.same("0A000", sqlstate, message)
      assert.matches("written in two ways", message)
      w:same "SELECT * FROM word"
    end)
  end

  it("are refused if the tables are too large to gather", function()
    finally(allow_rows(20))
    assert.same("0A000", select(3, w.session:raw(ANSWERED[1])))
  end)

  for sql, sqlstate in pairs(INVALID) do
    it("are not found in " .. sql, function()
      assert.same(sqlstate, select(3, w:same(sql)))
      assert(w.session:raw "BEGIN")
      finally(function() w.session:raw "ROLLBACK" end)
      assert(w.session:raw "SELECT count(*) FROM sale")
      assert.same(sqlstate, select(3, w:same(sql)))
      assert.same("25P02", select(3, w.session:raw "SELECT 1"))
    end)
  end

  it("leave an invalid query its error, however large its tables", function()
    finally(allow_rows(20))
    local sql = "SELECT DISTINCT sum(units) FROM sale GROUP BY state ORDER BY sum(total)"
    assert.same("42P10", select(3, w:same(sql)))
  end)
end)
