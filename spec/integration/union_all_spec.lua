-- Aggregates, ORDER BY and LIMIT go through UNION ALL to the shards, and the arms' types and collations still decide.
local world = require "spec.support.world"

local SETUP = {
  'ALTER TABLE customer ADD bytes text COLLATE "C", ADD swedish text COLLATE "sv-x-icu", ADD code char(4)',
  "UPDATE customer SET bytes = name, swedish = town, code = left(town, 2)",
  "CREATE DOMAIN rating AS int NOT NULL CHECK (VALUE > 0)",
  "ALTER TABLE word ADD stars rating DEFAULT 3",
}

-- Each has one column. Those of one group can be united.
local ARMS = {
  numbers = {
    "SELECT id FROM customer", "SELECT units FROM sale WHERE customer_id < 9", "SELECT total FROM sale",
    "SELECT 16777216::real + score::int FROM visit", "SELECT 16777216 + n FROM line", "SELECT stars FROM word",
    "SELECT '7' FROM town", "SELECT NULL FROM word", "SELECT count(*) FROM sale GROUP BY sale_id, customer_id",
    "SELECT 10 / coalesce(sale_id, 0) FROM sale JOIN customer ON id = customer_id",
  },
  texts = {
    "SELECT name FROM customer", "SELECT bytes FROM customer", "SELECT swedish FROM customer",
    'SELECT word COLLATE "sv-x-icu" FROM word', "SELECT code FROM customer", "SELECT 'Zed' FROM visit",
    "SELECT label FROM sale JOIN state USING (state)",
  },
  times = { "SELECT since FROM customer", "SELECT made FROM sale", "SELECT at FROM visit" },
}

local FORMS = {
  "%s ORDER BY 1 DESC NULLS LAST LIMIT 5 OFFSET 2",
  "SELECT v, count(*) FROM (%s) q (v) GROUP BY v",
}

local UNION = "SELECT id, name FROM customer UNION ALL SELECT sale_id, state FROM sale"

local OTHERS = {
  "%s", "%s ORDER BY name, id", "%s ORDER BY 1, 2 OFFSET 4",
  "SELECT * FROM (%s ORDER BY id FETCH FIRST 3 ROWS WITH TIES) q",
  "%s ORDER BY 1 USING >, 2 LIMIT (SELECT count(*) FROM word)", "(%s) ORDER BY 1, 2 LIMIT 2",
  "%s UNION ALL SELECT uses, word FROM word ORDER BY 1, 2 LIMIT 9", "%s UNION ALL SELECT 0, 'x' ORDER BY 1, 2 LIMIT 2",
  "%s ORDER BY 3", "%s ORDER BY id + 1", "%s FOR UPDATE", "%s UNION ALL SELECT since, name FROM customer",
  "WITH u AS (%s) SELECT sum(id), avg(id), min(name), count(DISTINCT name) FROM u WHERE id > 2",
  "SELECT DISTINCT name FROM (%s) q", "SELECT name FROM (%s) q ORDER BY id, name LIMIT 4",
  "SELECT id, rank() OVER (ORDER BY id) FROM (%s) q", "SELECT count(*) FROM (%s) q WHERE id IN (SELECT uses FROM word)",
  "SELECT count(*) FROM (%s) q WHERE EXISTS (SELECT FROM state WHERE state = name)",
  "SELECT count(*) FROM (%s) q JOIN word ON uses = id", "SELECT count(*) FROM line WHERE (n, sku) NOT IN (%s)",
}

describe("a UNION ALL of sharded tables", function()
  local w
  lazy_setup(function()
    w = world.new { setup = require "spec.fixtures.rows" }
    for _, sql in ipairs(SETUP) do assert(w:same(sql)) end
  end)
  lazy_teardown(function() w:close() end)

  for name, arms in pairs(ARMS) do
    it("sorts and groups every pair of arms with " .. name .. " as one PostgreSQL does", function()
      for _, left in ipairs(arms) do
        for _, right in ipairs(arms) do
          for _, form in ipairs(FORMS) do w:same(form:format(left .. " UNION ALL " .. right)) end
        end
      end
    end)
  end

  it("gives PostgreSQL's answer or error inside other queries", function()
    for _, form in ipairs(OTHERS) do w:same(form:format(UNION)) end
  end)

  it("types a parameter by the other arm", function()
    assert(w:same("SELECT since FROM customer UNION ALL SELECT $1 FROM word ORDER BY 1 LIMIT $2", { "1999-1-2", 3 }))
  end)
end)
