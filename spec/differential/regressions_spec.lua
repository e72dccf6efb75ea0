-- One case for each kind of fault that the random queries have found.
local world = require "spec.support.world"

local CASES = {
  { "aggregates in a parenthesised arm of a set operation",
    "SELECT id FROM customer UNION ALL (SELECT count(*) FROM customer GROUP BY name)",
    "((SELECT count(*) FROM sale GROUP BY state))" },
  { "column aliases on a join count the columns that are not used",
    "SELECT j.c, j.e FROM (visit v JOIN word w ON w.uses = v.customer_id) j (a, b, c, d, e, f)" },
  { "a subquery that is written twice stays one expression",
    "SELECT DISTINCT ON ((SELECT max(id) FROM customer)) id FROM customer ORDER BY (SELECT max(id) FROM customer), id",
    [[SELECT DISTINCT (SELECT count(*) FROM sale WHERE units = id) FROM customer
      ORDER BY (SELECT count(*) FROM sale WHERE units = id)]],
    [[SELECT id IN (SELECT uses FROM word), count(*) FROM customer GROUP BY id IN (SELECT uses FROM word)]],
    [[SELECT string_agg(DISTINCT (SELECT min(word) FROM word), ',' ORDER BY (SELECT min(word) FROM word)) FROM sale]] },
  { "a primary key covers its table's columns through a join's alias",
    "SELECT j.word, j.uses FROM (word w JOIN customer c ON c.id = w.uses) j GROUP BY 1",
    "SELECT * FROM (word w JOIN customer c ON c.id = w.uses) j (a, b) GROUP BY a, id" },
  { "a subquery's ORDER BY reaches the query around it",
    "SELECT array_agg(id) FROM (SELECT id FROM customer ORDER BY id DESC) q",
    "WITH q AS (SELECT name FROM customer ORDER BY name, id) SELECT string_agg(name, ',') FROM q",
    "SELECT * FROM (SELECT sale_id FROM sale ORDER BY sale_id DESC) q LIMIT 3" },
  { "a primary key covers its table's whole row",
    "SELECT to_json(c), count(*) FROM customer c JOIN sale s ON s.units = c.id GROUP BY c.id" },
  { "GROUP BY an output's name beside a function in FROM",
    "SELECT line_id AS k, sku, count(*) FROM line JOIN unnest(ARRAY[1, 2]) u (m) ON m = n, visit GROUP BY k",
    "SELECT state AS k, count(*) FROM sale, generate_series(1, 2) g GROUP BY k, state" },
  { "a repeated subquery does not take the label of the first",
    "SELECT (SELECT max(word) FROM word) FROM customer HAVING count(*) > 2 ORDER BY (SELECT max(word) FROM word)" },
  { "a recursive WITH query that only it reads",
    [[WITH RECURSIVE r (x) AS (SELECT word FROM word UNION SELECT name FROM r JOIN customer ON town = x)
      SELECT line_id FROM line]] },
  { "a primary key covers a column that USING merged",
    "SELECT line_id, customer_id, count(*) FROM line JOIN visit USING (customer_id) GROUP BY line_id" },
  { "a subquery in DISTINCT ON is not a FROM item",
    [[SELECT * FROM (SELECT DISTINCT ON ((SELECT name FROM customer WHERE id = customer_id)) sale_id FROM sale
      ORDER BY (SELECT name FROM customer WHERE id = customer_id), sale_id) s]] },
}

describe("a fault that random queries found stays fixed:", function()
  local w
  lazy_setup(function() w = world.new { setup = require "spec.fixtures.rows" } end)
  lazy_teardown(function() w:close() end)

  for _, case in ipairs(CASES) do
    it(case[1], function()
      for i = 2, #case do
        local query = type(case[i]) == "table" and case[i] or { case[i] }
        assert.is_truthy(w:same(query[1], { unpack(query, 2) }))
      end
    end)
  end
end)
