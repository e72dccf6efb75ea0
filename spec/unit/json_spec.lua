local moonshard = require "moonshard"

local json, from_json = moonshard.json, moonshard.from_json

describe("JSON", function()
  it("is read and written back unchanged", function()
    for _, text in ipairs {
      "[]", "{}", "null", "false", '[[],{},[{"":[null,true]}],-0,0]', [["\"\\\n\u0000\u001fé"]],
      "[99999999999999,100000000000000,-9007199254740993,0.1,0.30000000000000004,0.30000000000000005,1e+400,1e-400]",
      "1" .. ("0"):rep(500), ("["):rep(900) .. ("]"):rep(900),
    } do
      assert.equal(text, json((from_json(text))))
    end
  end)

  it("has Lua numbers only where they lose nothing", function()
    assert.same({ 1.5, 100, 0.1 + 0.2, 99999999999999 },
      from_json " [1.50 , 1E2,0.30000000000000004,\n99999999999999] ")
    local long = from_json "9007199254740993"
    assert.equal("id 9007199254740993", "id " .. long)
    assert.equal(moonshard.number "9007199254740993", long)
  end)

  it("resolves escapes, and keeps the last of two equal keys", function()
    assert.same({ a = "é😀/\b" }, from_json [[{"a": [1], "\u0061": "\u00E9\ud83d\ude00\/\b"}]])
  end)

  it("says where a text is malformed", function()
    assert.same({ nil, "malformed JSON at byte 4", "22P02" }, { from_json "[1,]" })
    for _, text in ipairs {
      "", "[", "[1}", '{"a"}', '{"a":1,}', "{1:2}", "01", "1.", "-", "1e", "nul", "1 2", '"a', '"\\x"', '"\n"', "[]]",
      '"\\ud800"', '"\\udc00\\ud800"', '"\\u12"', "1\0",
    } do
      assert.equal("22P02", select(3, from_json(text)), text)
    end
  end)

  it("is written for Lua's own values", function()
    assert.equal('[[],{},"NaN","-Infinity",1e+300,-9007199254740993,18446744073709551615,1.10,"\\\\x00",{"2":1}]',
      json {
        {}, moonshard.object(), 0 / 0, -math.huge, 1e300, -9007199254740993LL, 18446744073709551615ULL,
        moonshard.number "1.10", moonshard.bytes "\0", { [2] = 1 },
      })
    assert.same({ ["1"] = "a", b = 2 }, from_json(json { "a", b = 2 }))
  end)

  it("is refused for what it cannot hold", function()
    local cycle = {}
    cycle[1] = cycle
    assert.error_matches(function() json(cycle) end, "holds itself")
    assert.error_matches(function() json { print } end, "a function cannot be written")
    assert.error_matches(function() json "\0\255" end, "moonshard.bytes")
    assert.error_matches(function() moonshard.number "1,2" end, "digits of a number")
    assert.equal("[1]", json { 1 })
  end)
end)
