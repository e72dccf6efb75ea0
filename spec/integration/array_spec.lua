local array = require "moonshard.sql.array"
local null = require "moonshard.util.null"

describe("array text", function()
  it("is read element by element", function()
    assert.same({}, array.parse " { } ")
    assert.same({ "1", "a b", null, "NULL", "", '"\\,' }, array.parse [[{1, a b ,nUll, "NULL" ,"","\"\\,"}]])
  end)

  it("is declined unless certainly valid and flat", function()
    for _, text in ipairs {
      "", "1", "{", "{1", "{1,}", "{,1}", "{1,,2}", "{1}x", "{{1}}", "[1:1]={1}", '{"a"b}', '{a"b"}', '{"a}', '{"a\\',
      "{a\\,b}",
    } do
      assert.is_nil(array.parse(text), text)
    end
  end)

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

  it("of digits is written bare, unless an element needs more", function()
    assert.equal("{}", array.format {})
    assert.equal("{1,20,300}", array.format { "1", "20", "300" })
    assert.equal('{1,"",3}', array.format { "1", "", "3" })
    assert.equal('{1,"2,3"}', array.format { "1", "2,3" })
    assert.equal("{1,NULL}", array.format { "1", null })
  end)
end)
