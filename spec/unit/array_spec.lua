local array = require "moonshard.sql.array"
local null = require "moonshard.util.null"

describe("array text", function()
  it("of a parameter reads back as its elements", function()
    for _, elements in ipairs { {}, { "" }, { "a b", "NULL", "{,}" }, { "a", null }, { 'a"' }, { "a\\", "b" } } do
      assert.same(elements, array.parse(array.parameter(elements)))
    end
  end)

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

  it("of digits is written bare, unless an element needs more", function()
    assert.equal("{}", array.format {})
    assert.equal("{1,20,300}", array.format { "1", "20", "300" })
    assert.equal('{1,"",3}', array.format { "1", "", "3" })
    assert.equal('{1,"2,3"}', array.format { "1", "2,3" })
    assert.equal("{1,NULL}", array.format { "1", null })
  end)
end)
