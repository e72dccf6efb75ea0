local groovy = require "moonshard.compat.groovy"
local support = require "spec.support.algorithm"

describe("a node list", function()
  for _, case in ipairs {
    { "ds_${0..1}.t_${0..1}", "ds_0.t_0 ds_0.t_1 ds_1.t_0 ds_1.t_1" },
    { " a.t , b.t_$->{[1, 2, 1]},\n", "a.t b.t_1 b.t_2" },
    { "${3..1}, ${0..<2}, ${0<..2}, ${0<..<2}, x${1..<1}", "3 2 1 0 1 1 2 1" },
    { "${(0..6).step(3)}", "0 3 6" },
    { "${'a'..'c'}, ${'00'..'01'}, ${00..01}, ${010}", "a b c 00 01 0 1 8" },
    { "${(9..10).collect{t -> t.toString().padLeft(2,'0')}}", "09 10" },
    { "${(9..10).collect { String.format('m%02d', it) }}", "m09 m10" },
    { '${(0..1).collect({ "p${it * 2}" })}', "p0 p2" },
    { "${(1..2).collect{y -> (1..2).collect{m -> y * 100 + m}}.flatten()}", "101 102 201 202" },
    { "${(1..2) + [7]}, ${[1..2, 5].flatten()}, ${0..2 - 1}", "1 2 7 1 2 5 0 1" },
    { "<LITERAL>a.t, b.$t", "a.t b.$t" },
    { "<GROOVY>t${1}", "t1" },
    { "<INTERVAL>P=t_;SP=yyyy_MM;DIA=2;DIU=Months;DL=2023_11;DU=2024_03", "t_2023_11 t_2024_01 t_2024_03" },
  } do
    it("expands " .. case[1], function()
      assert.equal(case[2], table.concat(groovy.expand(case[1]), " "))
    end)
  end

  for _, case in ipairs {
    { "t_${01..08}", "octal" },
    { "t_${'01'..'12'}", "only the last character" },
    { "t_${[1..2]}", "not flattened" },
    { "t_${0..1", "expected `}`" },
    { "t_${n}", "unknown variable n" },
    { "t_${1 % 0}", "cannot be computed" },
    { "t_${(0..3).step(0)}", "step needs" },
    { "t_${(0..3).reverse()}", "reverse is not supported" },
    { "t_${0..2000000000}", "more than 100000" },
    { "t_${0..999}_${0..999}", "more than 100000" },
    { "<ESPRESSO>t", "not one of" },
    { "<INTERVAL>P=t_", "SP is missing" },
  } do
    it("rejects " .. case[1], function()
      assert.matches(case[2], support.rejection(groovy.expand, case[1]), 1, true)
    end)
  end
end)

describe("an algorithm expression", function()
  local function inline(expression, java_type)
    return support.new("INLINE", { ["algorithm-expression"] = "${" .. expression .. "}", ["java-type"] = java_type })
  end

  for _, case in ipairs {
    { "k % 4 + 1", "int4", "7", "4" },
    { "if (k % 2 == 0) { return 'a' } else { return 'b' }", "int4", "7", "b" },
    { "if (k < 5) { return 0; } else if (k < 9) { return 1; } else { return 2; }", "int4", "7", "1" },
    { "if (k > 5) return 'big'; else return 'small';", "int4", "7", "big" },
    { "if (k > 5) { if (k > 8) return 9 }\n return k", "int4", "7", "7" },
    { "if (k > 5) { 1 } else { 2 }", "int4", "7", "1" },
    { "if (k > 5) { 1 }; 2", "int4", "7", "2" },
    { "return k % 4", "int4", "7", "3" },
    { "k.mod(4)", "int8", "-7", "-3" },
    { "k % 4", "int8", "-7", "1", "BigInteger" },
    { "k % 4", "int4", "7", "3", "BigDecimal" },
    { "k * 1.0 % 4", "int4", "7", "3.0" },
    { "k % 4", "numeric", "7.50", "3.5" },
    { "k % 3", "int8", "9007199254740991", "1" },
    { "Math.floorMod(k, 4)", "int8", "-7", "1" },
    { "Math.abs(k.hashCode() % 4)", "text", "polygenelubricants", "0" },
    { "k / 2", "int4", "8", "4" },
    { "k / 3", "int4", "10", "3.3333333333" },
    { "k / 3", "int4", "2", "0.6666666667" },
    { "k / 1024", "int4", "-1", "-0.0009765625" },
    { "(int) (k / 2)", "int4", "-7", "-3" },
    { "(k / 2) as long", "int8", "9223372036854775807", "4611686018427387903" },
    { "Math.floor(k / 4)", "int4", "9", "2.0" },
    { "Math.floor(k / 4) as int", "int4", "-9", "-3" },
    { "k.intdiv(2)", "int4", "-7", "-3" },
    { "k + 1", "int4", "2147483647", "-2147483648" },
    { "k + 1L", "int4", "2147483647", "2147483648" },
    { "k * k", "int4", "2147483647", "1" },
    { "k >> 32", "int4", "5", "5" },
    { "k >> 32", "int8", "5", "0" },
    { "k >>> 28", "int4", "-1", "15" },
    { "k >>> 28", "int8", "-1", "68719476735" },
    { "k & 0xFFFFFFFF", "int4", "-1", "4294967295" },
    { "(k & 0xF0) >> 4 | 1 << 8 ^ ~k & 1", "int4", "170", "267" },
    { "k.longValue() * 2147483647", "int4", "2", "4294967294" },
    { "k + 1", "text", "7", "71" },
    { "k.toInteger() % 4", "text", " 7 ", "3" },
    { "Integer.parseInt(k)", "text", " 7", nil },
    { "k.substring(3)", "text", "ab", nil },
    { "10 % k", "int4", "0", nil },
    { "k[-2..-1] + k[0] + k[2..1]", "text", "abcd", "cdacb" },
    { "k.length() + k[-1]", "text", "a😀é", "4é" },
    { "k[0].hashCode()", "text", "😀", "55357" },
    { 'String.format("%02d%%%s", k % 8, k)', "int8", "11", "03%11" },
    { "k < 0 ? 'neg' : k % 2", "int8", "-1", "neg" },
    { "(k > 5 ? k : 2147483647) + 1", "int8", "1", "-2147483648" },
    { "k == 5 && !(k == '5') || false", "int8", "5", "true" },
    { "k ? 1 : 0", "bool", "f", "0" },
    { "k.year", "timestamp", "2024-03-05 10:00", "124" },
    { "k.year", "timestamp", "2024-03-05 10:00", "2024", "LocalDateTime" },
    { "k.year * 100 + k.getMonthValue()", "date", "2024-03-05", "202403" },
    { "k.format('yyyyMM')", "timestamptz", "2024-03-01 01:00+02", "202402" },
    { "k.substring(0, 4)", "date", "2024-03-05", "2024", "String" },
    { "k % 4", "text", "7", "3", "Long" },
  } do
    it(("gives %s for %s of the %s %s"):format(case[4], case[1], case[2], case[3]), function()
      assert.equal(case[4], inline(case[1], case[5]).exact(case[3], case[2]))
    end)
  end

  for _, case in ipairs {
    { "other % 2", "only variable" },
    { "k.execute()", "execute(Long) is not supported" },
    { "System.exit(0)", "only variable" },
    { "Math.random()", "Math.random() is not supported" },
    { "crc32(k) % 2", "unknown function crc32" },
    { "if (k > 1) { return 1 }", "without `else`" },
    { "def n = k % 2; n", "`def` is not supported" },
    { ("if (k) { if (k) return 1 }; "):rep(25) .. "k", "too complex" },
    { "k; 1", "expected `}`" },
    { "k ** 2", "unsupported syntax" },
    { "k--1", "expected `}`" },
    { "(k / 2).intdiv(2)", "intdiv(BigDecimal, Integer) is not supported" },
    { "(int) k.toString()", "cast to Integer(String) is not supported" },
    { "[k]", "a list is not supported" },
    { ("("):rep(500) .. "k" .. (")"):rep(500), "too complex" },
    { ("k + "):rep(500) .. "k", "too complex" },
    { ("(k ? 1 : 1L) + "):rep(40) .. "k", "too complex" },
  } do
    it("rejects " .. case[1]:sub(1, 40), function()
      assert.matches(case[2], support.rejection(inline, case[1]), 1, true)
    end)
  end

  it("says why it cannot run on a column's type", function()
    local message = support.rejection(inline("k % 2").exact, "7", "text")
    assert.matches("%(String, Integer) is not supported", message, 1, true)
  end)

  it("keeps its strings as text", function()
    assert.equal(']]") error(1) --7', inline([=[']]") error(1) --' + k]=]).exact("7", "int4"))
  end)

  it("claims by_value only where int4 and int8 keys agree", function()
    for expression, expected in pairs {
      ["k % 2"] = true, ["k.intdiv(4) % 2 + 1"] = true, ["(k % 4).abs()"] = true, ["(k & 255) >> 4"] = true,
      ["k.toString().hashCode()"] = true, ["k.hashCode() % 4"] = false, ["(k + 1) % 3"] = false,
      ["k >> 32"] = false, ["Math.abs(k) % 3"] = false, ["k >>> 1"] = false, ["(k % 4).hashCode()"] = false,
    } do
      local algorithm, agrees = inline(expression), true
      for _, key in ipairs { "-2147483648", "-7", "0", "5", "2147483647" } do
        agrees = agrees and algorithm.exact(key, "int4") == algorithm.exact(key, "int8")
      end
      assert.equal(expected, algorithm.instance.by_value, expression)
      assert.equal(expected, agrees, expression)
    end
  end)
end)
