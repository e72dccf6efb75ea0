local cursor = require "moonshard.pg.cursor"
local null = require "moonshard.util.null"
local postgres = require "spec.support.postgres"
local result = require "moonshard.pg.result"

describe("results", function()
  local function keyed(sql, options)
    return result.keyed(postgres.run(postgres.shared():source("ds", "postgres"), sql), options)
  end

  it("decode by type and lose no digit", function()
    assert.same({ { t = true, f = false, s = -2, i = 7, r = 1.5, d = -math.huge, n = "1.50", z = null, j = "{}" } },
      keyed [[SELECT true t, false f, -2::int2 s, 7 i, 1.5::real r, '-inf'::float8 d, 1.50 n, NULL z, '{}'::json j]])
    assert.same({ { b = 99999999999999 }, { b = -99999999999999 }, { b = "100000000000000" } },
      keyed "SELECT unnest(ARRAY[99999999999999, -99999999999999, 100000000000000]) b")
    assert.same({ { b = "1", i = 1 } }, keyed("SELECT 1::int8 b, 1 i", { bigint_as_string = true }))
    local nan = keyed("SELECT 'NaN'::float8 x")[1].x
    assert.is_true(nan ~= nan)
  end)

  it("decode alike however many rows there are, whatever the columns are called", function()
    local sql = [[SELECT 1 a, -2 a, 0::int8 "end", NULL::int "\""] =", 100000000000000 "é
      ", false f, 0.5::real r FROM generate_series(1, %d)]]
    for _, options in ipairs { {}, { bigint_as_string = true } } do
      assert.same(keyed(sql:format(1), options)[1], keyed(sql:format(5000), options)[5000])
    end
  end)

  it("have affected_rows only for writes", function()
    assert.same({ {}, {} }, keyed "SELECT FROM generate_series(1, 2)")
    assert.same({}, keyed "CREATE TEMP TABLE t ()")
    local returning = cursor.of({ { name = "id", type = 23 } }, { { "1" } }, 1)
    assert.same({ { id = 1 }, affected_rows = 1 }, result.keyed(returning))
  end)

  it("can be made from text", function()
    local columns, rows = { { name = "a", type = 25 }, { name = "b", type = 23 } }, { { "", null }, { "x\0y", "2" } }
    assert.same({ columns = columns, rows = rows, count = 2 }, result.raw(cursor.of(columns, rows)))
    assert.same({ columns = {}, rows = {}, count = 0 }, result.raw(cursor.empty("UPDATE 0")))
  end)

  it("end when closed", function()
    local columns = { { name = "a", type = 25 } }
    local whole = cursor.concat { cursor.of(columns, { { "1" } }), cursor.of(columns, { { "2" } }) }
    assert.equal(1, whole:next().count)
    whole:close()
    whole:close()
    assert.is_nil(whole:next())
  end)

  it("are not joined when the shards' columns differ", function()
    local a, b = { name = "a", type = 23 }, { name = "b", type = 23 }
    for _, other in ipairs { { a }, { b, a }, { a, { name = "b", type = 25 } } } do
      local parts = { cursor.of({ a, b }, {}), cursor.of(other, {}) }
      assert.equal("0A000", postgres.failure_of(cursor.concat, parts).sqlstate)
    end
  end)
end)
