local TEXTS = require "spec.support.odd_texts"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://127.0.0.1:1/a"}
  ds_1: {url: "postgresql://127.0.0.1:1/b"}
rules:
- !SHARDING
  tables:
    inlined:
      actualDataNodes: ds_0.inlined_${0..2}
      tableStrategy: {hint: {shardingAlgorithmName: inlined}}
    measured:
      actualDataNodes: ds_0.measured_${0..1}
      tableStrategy: {hint: {shardingAlgorithmName: measured}}
    t:
      actualDataNodes: ds_${0..1}.t
      databaseStrategy: {standard: {shardingColumn: n, shardingAlgorithmName: mod}}
  shardingAlgorithms:
    mod: {type: MOD, props: {sharding-count: 2}}
    inlined: {type: HINT_INLINE, props: {algorithm-expression: "inlined_${value}"}}
    measured: {type: LUA, props: {source: "return function(value) return #tostring(value) % 2 end"}}
props: {slow-statement-milliseconds: 0}
]]

-- Each of these is one value in either kind of comment.
local IN_COMMENTS = { "'", '"', "\\", "$1", "$$", "%s%1", "'); DROP TABLE t; --", "${1 + 1}", "0 UNION SELECT 1", "é;" }

describe("a hint", function()
  local w, logged = nil, {}

  local function refused(sql)
    assert.equal("0A000", select(3, w.session:raw(sql)), sql)
  end

  local function unit_sql(sql)
    local units = assert(w.session:plan(sql)).units
    assert.equal(1, #units)
    return units[1].sql
  end

  setup(function()
    w = world.new {
      rules = RULES, engine = { log = function(line) logged[#logged + 1] = line end },
      setup = {
        "CREATE TABLE inlined (n int)", "CREATE TABLE measured (n int)", "CREATE TABLE t (n int, v text)",
        "INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'a'), (4, NULL)",
      },
    }
  end)
  after_each(function() w.session:hint(nil) end)
  teardown(function() w:close() end)

  it("of a session chooses among the nodes, and reaches no SQL", function()
    for _, text in ipairs { "a\0", "\255", unpack(TEXTS) } do
      for _, hint in ipairs { { table = text }, { table = { text } }, { tables = { measured = { table = text } } } } do
        w.session:hint(hint)
        assert.equal("SELECT 1 FROM measured_" .. #text % 2, unit_sql "SELECT 1 FROM measured")
      end
    end
  end)

  it("of a session is no part of a table's name, and no expression", function()
    w.session:hint { table = "2" }
    assert.equal("SELECT 1 FROM inlined_2", unit_sql "SELECT 1 FROM inlined")
    for _, text in ipairs { "0 --", "0, t", "0\0", unpack(TEXTS) } do
      if text ~= "1" then
        w.session:hint { table = text }
        refused "SELECT 1 FROM inlined"
        refused "INSERT INTO inlined VALUES (1)"
      end
    end
  end)

  it("of a session names only the sources and tables of the rules", function()
    for _, text in ipairs(TEXTS) do
      assert.error_matches(function() w.session:hint { source = text } end, "there is no data source")
      assert.error_matches(function() w.session:hint { tables = { [text] = {} } } end, "no rule names a table")
    end
  end)

  for _, form in ipairs { "/* SHARDINGSPHERE_HINT: %s */ %s", "%s -- SHARDINGSPHERE_HINT: %s" } do
    local function hinted(pair, sql)
      if form:find "^/" then return form:format(pair, sql) end
      return form:format(sql, pair)
    end

    it("stays in its comment in every tier: " .. form, function()
      for _, text in ipairs(IN_COMMENTS) do
        local pair = "SHARDING_TABLE_VALUE=" .. text
        local point = "SELECT 1 FROM measured"
        assert.equal(hinted(pair, point .. "_" .. #text % 2), unit_sql(hinted(pair, point)))
        for _, sql in ipairs {
          "SELECT v FROM t WHERE n > $1 ORDER BY v LIMIT 3",
          "SELECT v, count(*) FROM t WHERE n > $1 GROUP BY v",
          "SELECT a.n, b.v FROM t a JOIN t b ON b.n = a.n + $1",
          "UPDATE t SET v = v WHERE n > $1",
          "INSERT INTO t SELECT n + $1, v FROM t WHERE n < 0",
        } do
          assert(w:same(hinted(pair, sql), { 1 }))
        end
      end
    end)

    it("is refused where it names nothing: " .. form, function()
      for _, text in ipairs(IN_COMMENTS) do
        for _, pair in ipairs {
          "SHARDING_TABLE_VALUE=" .. text, "DATA_SOURCE_NAME=" .. text, "WRITE_ROUTE_ONLY=" .. text, text .. "=1",
          text .. ".SHARDING_TABLE_VALUE=1", text,
        } do
          refused(hinted(pair, "SELECT 1 FROM inlined"))
        end
      end
    end)
  end

  it("may hold millions of spaces", function()
    local spaces = (" "):rep(1e6)
    refused(("/* SHARDINGSPHERE_HINT: k=%sa%s= */ SELECT 1"):format(spaces, spaces))
  end)

  it("is not read from a string, a name or a parameter", function()
    local hint = "/* SHARDINGSPHERE_HINT: DATA_SOURCE_NAME=ds_1 */"
    for _, form in ipairs { "'%s'", "E'\\'%s'", "$x$%s$x$", "'a'\n'%s'", '1 AS "%s"' } do
      assert.equal(4, #assert(w:same("SELECT n, " .. form:format(hint) .. " FROM t")).rows)
    end
    assert.equal(4, #assert(w:same("SELECT n, $1::text FROM t", { hint })).rows)
  end)

  it("reaches neither the metrics nor the log", function()
    w.session:hint { table = "tell-tale\n" }
    refused "SELECT 1 FROM inlined"
    refused "/* SHARDINGSPHERE_HINT: DATA_SOURCE_NAME=tell-tale */ SELECT 1 FROM t"
    assert.is_true(#logged > 0)
    assert.not_matches("tell-tale", w.engine:metrics() .. table.concat(logged), 1, true)
  end)
end)
