local binary = require "moonshard.ffi.binary"
local null = require "moonshard.util.null"
local result = require "moonshard.pg.result"
local world = require "spec.support.world"

-- Expressions by type. `r` is a random number from -1 to 1, and `g` counts from 1.
local SAMPLES = {
  bool = { "r > 0" }, int2 = { "r * 32767", "-32768" }, int4 = { "r * 2e9", "-2147483648" }, oid = { "4294967295" },
  int8 = { "r * 9e18", "-9223372036854775808", "9223372036854775807" },
  float4 = { "r * 10 ^ (g - 30)", "'NaN'", "'-Infinity'", "'-0'", "1e-45" },
  float8 = { "r * 10 ^ (9 * g - 280)", "'NaN'", "'Infinity'", "5e-324" },
  numeric = { "round(r::numeric * 10::numeric ^ (g % 23 - 11), g % 17)", "0.000", "10000", "1e300", "1e-300", "'NaN'",
    "'Infinity'", "'-Infinity'" },
  text = { "''", "'NULL'", [['a "b" \ {c}, größe']] }, varchar = { "'a b'" }, bpchar = { "'a '" }, name = { "'n'" },
  ['"char"'] = { "'r'" }, bytea = { "sha256(g::text::bytea)", "''" }, uuid = { "md5(g::text)" },
  json = { [['{"a":  "\\"}']] }, jsonb = { [['{"a": [1, "\""]}']] },
  date = { "date '2000-01-01' + (r * 2e6)::int", "date '1900-02-01' + g", "date '2000-02-01' + g", "'infinity'",
    "'-infinity'", "'0001-12-31 BC'", "'5874897-12-31'" },
  time = { "time '12:00' + r * interval '12h'", "'24:00'" }, timetz = { "'01:02:03.5-05:30'", "'00:00+15:59:59'" },
  timestamp = { "timestamp '2000-01-01' + r * interval '2000000 days'", "'infinity'",
    "'294276-12-31 23:59:59.999999'" },
  timestamptz = { "timestamptz '2000-01-01' + r * interval '2000000 days'", "'-infinity'" },
  interval = { "make_interval(0, (r * 30)::int, 0, g % 5 - 2, 0, 0, sin(g) * 1e6)", "'0'", "'-1 mon'", "'1 year'" },
}

describe("binary values", function()
  local w

  local function bytes_of(hex)
    return (hex:sub(3):gsub("..", function(pair) return string.char(tonumber(pair, 16)) end))
  end

  -- Each row has a value's text, its binary form as a server sends it, and its type.
  local function sent(type_name, query)
    local send = w:on("ds_0", "SELECT typsend FROM pg_type WHERE oid = $1::regtype", { type_name }).rows[1][1]
    return assert(w.session:raw(("SELECT v, %s(v), pg_typeof(v)::oid FROM (%s) s(v)"):format(send, query))).rows
  end

  local function check_core(type_name, query)
    local expected, calls, texts, types = sent(type_name, query), {}, {}, {}
    for i, row in ipairs(expected) do
      types[i], calls[i] = tonumber(row[3]), "$" .. i
      local bytes = bytes_of(row[2])
      assert.equal(bytes, binary.from_text(types[i], row[1]), type_name .. " " .. row[1])
      texts[i] = assert(binary.to_text(types[i], bytes), row[1])
      -- Damaged input is declined or converted, and never read past its end.
      for length = 0, math.min(#bytes, 40) do binary.to_text(types[i], bytes:sub(1, length)) end
    end
    local sql = "SELECT " .. table.concat(calls, ", ")
    local read_back = result.raw((w.session:cursor(sql, false, texts, types))).rows[1]
    for i, row in ipairs(expected) do assert.equal(row[1], read_back[i], type_name .. " " .. texts[i]) end
  end

  local function in_binary(sql)
    local cursor = w.session:cursor(sql, false)
    local columns = w.session:columns_of(cursor)
    return result.raw_rows(w.session:to_binary(columns, { true, false })(cursor:next()), columns), columns[1].type
  end

  setup(function()
    w = world.new { rules = "spec/fixtures/dump_rules.yaml", setup = {
      "CREATE TYPE mood AS ENUM ('up', 'down')", "CREATE TYPE pair AS (m mood, n int)",
      "CREATE TABLE far (m mood, ms mood[], p pair, net inet, span int4range, wait interval, raw bytea)",
      [[INSERT INTO far VALUES ('up', '{down,NULL}', '(up,1)', '10.0.0.0/8', '[1,5)', '-1 day 2:03', '\x005cff41'),
        (NULL, NULL, NULL, NULL, NULL, NULL, NULL)]],
    } }
    assert(w.session:query "SET timezone = 'Europe/Amsterdam'")
  end)

  teardown(function() w:close() end)

  it("of the common types are converted in C as a server does", function()
    for type_name, expressions in pairs(SAMPLES) do
      local arms = {}
      for i, expression in ipairs(expressions) do
        arms[i] = ("SELECT (%s)::%s FROM generate_series(1, %d) g, sin(g * 7.0::float8) r")
          :format(expression, type_name, expression:find "^'" and 1 or 60)
      end
      local query = table.concat(arms, " UNION ALL ")
      check_core(type_name, query)
      check_core(type_name .. "[]", ("SELECT array_agg(v) || NULL::%s FROM (%s) s(v)"):format(type_name, query))
    end
    check_core("int4[]", "VALUES ('{}'::int[]), ('{{1,2},{3,NULL}}'), ('[-2:-1][0:0]={{1},{2}}')")
  end)

  it("of other types, and in other styles, are converted by the default source", function()
    assert(w.session:query "SET intervalstyle = sql_standard; SET bytea_output = escape")
    for column, send in pairs { m = "enum_send", ms = "array_send", p = "record_send", net = "inet_send",
      span = "range_send", wait = "interval_send", raw = "byteasend" } do
      local list, oid = in_binary(("SELECT %s, %s FROM far ORDER BY m"):format(column, column))
      local text = w.session:from_binary({ [2] = list[1][1] }, { [2] = oid })[2]
      local type_name = w:on("ds_0", "SELECT $1::oid::regtype", { oid }).rows[1][1]
      for _, form in ipairs { list[1][2], text } do
        local expected = w:on("ds_0", ("SELECT %s($1::%s)"):format(send, type_name), { form }).rows[1][1]
        assert.equal(bytes_of(expected), list[1][1], column)
      end
      assert.same({ null, null }, list[2])
    end
    assert(w.session:query "RESET ALL")
  end)

  it("are refused where they would be wrong", function()
    local function state_of(...) return select(2, pcall(...)).sqlstate end
    assert.equal("22P03", state_of(w.session.from_binary, w.session, { "\0\0\0\0\1" }, { 23 }))
    assert.equal("0A000", state_of(in_binary, "SELECT ROW(1, 2), 1"))
    assert(w.session:query "SET extra_float_digits = 0")
    assert.equal("0A000", state_of(in_binary, "SELECT pi(), 1"))
    assert(w.session:query "RESET ALL")
  end)
end)
