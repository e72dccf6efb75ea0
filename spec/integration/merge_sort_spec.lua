-- The ordered merge beside PostgreSQL's own ORDER BY, on seeded values of every type that it accepts.
local cursor = require "moonshard.pg.cursor"
local dispatchers = require "moonshard.exec.dispatcher"
local host = require "moonshard.standalone.host"
local merge = require "moonshard.exec.merge_cursor"
local pools = require "moonshard.exec.pools"
local postgres = require "spec.support.postgres"
local result = require "moonshard.pg.result"

local ZONES = { "UTC", "Europe/Amsterdam", "America/St_Johns", "Asia/Kathmandu", "Pacific/Apia" }
local SPECIAL = "NaN,Infinity,-Infinity,0,-0,0.0,1,1.0,1.00,10,100,0.1,0.10,-1,-1.5,-1.50,-10,1e15,1e-5,0.0001"
local MOMENTS = "infinity,-infinity,4713-01-01 BC,0001-12-31 BC,0001-01-01,0005-02-29 BC,9999-12-31,10000-01-01"
local MOMENT = [[timestamp '2000-01-01' + (random() - 0.5) * interval '1 second' * 10 ^ (random() * 14 - 3)
  + (ARRAY[0, 0, -730119, -36500, 2921940, 59])[1 + g % 6] * interval '1 day']]
local WORD = "translate(left(md5(random()::text), g % 4), 'abcde', 'é Z😀ｚ')"

-- The type, an expression for random values, and the edge cases.
local TYPES = {
  { "int2", "(random() - 0.5) * 300", "-32768,32767,0" },
  { "int4", "(random() - 0.5) * 10 ^ (random() * 9)", "-2147483648,2147483647" },
  { "int8", "(random() - 0.5) * 10 ^ (random() * 19)", "-9223372036854775808,9223372036854775807,9223372036854775806" },
  { "oid", "(random() * 4e9)::int8", "0,4294967295" },
  { "numeric", "round(((random() - 0.5) * 10 ^ (random() * 8 - 3))::numeric, g % 6)", SPECIAL .. ",1e400,-1e-400" },
  { "float4", "(random() - 0.5) * 10 ^ (random() * 24 - 12)", SPECIAL .. ",1e-45,3.4e38" },
  { "float8", "(random() - 0.5) * 10 ^ (random() * 40 - 20)", SPECIAL .. ",5e-324,1.7e308,1.0000000000000002" },
  { "bool", "random() < 0.5", "t,f" },
  { "uuid", "md5(random()::text)", "00000000-0000-0000-0000-000000000000" },
  { "time", "round((random() * 10 ^ (random() * 4.9))::numeric, g % 7) * interval '1 second'", "00:00,24:00" },
  { "date", MOMENT, MOMENTS .. ",5874897-12-31" },
  { "timestamp", MOMENT, MOMENTS .. ",294276-12-31 23:59:59.999999" },
  { "timestamptz", MOMENT, MOMENTS .. ",294276-12-31 00:00:00.5,2021-10-31 00:30+00,2021-10-31 01:15+00" },
  { "text", WORD, "a,a ,A", bytewise = true },
  { "varchar", WORD, "a,a ,A", bytewise = true },
  { "name", WORD, "a,a ,A", bytewise = true },
}

describe("an ordered merge", function()
  local server = postgres.shared()
  local database = server:fresh_database()
  local sources = {}
  for i, zone in ipairs(ZONES) do
    sources[i] = server:source(zone, database)
    sources[i].options.options = "-c extra_float_digits=-3 -c TimeZone=" .. zone
  end
  sources[#sources + 1] = server:source("german", database)
  sources[#sources].options.options = "-c DateStyle=German"
  local all = pools.new({ sources = sources }, host)
  local dispatcher = dispatchers.new(all)
  teardown(function() all:close() end)

  local function run(sql, source)
    return dispatcher:run({ { source = source or "UTC", sql = sql } })[1]
  end

  for _, case in ipairs(TYPES) do
    local type = case[1]
    it("orders " .. type .. " as PostgreSQL does", function()
      run("SELECT setseed(0.25)")
      run(([[CREATE TABLE of_%s AS SELECT row_number() OVER (ORDER BY random()) AS id, v FROM (
        SELECT (%s)::%s FROM generate_series(1, 3000) g UNION ALL
        SELECT e::%s FROM unnest('{NULL,%s}'::text[]) e, generate_series(1, 7)) AS made (v)]])
        :format(type, case[2], type, type, case[3]))
      for variant = 0, 3 do
        local key = { column = 2, descending = variant > 1, nulls_first = variant % 2 == 1, bytewise = case.bytewise }
        local order = ("ORDER BY v %s %s NULLS %s, id"):format(
          case.bytewise and 'COLLATE "C"' or "", key.descending and "DESC" or "", key.nulls_first and "FIRST" or "LAST")
        local parts = {}
        for i, zone in ipairs(ZONES) do
          parts[i] = run(("SELECT id, v FROM of_%s WHERE id %% %d = %d %s"):format(type, #ZONES, i - 1, order), zone)
        end
        local merged = result.raw(cursor.project(assert(merge.ordered(parts, { key, { column = 1 } })), 1))
        assert.same(result.raw(run(("SELECT id FROM of_%s %s"):format(type, order))), merged)
      end
    end)
  end

  it("merges empty inputs, many batches and rows larger than a batch", function()
    local sql = "SELECT g, repeat('x', CASE WHEN g %% 9000 = 0 THEN 300000 ELSE 9 END) FROM generate_series(%s) g"
    local parts = { run(sql:format("1, 0")), run(sql:format("1, 30000, 2")), run(sql:format("2, 30000, 2")) }
    assert.same(result.raw(run(sql:format("1, 30000"))), result.raw(assert(merge.ordered(parts, { { column = 1 } }))))
  end)

  it("declines, having read nothing, what it cannot compare", function()
    for _, case in ipairs {
      { "'a'::text" }, { "'a'::char(2)", bytewise = true }, { "interval '1 day'" }, { "ARRAY[1]" },
      { "timetz '1:00+02'" }, { "date '2020-01-02'", source = "german" },
    } do
      local parts = { run("SELECT " .. case[1]), run("SELECT " .. case[1], case.source) }
      assert.is_nil(merge.ordered(parts, { { column = 1, bytewise = case.bytewise } }), case[1])
      assert.equal(2, #result.raw(cursor.concat(parts)).rows)
    end
  end)

  it("declines text that the server stores in another order of bytes", function()
    run("CREATE DATABASE merge_koi8 ENCODING KOI8R LOCALE 'C' LOCALE_PROVIDER libc TEMPLATE template0")
    local parts = { run("SELECT 'я'"), postgres.run(server:source("koi8", "merge_koi8"), "SELECT 'ю'") }
    assert.is_nil(merge.ordered(parts, { { column = 1, bytewise = true } }))
  end)

  it("passes on whether the text is exact", function()
    for source, exact in pairs { UTC = true, german = false } do
      local merged = assert(merge.ordered({ run("SELECT 1, 2"), run("SELECT 1, 2", source) }, { { column = 1 } }))
      assert.equal(exact, cursor.project(cursor.slice(cursor.concat { run("SELECT 1, 2"), merged }, 1), 1).exact_text)
    end
  end)

  it("is sliced and projected as by OFFSET, LIMIT and a shorter list", function()
    local sql = "SELECT %s FROM generate_series(1, 9000) g OFFSET %d LIMIT %s"
    for _, case in ipairs { { 0, 0 }, { 0, 1 }, { 5, 7000 }, { 8999 }, { 9000, 1 }, { 4000, 2 ^ 53 } } do
      for kept, list in pairs { [0] = "", "g", "g, nullif(g % 2, 0)" } do
        local whole = run(sql:format("g, nullif(g % 2, 0), 'x'", 0, "ALL"))
        assert.same(result.raw(run(sql:format(list, case[1], case[2] or "ALL"))),
          result.raw(cursor.project(cursor.slice(whole, case[1], case[2]), kept)))
      end
    end
  end)
end)
