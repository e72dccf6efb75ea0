local forgotten_encryption = require "moonshard.admin.check.forgotten_encryption"
local moonshard = require "moonshard"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local SHARDING = [[
dataSources:
  ds_0: {url: '%s'}
rules:
- !SHARDING
  autoTables:
    acct: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: halves}}}
  shardingAlgorithms:
    halves: {type: MOD, props: {sharding-count: 2}}
]]
local SINGLE = "dataSources:\n  ds_0: {url: '%s'}\nrules:\n"
local ENCRYPT = ([[
- !ENCRYPT
  tables:
    acct: {columns: {card: {cipher: {name: card_c, encryptorName: sealed}}}}
  encryptors:
    sealed: {type: AES_GCM, props: {key: "%s"}}
]]):format(("0f"):rep(32))

describe("a table that has lost its !ENCRYPT rule", function()
  local server, database, right, wrong, path

  local function start(rules)
    local folder = process.make_folder()
    server = postgres.shared()
    database = server:fresh_database()
    local text = rules:format(server:url(database))
    right = assert(moonshard.load(process.write_file(folder .. "/right.yaml", text .. ENCRYPT)))
    path = process.write_file(folder .. "/wrong.yaml", text)
    wrong = assert(moonshard.load(path))
    assert(right:query "CREATE TABLE acct (id int, card text)")
    assert(right:query "INSERT INTO acct VALUES (1, '4111')")
  end

  after_each(function()
    right:close()
    wrong:close()
  end)

  for kind, rules in pairs { sharded = SHARDING, single = SINGLE } do
    it("is refused until its check values are deleted, if it is " .. kind, function()
      start(rules)
      local remedy
      for _, sql in ipairs {
        "SELECT * FROM acct WHERE id = 1", "SELECT * FROM public.acct", "INSERT INTO acct VALUES (2, '4222')",
        "UPDATE acct SET card_c = '4222'",
      } do
        local _, message, sqlstate = wrong:query(sql)
        assert.equal("0A000", sqlstate, sql)
        assert.matches("has encrypted columns but no !ENCRYPT rule", message, 1, true)
        remedy = message:match "DELETE FROM [^;]+"
      end
      assert.same({ { id = 1, card = "4111" } }, { unpack(assert(right:query "SELECT * FROM acct")) })
      server:query(database, remedy)
      assert.equal(1, #assert(wrong:query "SELECT * FROM acct"))
    end)
  end

  it("is refused if the rule has lost one column, also for a role with no grant on the check values", function()
    start(SHARDING)
    local one_column = SHARDING:format(server:url(database)) .. ENCRYPT
    local function load(text) return assert(moonshard.load(process.write_file(path, text))) end
    right:close()
    right = load((one_column:gsub("columns: {", "%0pin: {cipher: {name: pin_c, encryptorName: sealed}}, ")))
    assert(right:query "ALTER TABLE acct ADD COLUMN pin text")
    assert(right:query "UPDATE acct SET pin = '1234'")
    local role = database .. "_reader"
    server:query(database, "CREATE ROLE " .. role)
    server:query(database, "GRANT SELECT ON acct_0, acct_1 TO " .. role)
    local url = server:url(database)
    wrong:close()
    wrong = load(SHARDING:format(url .. (url:find "?" and "&" or "?") .. "options=-crole%3D" .. role) .. ENCRYPT)
    local _, message, sqlstate = wrong:query "SELECT * FROM acct"
    assert.equal("0A000", sqlstate, message)
    assert.matches('column "pin_c" of "public.acct_0" on "ds_0" is encrypted', message, 1, true)
    server:query(database, message:match "DELETE FROM [^;]+")
    assert.equal("4111", assert(wrong:query "SELECT card FROM acct")[1].card)
  end)

  it("does not stop other tables, or DROP TABLE", function()
    start(SHARDING)
    for _, sql in ipairs {
      "CREATE TABLE note (id int)", "SELECT * FROM note", "CREATE SCHEMA other", "CREATE TABLE other.acct (id int)",
      "SELECT * FROM other.acct", "DROP TABLE acct", "CREATE TABLE acct (id int, card text)", "SELECT * FROM acct",
    } do
      assert(wrong:query(sql))
    end
  end)

  it("is reported by check --connect, until its check values are deleted", function()
    start(SHARDING)
    assert.same({}, forgotten_encryption(right))
    local outcome = process.run { "build/moonshard", "check", path, "--connect" }
    assert.equal(1, outcome.status)
    assert.matches("has encrypted columns but no !ENCRYPT rule", outcome.stderr, 1, true)
    assert.equal(1, #forgotten_encryption(wrong))
    server:query(database, outcome.stderr:match "DELETE FROM [^;]+")
    assert.not_matches("ENCRYPT", process.run { "build/moonshard", "check", path, "--connect" }.stderr, 1, true)
  end)
end)
