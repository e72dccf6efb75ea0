local forgotten_encryption = require "moonshard.cli.check.forgotten_encryption"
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
local ENCRYPT = ([[
- !ENCRYPT
  tables:
    acct: {columns: {card: {cipher: {name: card_c, encryptorName: sealed}}}}
  encryptors:
    sealed: {type: AES_GCM, props: {key: "%s"}}
]]):format(("0f"):rep(32))

describe("check --connect", function()
  it("warns of an encrypted table that has lost its rule, until its check values are deleted", function()
    local server, folder = postgres.shared(), process.make_folder()
    local database = server:fresh_database()
    local text = SHARDING:format(server:url(database))
    local right = assert(moonshard.load(process.write_file(folder .. "/right.yaml", text .. ENCRYPT)))
    local path = process.write_file(folder .. "/wrong.yaml", text)
    finally(function() right:close() end)
    assert(right:query "CREATE TABLE acct (id int, card text)")
    assert.same({}, forgotten_encryption(right))

    local outcome = process.run { "build/moonshard", "check", path, "--connect", "--strict" }
    assert.equal(1, outcome.status)
    assert.matches("has encrypted columns but no !ENCRYPT rule", outcome.stderr, 1, true)
    server:query(database, outcome.stderr:match "DELETE FROM [^;]+")
    assert.not_matches("ENCRYPT", process.run { "build/moonshard", "check", path, "--connect" }.stderr, 1, true)
  end)
end)
