local golden = require "spec.support.golden"

-- Each case: the statement, its tier, then the SQL of the units that read a node numbered 0 on ds_0.
local CASES = {
  { "SELECT name FROM customer LIMIT 5 OFFSET 2", "concat", "SELECT name FROM customer_0 LIMIT 7 " },
  { "SELECT id, count(*) FROM customer GROUP BY id", "concat", "SELECT id, count(*) FROM customer_0 GROUP BY id" },
  {
    "SELECT name FROM customer ORDER BY since DESC, id LIMIT 5",
    "ordered",
    "SELECT name, since AS moonshard_1, id AS moonshard_2 FROM customer_0 ORDER BY since DESC, id LIMIT 5",
  },
  {
    'SELECT name FROM customer ORDER BY name COLLATE "C"',
    "ordered",
    'SELECT name, name COLLATE "C" AS moonshard_1 FROM customer_0 ORDER BY name COLLATE "C"',
  },
  { "SELECT name FROM customer ORDER BY name", "finish", "SELECT name FROM customer_0 ORDER BY name" },
  {
    "SELECT id FROM customer ORDER BY 1 FETCH FIRST 2 ROWS WITH TIES OFFSET 1",
    "finish",
    "SELECT id FROM customer_0 ORDER BY 1 FETCH FIRST 3 ROWS WITH TIES ",
  },
  {
    "SELECT DISTINCT ON (town) name FROM customer ORDER BY town, since",
    "finish",
    "SELECT DISTINCT ON (town) name, town AS moonshard_1, since AS moonshard_2 FROM customer_0 ORDER BY town, since",
  },
  {
    "SELECT town, avg(id), count(DISTINCT name) FROM customer WHERE id > 3 GROUP BY town HAVING max(since) IS NULL",
    "finish",
    "SELECT town, sum((id) * 1), count(id), name, max(since) FROM customer_0 WHERE id > 3 GROUP BY 1, 4",
  },
  {
    "SELECT coalesce(extract(year FROM since), 0) FROM customer "
      .. "GROUP BY ROLLUP (extract(year FROM since), date_trunc('month', since), town)",
    "finish",
    "SELECT extract(year FROM since), date_trunc('month', since), town FROM customer_0 GROUP BY 1, 2, 3",
  },
  { "SELECT count(*) FROM customer c GROUP BY CUBE (id, id::bigint)", "gather", "SELECT c.id FROM customer_0 AS c" },
  {
    "SELECT id FROM customer WHERE since = (SELECT max(since) FROM customer)",
    "concat",
    "SELECT max(since) FROM customer_0",
    "SELECT id FROM customer_0 WHERE since = (SELECT * FROM <rows of customer>)",
  },
  {
    "SELECT c.id FROM customer c LEFT JOIN word w ON w.word = c.name AND w.uses > 1 "
      .. "WHERE c.town = 'x' AND coalesce(w.uses, 0) < 9",
    "gather",
    "SELECT c.id, c.name, c.town FROM customer_0 AS c WHERE (c.town = 'x')",
    "SELECT w.word, w.uses FROM word_0 AS w WHERE (w.uses > 1)",
  },
  {
    "SELECT 1 FROM sale s JOIN line l USING (sale_id, customer_id), word WHERE l.n = 2",
    "gather",
    "SELECT s.sale_id, s.customer_id FROM sale_0 AS s WHERE EXISTS (SELECT FROM line_0 AS partner "
      .. "WHERE s.sale_id = partner.sale_id AND s.customer_id = partner.customer_id AND (partner.n = 2))",
    "SELECT l.sale_id, l.customer_id, l.n FROM line_0 AS l WHERE (l.n = 2)",
    "SELECT NULL FROM word_0 AS word",
  },
  {
    "SELECT name FROM customer UNION SELECT label FROM state",
    "gather",
    "SELECT name FROM customer_0 GROUP BY name",
  },
}

describe("the tier and the shards' SQL of", function()
  for _, case in ipairs(CASES) do
    it(case[1], function()
      local plan, first = assert(golden.engine():plan(case[1])), {}
      for _, unit in ipairs(plan.units) do
        if unit.source == "ds_0" and unit.sql:find("FROM %a+_0") then first[#first + 1] = unit.sql end
      end
      assert.same({ unpack(case, 2) }, { plan.tier, unpack(first) })
    end)
  end
end)

describe("a WITH query that is read once", function()
  it("is gathered with its reader's conditions, unless it is materialized", function()
    local engine = golden.engine()
    local function first_unit(how)
      local sql = "WITH q AS %s (SELECT units FROM sale) SELECT * FROM q, word WHERE units > 7"
      return assert(engine:plan(sql:format(how))).units[1].sql
    end
    assert.matches("> 7", first_unit "")
    assert.not_matches("> 7", first_unit "MATERIALIZED")
  end)
end)
