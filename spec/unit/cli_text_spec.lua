local null = require "moonshard.util.null"
local plan_text = require "moonshard.cli.plan_text"
local table_text = require "moonshard.cli.table_text"

describe("text for people", function()
  it("shows a plan's units under their sources, with their parameters", function()
    assert.equal([[
concat, 2 units: no key
  a     SELECT $1,
        $2, $3
        $1 = 'it''s', $2 = '9007199254740993', $3 = NULL
  ds_1  SELECT 1]], plan_text {
      tier = "concat", reason = "no key",
      units = {
        { source = "a", sql = "SELECT $1,\n$2, $3",
          params = { "it's", 9007199254740993LL, require "moonshard.util.null" } },
        { source = "ds_1", sql = "SELECT 1", params = {} },
      },
    })
  end)

  it("aligns a result by characters", function()
    assert.equal([[
a     | name
------+-----
crème | NULL
1     | x
(2 rows)]], table_text { columns = { { name = "a" }, { name = "name" } }, rows = { { "crème", null }, { "1", "x" } } })
  end)

  it("gives only the count of a statement without rows", function()
    assert.equal("1 row affected", table_text { columns = {}, rows = {}, count = 1 })
    assert.equal("done", table_text { columns = {}, rows = {} })
  end)
end)
