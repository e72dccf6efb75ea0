local null = require "moonshard.util.null"
local table_text = require "moonshard.cli.table_text"

describe("text for people", function()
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
