local bytea = require "moonshard.key.bytea"
local citext = require "moonshard.key.citext"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "jdbc:postgresql://localhost/ds_0", username: u}
  ds_1: {url: "jdbc:postgresql://localhost/ds_1", username: u}
rules:
- !SHARDING
  autoTables:
    people: &by_k
      actualDataSources: ds_0, ds_1
      shardingStrategy: {standard: {shardingColumn: k, shardingAlgorithmName: java}}
    visits: *by_k
    hosts: *by_k
    bookings: *by_k
    blobs:
      actualDataSources: ds_0, ds_1
      shardingStrategy: {standard: {shardingColumn: k, shardingAlgorithmName: native}}
  bindingTables: ["people, visits"]
  shardingAlgorithms:
    java: {type: HASH_MOD, props: {sharding-count: 3}}
    native: {type: PG_HASH, props: {sharding-count: 4}}
- !BROADCAST
  tables: [rooms]
]]

describe("sharding keys", function()
  local w

  local function refusal(sql)
    local _, message, sqlstate = w.session:raw(sql)
    assert.equal("0A000", sqlstate, message)
    return message
  end

  setup(function()
    w = world.new { rules = RULES, setup = {
      "CREATE EXTENSION citext", "CREATE EXTENSION btree_gist",
      "CREATE TABLE people (k citext PRIMARY KEY)", "CREATE TABLE visits (k citext, n int)",
      "CREATE TABLE blobs (k bytea)",
    } }
  end)
  teardown(function() w:close() end)

  it("of type citext are placed without regard to case", function()
    w:same "INSERT INTO people VALUES ('Ann'), ('BOB'), ('ÉVA'), ('Иван'), ('Łucja'), ('ΟΔΟΣ'), (upper('cy'))"
    w:same "INSERT INTO visits VALUES ('aNN', 1), ('ann', 2), ('éva', 3), ('ИВАН', 4), ('łUCJA', 5), ('οδος', 6)"
    for _, name in ipairs { "ANN", "bob", "éVa", "иван", "łucja", "οδος", "Cy" } do
      assert.equal(1, #w:same("SELECT k::text FROM people WHERE k = $1", { name }).rows)
      assert.equal("23505", select(3, w:same("INSERT INTO people VALUES ($1)", { name })))
      assert.equal(1, #w.session:plan("SELECT * FROM people WHERE k = $1", name).units)
    end
    w:same "SELECT p.k::text, v.n FROM people p JOIN visits v USING (k)"
    w:same "SELECT n, rank() OVER (ORDER BY n) FROM people p JOIN visits v ON p.k = v.k WHERE p.k::text = 'Ann'"
    w:same "SELECT count(*) FROM visits GROUP BY k"
    w:same "UPDATE people SET k = upper(k) RETURNING k::text"
  end)

  it("of type citext agree with lower() on every character, in locales with rules of their own", function()
    for _, locale in ipairs { "en-x-icu", "tr-x-icu", "lt-x-icu" } do
      local changed = assert(w:reference(([[
        SELECT text, lowered FROM (SELECT chr(n) FROM generate_series(1, 125300) n WHERE n / 2048 <> 27) letters (c),
          unnest(ARRAY[c, 'a' || c, c || chr(769)]) text, lower(text COLLATE "%s") lowered
        WHERE text <> lowered]]):format(locale))).rows
      assert.is_true(#changed > 3000)
      for _, row in ipairs(changed) do
        if citext.key(row[1]) ~= citext.key(row[2]) then error(("%s in %s"):format(row[1], locale)) end
      end
    end
    assert.equal("josé иван 表 ucja", citext.key "JOSÉ Иван 表 Łucja")
  end)

  it("of type bytea are read as PostgreSQL reads them", function()
    for text in ([[ab|\x6162|\x 61 6A|\x6 1|\x6|\X61|\x|\\x|a\\b|\141\000|\400|\14|é|\xg0|a\]]):gmatch "[^|]+" do
      local answer = w:reference("SELECT $1::bytea", { text })
      assert.equal(answer and answer.rows[1][1], bytea.key(text), text)
    end
  end)

  it("of type bytea are placed by their bytes, as a hash-partitioned table places them", function()
    w:same [[INSERT INTO blobs VALUES ('\x6162'), ('\x00'), ('c\\'), (''), (sha256('x')), ('\xFF')]]
    assert.equal(4, #w:same([[SELECT * FROM blobs WHERE k IN ('ab', '\000', '\x635c', '\377')]]).rows)
    w:on("ds_0", "CREATE TABLE native (k bytea) PARTITION BY HASH (k)")
    for _, row in ipairs(w:same("SELECT k FROM blobs").rows) do
      local units = w.session:plan("SELECT * FROM blobs WHERE k = $1", row[1]).units
      local params = { units[1].sql:match "blobs_(%d)", row[1] }
      local fits = w:on("ds_0", "SELECT satisfies_hash_partition('native'::regclass, 4, $1, $2::bytea)", params)
      assert.same({ 1, "t" }, { #units, fits.rows[1][1] })
    end
  end)

  it("of any other type are refused by its name", function()
    w:same "CREATE TABLE hosts (k inet)"
    assert.matches("hosts.k, which is of type inet", refusal "INSERT INTO hosts VALUES ('192.0.2.1')", 1, true)
    assert.matches("of type inet", refusal "INSERT INTO hosts SELECT '192.0.2.1'::inet FROM people", 1, true)
  end)

  it("must be equal in the rows that an exclusion constraint compares", function()
    local create = "CREATE TABLE bookings (k int, during int4range, EXCLUDE USING gist (%s))"
    for _, elements in ipairs { "during WITH &&", "k WITH <>, during WITH &&", "(k / 2) WITH =" } do
      assert.matches('add "k" WITH =', refusal(create:format(elements)), 1, true)
    end
    w:same(create:format "k WITH =, during WITH &&")
    refusal "ALTER TABLE bookings ADD EXCLUDE USING gist (during WITH &&)"
    w:same "INSERT INTO bookings VALUES (1, '[1,5)'), (2, '[1,5)')"
    assert.equal("23P01", select(3, w:same "INSERT INTO bookings VALUES (1, '[4,6)')"))
    w:same "CREATE TABLE rooms (during int4range, EXCLUDE USING gist (during WITH &&))"
  end)
end)
