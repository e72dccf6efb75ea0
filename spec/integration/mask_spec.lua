local null = require "moonshard.util.null"
local registry = require "moonshard.registry"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://127.0.0.1:1/ds_0"}
  ds_1: {url: "postgresql://127.0.0.1:1/ds_1"}
rules:
- !SHARDING
  autoTables:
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
    person: {columns: {mail: {maskAlgorithm: local}, pin: {maskAlgorithm: ends}}}
  maskAlgorithms:
    local: {type: MASK_BEFORE_SPECIAL_CHARS, props: {special-chars: "@", replace-char: "*"}}
    ends: {type: KEEP_FIRST_N_LAST_M, props: {first-n: 1, last-m: 1, replace-char: "*"}}
]]

describe("masked columns", function()
  local w

  lazy_setup(function()
    w = world.new({ rules = RULES, setup = {
      "CREATE TABLE person (id int, mail text, pin int, note text)",
      "INSERT INTO person VALUES (1, 'zoë@x.org', 1234), (2, NULL, 9876)",
    } })
  end)

  lazy_teardown(function()
    w:close()
  end)

  it("stay out of the error of a statement that was prepared earlier, and of a view", function()
    assert(w.session:query "PREPARE as_date AS SELECT id FROM person WHERE pin::text::date IS NULL")
    assert.matches("^invalid input syntax for type date: %[hidden", (select(2, w.session:query "EXECUTE as_date")))
    assert(w.session:query "CREATE VIEW dated AS SELECT id FROM person WHERE pin::text::date IS NULL")
    finally(function() w.session:query "DROP VIEW dated" end)
    assert.matches("^invalid input syntax for type date: %[hidden", (select(2, w.session:query "TABLE dated")))
  end)

  for sql, expected in pairs({
    ["SELECT * FROM person WHERE id = 1"] = { id = 1, mail = "***@x.org", pin = "1**4", note = null },
    ["SELECT pin FROM person WHERE id = 1"] = { pin = "1**4" },
    ["SELECT mail AS m FROM person WHERE mail = 'zoë@x.org'"] = { m = "***@x.org" },
    ["WITH q (p) AS (SELECT pin FROM person) SELECT p FROM q ORDER BY p DESC"] = { p = "9**6" },
    ["SELECT 555 AS n UNION ALL SELECT pin FROM person ORDER BY 1 DESC"] = { n = "9**6" },
    ["SELECT (SELECT pin FROM person WHERE id = 2)"] = { pin = "9**6" },
    ["UPDATE person SET pin = pin WHERE id = 2 RETURNING pin"] = { pin = "9**6" },
    ["SELECT count(pin), count(*) FILTER (WHERE pin > 5000) AS high FROM person"] = { count = 2, high = 1 },
  }) do
    it("are masked in " .. sql, function()
      assert.same(expected, assert(w.session:query(sql))[1])
      for _ = 1, 2 do
        assert.same(expected, assert(w.engine:query(sql))[1])
      end
      local streamed = {}
      for row in w.session:rows(sql) do
        streamed[#streamed + 1] = row
      end
      assert.same(expected, streamed[1])
    end)
  end

  for _, sql in ipairs({
    "SELECT pin + 0 FROM person",
    "SELECT max(p) FROM (SELECT pin AS p FROM person) q",
    "SELECT to_json(person) FROM person",
    "SELECT (person).pin FROM person",
    "SELECT (person).* FROM person",
    "SELECT g FROM person, generate_series(pin, pin) g",
    "SELECT v FROM person, LATERAL (VALUES (pin)) x (v)",
    "SELECT ARRAY(SELECT pin FROM person)",
    "UPDATE person SET note = pin RETURNING note",
    "INSERT INTO person (id) SELECT pin FROM person RETURNING id",
    "SELECT (SELECT pin FROM generate_series(1, 1)) FROM person",
    "SELECT c FROM (person CROSS JOIN generate_series(1, 1)) j (a, b, c)",
    "SELECT * FROM generate_series(1, 1) UNION ALL SELECT pin FROM person",
    "WITH RECURSIVE r AS (SELECT pin FROM s), s AS (SELECT pin FROM person) SELECT * FROM r",
    "SELECT mail_c FROM person",
    "CREATE TABLE copy AS SELECT * FROM person",
    "ALTER TABLE person RENAME pin TO code",
    "ALTER TABLE person ADD code int GENERATED ALWAYS AS (pin) STORED",
    "ALTER TABLE person ALTER note TYPE text USING pin",
  }) do
    it("are not unmasked by " .. sql, function()
      local _, message, sqlstate = w.session:raw(sql)
      assert.same("0A000", sqlstate, message)
    end)
  end

  it("are hidden whole when too short to have a middle", function()
    local props = { ["first-n"] = "2", ["last-m"] = "2", ["replace-char"] = "#" }
    assert.same("###", registry.instantiate(registry.find("mask", "KEEP_FIRST_N_LAST_M"), props).mask("abc"))
  end)
end)
