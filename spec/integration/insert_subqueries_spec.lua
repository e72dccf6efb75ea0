-- Subqueries in the ON CONFLICT and RETURNING of an INSERT that read the rows of other nodes.
local world = require "spec.support.world"

local UPSERT = "INSERT INTO word VALUES ('eve', 3), ('zebra', 4), ('new', 5) ON CONFLICT (word) DO UPDATE "

local CASES = {
  { "RETURNING reads another table for each row",
    [[INSERT INTO word VALUES ('one', 3), (lower('TWO'), 4)
      RETURNING word, (SELECT name FROM customer WHERE id = uses)]] },
  { "RETURNING does not see the statement's own rows",
    "INSERT INTO word VALUES ('x', 2), ('y', 2) RETURNING (SELECT count(*) FROM word w WHERE w.uses = word.uses)" },
  { "ON CONFLICT reads by the proposed row and by the stored one",
    UPSERT .. [[SET uses = (SELECT count(*) FROM sale WHERE units = excluded.uses)
      WHERE EXISTS (SELECT FROM customer WHERE name <> word.word)]] },
  { "ON CONFLICT reads a WITH query",
    "WITH top AS (SELECT max(n) AS n FROM line) " .. UPSERT .. "SET uses = (SELECT n FROM top)" },
  { "INSERT ... SELECT reads its WITH query again",
    [[WITH names AS (SELECT name, count(*) AS n FROM customer WHERE name <> '' GROUP BY name)
      INSERT INTO word SELECT name FROM names
      ON CONFLICT (word) DO UPDATE SET uses = (SELECT n FROM names WHERE name = excluded.word)]] },
  { "a single table takes a cell whose subquery cannot run first",
    "INSERT INTO town VALUES ((SELECT ROW(id, name) FROM customer ORDER BY id LIMIT 1)::text) RETURNING *" },
  { "every copy of a broadcast table gets the same answer",
    [[INSERT INTO state VALUES ('open'), ('paid') ON CONFLICT (state)
      DO UPDATE SET label = (SELECT count(*) FROM sale WHERE sale.state = excluded.state) RETURNING *]] },
}

describe("a subquery of an INSERT:", function()
  local w
  lazy_setup(function() w = world.new { setup = require "spec.fixtures.rows" } end)
  lazy_teardown(function() w:close() end)

  for _, case in ipairs(CASES) do
    it(case[1], function()
      assert.is_truthy(w:same(case[2]))
      w:same "TABLE word"
      local states = "SELECT * FROM state ORDER BY state"
      assert.same(w:on("ds_0", states).rows, w:on("ds_1", states).rows)
    end)
  end

  it("a volatile WITH query is not run twice", function()
    assert.same("0A000", select(3, w.session:raw [[
      WITH r AS (SELECT random() AS x) INSERT INTO word SELECT x FROM r RETURNING (SELECT x FROM r)]]))
  end)
end)
