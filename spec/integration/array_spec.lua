local array = require "moonshard.sql.array"

describe("array text", function()
  it("is read and written as PostgreSQL does", function()
    local server = require("spec.support.postgres").shared()
    local pieces = { "a", "1", " ", "\t", "\v", ",", ",", '"', '"', "\\", "NULL", "{", "}", "é" }
    math.randomseed(4)
    local texts, written = {}, {}
    for _ = 1, 3000 do
      local text = ""
      for _ = 1, math.random(0, 6) do text = text .. pieces[math.random(#pieces)] end
      local elements = array.parse("{" .. text .. "}")
      if elements then
        table.insert(texts, "{" .. text .. "}")
        table.insert(written, { array.format(elements) })
      end
    end
    assert.is_true(#texts > 500)
    local sql = "SELECT t::text[]::text FROM unnest($1::text[]) WITH ORDINALITY u(t, i) ORDER BY i"
    assert.same(server:query(server:fresh_database(), sql, { array.format(texts) }).rows, written)
  end)
end)
