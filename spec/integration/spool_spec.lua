local cursor = require "moonshard.pg.cursor"
local finish = require "moonshard.exec.spool.query"
local holding = require "spec.support.holding"
local null = require "moonshard.util.null"
local postgres = require "spec.support.postgres"
local result = require "moonshard.pg.result"
local spool = require "moonshard.exec.spool"

local failure_of = postgres.failure_of

describe("held rows", function()
  local bench

  local function over(rows, query)
    local function render(queries) return holding.unit("a", query or "SELECT * FROM (?) AS t", queries) end
    return result.raw(finish.run(bench.dispatcher, { { spool = rows } }, render, { source = "a" }))
  end

  local function reads_back(sql, query, options)
    local direct = bench:query((query or "SELECT * FROM (?) AS t"):gsub("%?", function() return sql end))
    local again = over(bench:hold(sql, options), query)
    assert.same(direct.rows, again.rows, sql)
    for i, column in ipairs(direct.columns) do
      assert.same({ column.name, column.type }, { again.columns[i].name, again.columns[i].type }, sql)
    end
  end

  setup(function()
    bench = holding.open()
    for _, sql in ipairs {
      "CREATE SCHEMA hidden", [[CREATE TYPE hidden."Mood" AS ENUM ('sad', 'ok')]],
      "CREATE TYPE pair AS (n int, f float8, s text)", [[CREATE DOMAIN code AS text COLLATE "C"]],
      "CREATE TYPE odd AS ENUM ('x', 'y')", "CREATE FUNCTION to_odd(text) RETURNS odd RETURN 'x'::odd",
      "CREATE CAST (text AS odd) WITH FUNCTION to_odd", [[CREATE COLLATION hidden.bytes FROM "C"]],
      "CREATE TABLE words (plain text, bytes text COLLATE hidden.bytes, code code, name name)",
      "INSERT INTO words SELECT w, w, w, w FROM unnest('{a,B,c,D}'::text[]) AS w",
    } do bench:query(sql) end
  end)

  teardown(function() bench:close() end)

  it("keep any text", function()
    reads_back [[SELECT * FROM (VALUES ('', 1), (NULL, 2), ('NULL', NULL), (' a"b\c,{}', 4), (E'é\n', 5)) v("A b", n)]]
    reads_back "SELECT repeat('\"', n % 300) AS s, n FROM generate_series(1, 5000) AS n"
  end)

  it("keep every kind of type", function()
    for value in ([[
      'a'::char(4) | 'ab'::varchar(3) | B'0101' | B'01'::varbit | '\310'::"char" | ''::"char" | 'x'::name | 1.50
      'pg_class'::regclass | 0::regclass | 7::regclass | 'a<b/>'::xml | 12.5::money | '\x00ff'::bytea | 0.1::real
      '[2:3][1:1]={{1},{NULL}}'::int[] | ARRAY['a '::char(3)] | ARRAY[B'01'] | 'ok'::hidden."Mood" | 'y'::odd
      ARRAY['y'::odd] | int4range(1, 5) | '{[1,2)}'::int4multirange | (1, 0.1, 'a"')::pair | (NULL, NULL, NULL)::pair
      ARRAY['a'::code] | '{"b": 1,  "b": 2}'::json | '1 mon -2 days'::interval | '-0'::float8 | '1 2'::int2vector
      '2020-01-01 10:00:00.123456+02'::timestamptz | pg_sleep(0) | 'a:1'::tsvector | point(1, 2) | NULL::regclass
    ]]):gmatch "[^|\n]+" do
      if value:find "%S" then reads_back("SELECT " .. value .. " AS v") end
    end
  end)

  it("may have no rows, no columns or 1,600", function()
    reads_back "SELECT 1 AS n WHERE false"
    reads_back("SELECT FROM generate_series(1, 3)", "SELECT count(*) FROM (?) AS t")
    reads_back("SELECT WHERE false", "SELECT count(*) FROM (?) AS t")
    reads_back("SELECT " .. ("'a'::text, 1, "):rep(799) .. "2, 3", nil, { collations = true })
  end)

  it("keep their collations", function()
    for _, column in ipairs { "plain", "bytes", "code", "name", 'name COLLATE "default"', "ARRAY[bytes]" } do
      reads_back(("SELECT 1 AS n, %s AS w FROM words"):format(column), "SELECT w FROM (?) AS t ORDER BY w",
        { collations = true })
    end
    reads_back("SELECT name AS w FROM words", "SELECT w FROM (?) AS t ORDER BY w")
  end)

  it("ask about their columns once for each plan, and read no rows to do so", function()
    bench:query "CREATE SEQUENCE reads"
    local sql, options = "SELECT nextval('reads'), bytes FROM words; -- end", { collations = true, memo = {} }
    local rows = bench:hold(sql, options)
    assert.same({ "moonshard_rows.c1::bigint", "moonshard_rows.c2::text COLLATE hidden.bytes" }, rows.typed)
    assert.same({ "bigint", "text" }, rows.type_sql)
    assert.same({ { "4" } }, bench:query("SELECT last_value FROM reads").rows)
    assert.equal(rows.typed, bench:hold(sql, options).typed)
    assert.same({ "integer" }, bench:hold("SELECT 1", options).type_sql)
  end)

  it("refuse a type that cannot be read back only when it is cast", function()
    for _, value in ipairs { "ROW(1, 2)", "ARRAY[ROW(1)]", "(SELECT ev_action FROM pg_rewrite LIMIT 1)" } do
      local rows = bench:hold("SELECT 1, " .. value .. " AS odd", { collations = true })
      assert.equal("moonshard_rows.c1::integer", rows.typed[1])
      local failure = failure_of(rows.select, rows)
      assert.equal("0A000", failure.sqlstate)
      assert.matches('column "odd"', failure.message)
    end
  end)

  it("refuse to cast text that may have lost information", function()
    local sql = "SELECT current_date, localtimestamp, 1::real, ARRAY[now()], tstzmultirange(), NULL::pair, NULL::circle"
    local inexact = bench.dispatcher:run({ { source = "a", sql = sql } })[1]
    inexact.exact_text = false
    local typed = spool.collect(inexact, bench:options(sql)).typed
    assert.same({ "moonshard_rows.c1::date", "moonshard_rows.c2::timestamp without time zone" }, typed)
    local floats = "extra_float_digits"
    for i, setting in ipairs { floats, "DateStyle", "DateStyle", floats, floats } do
      local failure = failure_of(function() return typed[i + 2] end)
      assert.equal("0A000", failure.sqlstate)
      assert.matches(setting, failure.message)
    end
  end)

  it("count against one allowance for the statement", function()
    local limits = { rows = 10, bytes = 1000, held_bytes = 1000 }
    local sql, options = "SELECT generate_series(1, 5)", { spent = {}, limits = limits }
    assert.equal(5, bench:hold(sql, options).count)
    assert.equal(5, bench:hold(sql, options).count)
    local failure = failure_of(bench.hold, bench, "SELECT 1", options)
    assert.equal("54000", failure.sqlstate)
    assert.matches("more than 10 rows.*t_test.*max%-gather%-rows", failure.message)
  end)

  it("stop reading at a bound, and close the cursor", function()
    local columns = { { name = "s", type = 25 } }
    local batch, reads, closed = cursor.of(columns, { { ("x"):rep(100) }, { null } }):next(), 0, false
    local endless = { columns = columns, close = function() closed = true end }
    function endless.next()
      reads = reads + 1
      return batch
    end
    local limits = { rows = 100, bytes = 300, held_bytes = 300 }
    local failure = failure_of(spool.collect, endless, bench:options("", { limits = limits }))
    assert.matches("max%-gather%-bytes", failure.message)
    assert.same({ 3, true }, { reads, closed })
  end)

  it("reject a malformed row", function()
    local rows = cursor.of({ { name = "s", type = 25 } }, { { "abc" } })
    rows[1].bytes = rows[1].bytes:sub(1, -2)
    assert.equal("08P01", failure_of(spool.collect, rows, bench:options("")).sqlstate)
  end)
end)
