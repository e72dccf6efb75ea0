local null = require "moonshard.util.null"
local value = require "moonshard.util.value"

describe("a parameter's text", function()
  it("is exact", function()
    for _, case in ipairs {
      { 0, "0" }, { -1 / math.huge, "-0" }, { -7, "-7" }, { 1e15, "1000000000000000" },
      { 2 ^ 53 - 1, "9007199254740991" }, { -2 ^ 53, "-9.007199254740992e+15" },
      { 2 ^ 63, "9.223372036854775808e+18" }, { 2 ^ 64, "18446744073709551616" }, { 0.1, "0.1" },
      { 0.1 + 0.2, "0.30000000000000004" }, { 0 / 0, "NaN" }, { -math.huge, "-Infinity" }, { false, "false" },
      { 9007199254740993LL, "9007199254740993" }, { -5LL, "-5" }, { 18446744073709551615ULL, "18446744073709551615" },
      { {}, "{}" }, { { { 1, null }, { 2LL, 0.5 } }, "{{1,NULL},{2,0.5}}" }, { { "", 'a\\"' }, [[{"","a\\\""}]] },
    } do
      assert.equal(case[2], value.text(case[1]))
    end
    assert.is_nil(value.text(nil))
    assert.is_nil(value.text(null))
  end)

  it("reads back as the same number", function()
    math.randomseed(7)
    for _ = 1, 5000 do
      local number = (math.random() - 0.5) * 10 ^ math.random(-300, 300)
      assert.equal(number, tonumber(value.text(number)))
    end
  end)

  it("does not exist for other values", function()
    local cycle = {}
    cycle[1] = cycle
    for _, bad in ipairs { print, io.stdout, { a = 1 }, { 1, nil, 3 }, cycle, require("ffi").new("int[1]") } do
      assert.error_matches(function() value.text(bad) end, "parameter")
    end
  end)
end)
