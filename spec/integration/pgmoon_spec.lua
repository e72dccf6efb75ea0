-- The client with pgmoon's interface. spec/nginx/contract_spec.lua runs it inside nginx too.
local arrays = require "moonshard.pgmoon.arrays"
local cjson = require "cjson"
local hstore = require "moonshard.pgmoon.hstore"
local json = require "moonshard.pgmoon.json"
local pgmoon = require "moonshard.pgmoon"
local world = require "spec.support.world"

local PostgresArray = arrays.PostgresArray
local LONG = "9007199254740993"

describe("the pgmoon client", function()
  local w, pg

  local function one(expression, ...)
    return assert(pg:query("SELECT " .. expression .. " AS v", ...))[1].v
  end

  setup(function() w = world.new() end)
  teardown(function() w:close() end)
  before_each(function()
    pg = pgmoon.new { engine = w.engine, host = "unused" }
    assert(pg:connect())
    assert(pg:query "DELETE FROM customer; INSERT INTO customer (id, name) VALUES (1, 'a'), (2, NULL)")
  end)
  after_each(function() pg:disconnect() end)

  it("gives rows, a count of rows, or true", function()
    assert.same({ { { id = 1, name = "a" }, { id = 2 } }, 1 }, { pg:query "SELECT id, name FROM customer ORDER BY 1" })
    assert.same({}, (pg:query "SELECT id FROM customer WHERE id = 3"))
    assert.same({ {}, {} }, (pg:query "SELECT FROM customer"))
    assert.same({ affected_rows = 2 }, (pg:query "UPDATE customer SET town = 'x'"))
    assert.same({ { id = 2 }, affected_rows = 1 }, (pg:query "DELETE FROM customer WHERE id = 2 RETURNING id"))
    assert.same({}, (pg:query "DELETE FROM customer WHERE id = 2 RETURNING id"))
    assert.same({ true, 1 }, { pg:query "SET TIME ZONE 'UTC'" })
    assert.same({ nil, 0 }, { pg:query " -- nothing" })
  end)

  it("runs several statements as one transaction, and gives what ran before a failure", function()
    assert.same({ { { affected_rows = 1 }, { { n = 3 } } }, 2 },
      { pg:query "INSERT INTO customer VALUES (3); SELECT count(*) AS n FROM customer;" })
    assert.same({ nil, 'ERROR: column "nope" does not exist (30)', { affected_rows = 3 }, 1 },
      { pg:query "DELETE FROM customer; SELECT nope FROM customer" })
    assert.equal("42703", pg.sqlstate)
    assert.equal(3, one "(SELECT count(*) FROM customer)")
    assert.matches("multiple commands", select(2, pg:query("SELECT $1; SELECT 2", 1)))
  end)

  it("words failures and notices as pgmoon does", function()
    assert.equal('ERROR: duplicate key value violates unique constraint "customer_pkey"\nKey (id)=(1) already exists.',
      select(2, pg:query "INSERT INTO customer VALUES (1)"))
    assert.equal('ERROR: relation "nope" does not exist (15)', select(2, pg:query 'SELECT * FROM "nope"'))
    assert.equal('ERROR: relation "nope" does not exist', select(2, pg:query "TRUNCATE nope"))
    assert.same({ true, 1, nil, { 'NOTICE: table "nope" does not exist, skipping' } },
      { pg:query "DROP TABLE IF EXISTS nope" })
    assert.is_nil(select(4, pg:query "SELECT 1"))
  end)

  it("reads a bigint or numeric as a number only if that prints all its digits", function()
    for text, expected in pairs {
      ["12.50"] = 12.5, ["1.5000000000000000"] = 1.5, ["-99999999999999"] = -99999999999999,
      ["0.00000000000000000"] = 0,
      ["0.000000000000000025"] = 2.5e-17, ["100000000000000"] = "100000000000000", [LONG] = LONG,
      ["1234567890123.45"] = "1234567890123.45", ["1e-400"] = "0." .. ("0"):rep(399) .. "1",
    } do
      assert.equal(expected, one(text .. "::numeric"))
      assert.same({ expected }, one("ARRAY[" .. text .. "::numeric]"))
    end
    assert.equal(LONG, one(LONG .. "::bigint"))
    assert.same({ id = LONG, n = 1.5 }, one("json_build_object('id', " .. LONG .. ", 'n', 1.5)"))
    assert.same({ 0.1 + 0.2 }, one "ARRAY[0.1::float8 + 0.2]")
  end)

  it("finds a row again by a long key, however that is passed", function()
    assert(pg:query("INSERT INTO customer VALUES ($1), (9007199254740992), (123456789012345)", LONG))
    local function found(condition, ...) return pg:query("SELECT id FROM customer WHERE " .. condition, ...) end
    for _, key in ipairs { LONG, 9007199254740993LL } do
      assert.same({ { id = LONG } }, (found("id = $1", key)))
      assert.same({ { id = LONG } }, (found("id = " .. pg:escape_literal(key))))
      assert.same({ { id = LONG } }, (found("id = ANY($1)", PostgresArray { key, 7 })))
      assert.same({ { id = LONG } }, (found("id = ANY(" .. arrays.encode_array { key, 7 } .. ")")))
    end
    assert.same({ { id = "123456789012345" } }, (found("id = $1", 123456789012345)))
    assert.same({ { id = "123456789012345" } }, (found("id = " .. pg:escape_literal(123456789012345))))
    -- This has become ...992, which is another row's key.
    assert.matches("may have lost digits", select(2, found("id = $1", tonumber(LONG))))
    assert.matches("may have lost digits", select(2, found("id = " .. pg:escape_literal(tonumber(LONG)))))
  end)

  it("declares parameters' types as pgmoon does, and routes by them", function()
    assert.equal(3.5, one("$1 / 2", 7))
    assert.equal('"7"', one("to_json($1)::text", "7"))
    assert.equal(true, one("$1::int IS NULL AND $2::int IS NULL AND $3", nil, pg.NULL, true, "unused"))
    local point = setmetatable({}, { pgmoon_serialize = function() return 600, "(1,2)" end })
    assert.equal("point", one("pg_typeof($1)", point))
    assert.matches("^pgmoon: param 1: table does not", select(2, pg:query("SELECT $1", {})))
    assert(pg:query("INSERT INTO customer (id, name) VALUES ($1, $2)", 5, "e"))
    assert.same({ { "e" } }, w:on("ds_1", "SELECT name FROM customer_1 WHERE id = 5").rows)
  end)

  it("leaves NULL out of rows unless told otherwise, and keeps it in arrays", function()
    assert.equal(pg.NULL, one("ARRAY[[NULL, 'NULL']]")[1][1])
    assert.equal("NULL", one("ARRAY[[NULL, 'NULL']]")[1][2])
    pg.convert_null = true
    assert.equal(pg.NULL, one "NULL::int")
    pg.NULL = cjson.null
    assert.equal(cjson.null, one "NULL::jsonb")
    assert.equal("NULL", pg:escape_literal(cjson.null))
  end)

  it("keeps odd text whole in literals, names, arrays, JSON and bytea", function()
    local text = [[a'b"c\d, {é} \' NULL $1]]
    local list = { text, pg.NULL, "" }
    assert.same({ { [text] = text } },
      (pg:query("SELECT " .. pg:escape_literal(text) .. " AS " .. pg:escape_identifier(text))))
    assert.same(list, one(arrays.encode_array(list)))
    assert.same(list, one("$1", PostgresArray(list)))
    local document = { text = text, list = { 1, cjson.null, 0.1 + 0.2 } }
    assert.same(document, one(json.encode_json(document) .. "::jsonb"))
    assert.equal("'[{},123456789012345]'", json.encode_json { {}, 123456789012345 })
    assert.equal("\0\255\\'", one(pg:encode_bytea "\0\255\\'" .. "::bytea"))
    assert.equal(math.huge, one(pg:escape_literal(math.huge) .. "::float8"))
    assert.has_error(function() pg:escape_literal {} end, "a table cannot be written as an SQL literal")
  end)

  it("applies a deserializer to one client, and to a user's type on every source", function()
    assert.has_error(function() pg:setup_hstore() end, "there is no type hstore: run CREATE EXTENSION hstore")
    assert(pg:query "CREATE EXTENSION hstore")
    pg:setup_hstore()
    local fields = { ['k"\\'] = "it's", none = pg.NULL, word = "NULL" }
    for id = 1, 2 do
      local sql = ("SELECT %s::hstore AS h FROM customer WHERE id = %d"):format(hstore.encode_hstore(fields), id)
      assert.same({ { h = fields } }, (pg:query(sql)))
    end
    pg:set_type_deserializer(20, "tagged", function(client, text, name) return { client == pg, text, name } end)
    assert.same({ true, "7", "tagged" }, one "7::bigint")
    assert.equal("number", pgmoon.new().PG_TYPES[20])
  end)

  it("keeps its timeout through a ROLLBACK", function()
    assert(pg:query "BEGIN")
    pg:settimeout(50)
    pg:query "ROLLBACK"
    assert.equal("ERROR: canceling statement due to statement timeout", select(2, pg:query "SELECT pg_sleep(60)"))
    pg:settimeout(0)
    assert.equal(1, one "1")
  end)

  it("says why it cannot connect or query", function()
    assert.matches("names no rules file", select(2, pgmoon.new { database = "shop" }:connect()))
    assert.matches("none.yaml", select(2, pgmoon.new { rules = "spec/none.yaml" }:connect()))
    assert.same({ nil, "invalid null byte in query" }, { pg:query "SELECT '\0'" })
    assert(pg:keepalive())
    assert.same({ nil, "not connected" }, { pg:query "SELECT 1" })
  end)

  it("hands its session to on_connect", function()
    local function on_connect(session) session:query "SET TIME ZONE 'Europe/Paris'" end
    local other = pgmoon.new { engine = w.engine, on_connect = on_connect }
    assert(other:connect())
    assert.same({ { TimeZone = "Europe/Paris" } }, (other:query "SHOW TIME ZONE"))
    other:disconnect()
  end)

  it("can take the place of pgmoon's modules", function()
    finally(function()
      for _, suffix in ipairs { "", ".init", ".arrays", ".json", ".hstore" } do
        package.loaded["pgmoon" .. suffix] = nil
      end
    end)
    pgmoon.install()
    package.loaded["pgmoon.init"] = { new = function(config) return "pgmoon's own for " .. config.database end }
    assert.equal(arrays, require "pgmoon.arrays")
    assert.equal("moonshard", require("pgmoon").Postgres { engine = w.engine }.sock_type)
    assert.equal("pgmoon's own for other", require("pgmoon").new { database = "other" })
  end)
end)
