local moonshard = require "moonshard"
local world = require "spec.support.world"

local null, json = moonshard.null, moonshard.json

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://127.0.0.1:1/ds_0"}
  ds_1: {url: "postgresql://127.0.0.1:1/ds_1"}
rules:
- !SHARDING
  autoTables:
    thing: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: halves}}}
    person: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: halves}}}
  shardingAlgorithms:
    halves: {type: MOD, props: {sharding-count: 2}}
- !ENCRYPT
  tables:
    person: {columns: {mail: {cipher: {name: mail_c, encryptorName: aes}}}}
  encryptors:
    aes: {type: AES, props: {aes-key-value: secret}}
- !MASK
  tables:
    person: {columns: {card: {maskAlgorithm: ends}}}
  maskAlgorithms:
    ends: {type: KEEP_FIRST_N_LAST_M, props: {first-n: 1, last-m: 1, replace-char: "*"}}
]]

describe("decoded values", function()
  local w

  local function value_of(expression, ...)
    return assert(w.session:query("SELECT " .. expression .. " AS v", ...))[1].v
  end

  local function streamed(session, sql)
    local rows = {}
    for row in session:rows(sql) do rows[#rows + 1] = row end
    return rows
  end

  lazy_setup(function()
    w = world.new { rules = RULES, engine = { decode = true }, setup = {
      "CREATE TYPE mood AS ENUM ('sad', 'glad')",
      "CREATE DOMAIN score AS int",
      "CREATE TABLE thing (id int, doc jsonb, tags text[], data bytea, mood mood, moods mood[], scores score[])",
      [[INSERT INTO thing VALUES (1, '{"a": [1]}', '{x,NULL}', '\x00ff', 'sad', '{glad}', '{7}'),
        (2, '[]', '{}', '', 'glad', '{sad,NULL}', NULL)]],
      "CREATE TABLE person (id int, mail text, card jsonb, doc jsonb)",
      "INSERT INTO person VALUES (1, 'a@x.org', '[12]', '[3]')",
    } }
  end)
  lazy_teardown(function() w:close() end)

  local THINGS = {
    { id = 1, doc = { a = { 1 } }, tags = { "x", null }, data = "\0\255", mood = "sad", moods = { "glad" },
      scores = { 7 } },
    { id = 2, doc = {}, tags = {}, data = "", mood = "glad", moods = { "sad", null }, scores = null },
  }

  it("are the same from a point read, a merge, a stream and a write", function()
    for _ = 1, 3 do
      for id = 1, 2 do assert.same({ THINGS[id] }, w.engine:query("SELECT * FROM thing WHERE id = $1", id)) end
    end
    for _, sql in ipairs {
      "SELECT * FROM thing ORDER BY id", "SELECT DISTINCT * FROM thing ORDER BY id",
      "SELECT a.* FROM thing a JOIN thing b ON a.mood <> b.mood ORDER BY a.id",
    } do
      assert.same(THINGS, w.engine:query(sql))
      assert.same(THINGS, streamed(w.session, sql))
    end
    assert.same(THINGS[2], w.engine:query("UPDATE thing SET tags = tags WHERE id = 2 RETURNING *")[1])
    local many = assert(w.engine:query "SELECT ARRAY[i] AS v FROM generate_series(1, 5000) i")
    for i, row in ipairs(many) do assert.equal(i, row.v[1]) end
  end)

  it("have array elements of their own type", function()
    for expression, expected in pairs {
      ["'{{1,2},{NULL,-4}}'::int[]"] = { { 1, 2 }, { null, -4 } },
      ["'[0:1]={7,8}'::int2[]"] = { 7, 8 },
      ["'{1,9007199254740993}'::int8[]"] = { 1, "9007199254740993" },
      ["'{1.50}'::numeric[]"] = { "1.50" },
      ["'{t,f,NULL}'::bool[]"] = { true, false, null },
      ["'{0.5,-inf}'::float8[]"] = { 0.5, -math.huge },
      [ [[ARRAY['NULL', NULL, '', 'a"b\c', '{x, y}', '7', 'é'] ]] ] =
        { "NULL", null, "", 'a"b\\c', "{x, y}", "7", "é" },
      ["ARRAY[box '(1,1),(0,0)', box '(2,2),(0,0)']"] = { "(1,1),(0,0)", "(2,2),(0,0)" },
      [ [=[ARRAY['{"a": "\""}', '[[1]]', 'false', NULL]::jsonb[] ]=] ] = { { a = '"' }, { { 1 } }, false, null },
      ["ARRAY['\\x00'::bytea]"] = { "\0" },
    } do
      assert.same(expected, value_of(expression), expression)
    end
    assert.same({ { a = "x" } }, w.session:query "SELECT ARRAY[1] a, 'x' a")
  end)

  it("follow each session's options", function()
    local sql = "SELECT '[1]'::json j, '{1}'::int8[] a"
    assert.same({ { j = "[1]", a = "{1}" } }, w.engine:session({ decode = false }):query(sql))
    assert.same({ { j = { 1 }, a = { "1" } } }, w.engine:session({ bigint_as_string = true }):query(sql))
    assert.error_matches(function() w.engine:session { decod = true } end, 'no option "decod"')
    local session = w.engine:session()
    assert(session:query "SET bytea_output = escape")
    assert.same({ { b = "a\0\\\255" } }, session:query [[SELECT '\x61005cff'::bytea b]])
    session:close()
  end)

  it("leave decrypted and masked columns as text", function()
    assert.same({ { id = 1, mail = "a@x.org", card = "[**]", doc = { 3 } } }, w.engine:query "SELECT * FROM person")
  end)

  it("use a decoder by the name of its type, whatever its OID on each source", function()
    local oid = "SELECT 'mood'::regtype::oid"
    assert.not_same(w:on("ds_0", oid).rows, w:on("ds_1", oid).rows)
    w.engine:set_decoder("public.mood", string.upper)
    finally(function() w.engine:set_decoder("public.mood", nil) end)
    for _ = 1, 3 do
      assert.same({ { mood = "SAD" } }, w.engine:query("SELECT mood FROM thing WHERE id = $1", 1))
      assert.same({ { moods = { "SAD", null } } }, w.engine:query("SELECT moods FROM thing WHERE id = $1", 2))
    end
    local session = w.engine:session { decoders = { score = function(text) return text .. "!" end } }
    session:set_decoder("integer", function(text) return "#" .. text end)
    assert.same({ { id = "#1", mood = "SAD", scores = { "7!" } }, { id = "#2", mood = "GLAD", scores = null } },
      streamed(session, "SELECT id, mood, scores FROM thing ORDER BY id"))
    assert.equal(1, value_of "1")
  end)

  it("refuse a decoder for a misspelt built-in type, but not for another type's name", function()
    local session = w.engine:session()
    for name, meant in pairs { numerc = "numeric", JSONB = "jsonb", ["varchar(10)"] = "varchar" } do
      assert.error_matches(function() session:set_decoder(name, tonumber) end, 'write "' .. meant .. '"')
    end
    for _, name in ipairs { "citext", "vector", "public.rate", "pg_catalog.int8" } do
      session:set_decoder(name, tonumber)
    end
    session:close()
  end)

  it("fail for a decoder whose name just misses a type of the result, unless another type has that name", function()
    for _, name in ipairs { "mod", "Mood", "pubic.mood" } do
      w.engine:set_decoder(name, string.upper)
      for _, column in ipairs { "mood", "mood", "moods" } do
        local _, message, sqlstate = w.engine:query(("SELECT %s FROM thing WHERE id = $1"):format(column), 1)
        assert.same("42704", sqlstate)
        assert.matches(('"%s", which does not exist; did you mean "public.mood"?'):format(name), message, 1, true)
      end
      w.engine:set_decoder(name, nil)
    end
    local session = w.engine:session { decoders = { moon = string.upper, later = string.upper } }
    assert(session:query "BEGIN; CREATE TYPE moon AS ENUM ('full')")
    assert.same({ { mood = "sad" } }, session:query "SELECT mood FROM thing WHERE id = 1")
    session:close()
  end)

  it("know a type that the transaction made, even while a large result streams", function()
    local session = w.engine:session { decoders = { size = string.upper } }
    assert(session:query "BEGIN; CREATE TYPE size AS ENUM ('big')")
    local rows = streamed(session, "SELECT 'big'::size AS v FROM generate_series(1, 30000)")
    assert.same({ 30000, { v = "BIG" } }, { #rows, rows[30000] })
    session:close()
  end)

  it("fail the statement when a decoder raises", function()
    w.engine:set_decoder("bytea", function() error "no good" end)
    finally(function() w.engine:set_decoder("bytea", nil) end)
    for _ = 1, 3 do
      local _, message, sqlstate = w.engine:query("SELECT data FROM thing WHERE id = $1", 1)
      assert.matches("the decoder of bytea failed: .*values_spec.lua:%d+: no good", message)
      assert.equal("38000", sqlstate)
    end
    local ok, failure = pcall(streamed, w.session, "SELECT data FROM thing, generate_series(1, 30000)")
    assert.same({ false, "38000" }, { ok, failure.sqlstate })
    assert.is_false(w.session.dispatcher:is_streaming())
  end)

  it("go back unchanged as parameters", function()
    for _, literal in ipairs {
      [['{"a": [], "b": {}, "n": [12345678901234567890, 0.1234567890123456789, 1e400, 0.1], "s": "\n"}'::jsonb]],
      "'[]'::jsonb", "'{}'::jsonb", "'123456789012345678'::jsonb", [[ARRAY['[1]', '{"a": "\""}']::jsonb[] ]],
      "'{}'::int[]", "'{{1},{NULL}}'::int[]", "ARRAY['\\x005c'::bytea]",
    } do
      assert.is_true(value_of(literal .. " = $1", value_of(literal)), literal)
    end
    assert.equal("\0\\x\255", value_of("$1::bytea", moonshard.bytes "\0\\x\255"))
    assert.same({ a = { "x" } }, value_of("$1::jsonb", json { a = { "x" } }))
    assert.equal(0, value_of("cardinality($1::int[])", moonshard.array()))
    local ids = moonshard.array(moonshard.from_json "[2]")
    assert.same({ { id = 2 } }, w.engine:query("SELECT id FROM thing WHERE id = ANY ($1)", ids))
  end)

  it("give the JSON that PostgreSQL gives", function()
    local sql = [[SELECT *, 'NaN'::float8 nan, 0.1::float8 + 0.2 sum, ARRAY[data] datas FROM thing ORDER BY id]]
    local check = ("SELECT jsonb_agg(t) = $1 FROM (%s) t"):format(sql)
    assert.equal("t", w:reference(check, { json(w.engine:query(sql)) }).rows[1][1])
    assert.equal("t", w:reference(check, { json(streamed(w.session, sql)) }).rows[1][1])
  end)

  it("give JSON for every kind of result", function()
    for sql, expected in pairs {
      ["SELECT id FROM thing WHERE false"] = "[]",
      ["SELECT FROM thing"] = "[{},{}]",
      ["SELECT 1; SELECT NULL AS v"] = '[{"v":null}]',
      ["SELECT 9007199254740993 AS v"] = '[{"v":"9007199254740993"}]',
      ["SELECT 1.10 AS v"] = '[{"v":"1.10"}]',
      ["UPDATE thing SET tags = tags WHERE id = 1 RETURNING id"] = '[{"id":1}]',
      ["UPDATE thing SET tags = tags WHERE id = 3 RETURNING id"] = "[]",
      ["UPDATE thing SET tags = tags"] = '{"affected_rows":2}',
    } do
      assert.equal(expected, json(assert(w.engine:query(sql))), sql)
    end
  end)
end)
