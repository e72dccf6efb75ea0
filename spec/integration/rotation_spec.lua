local moonshard = require "moonshard"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local RULES = [[
dataSources: {ds_0: {url: "%s"}, ds_1: {url: "%s"}}
rules:
- !SHARDING
  tables:
    acct:
      actualDataNodes: ds_${0..1}.acct
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: two}}
    login:
      actualDataNodes: ds_${0..1}.login
      databaseStrategy: {standard: {shardingColumn: name, shardingAlgorithmName: hashed}}
  shardingAlgorithms:
    two: {type: MOD, props: {sharding-count: 2}}
    hashed: {type: HASH_MOD, props: {sharding-count: 2}}
- !BROADCAST
  tables: [bank]
- !ENCRYPT
  tables:
    acct:
      columns: {card: {cipher: {name: sealed, encryptorName: gcm}, assistedQuery: {name: tag, encryptorName: mac}}}
    login: {columns: {name: {cipher: {name: sealed, encryptorName: aes}}}}
    bank: {columns: {pin: {cipher: {name: sealed, encryptorName: gcm}}}}
    vault: {columns: {pin: {cipher: {name: sealed, encryptorName: gcm}}}}
  encryptors:
    gcm: {type: AES_GCM, props: {key: 'KEY'}}
    mac: {type: HMAC, props: {key: 'KEY'}}
    aes: {type: AES, props: {aes-key-value: 'KEY'}}
]]

describe("rotating encryption keys", function()
  it("encrypts all kinds of table anew beside writes, and then refuses the old key", function()
    local server, folder = postgres.shared(), process.make_folder()
    local text = RULES:format(server:url(server:fresh_database()), server:url(server:fresh_database()))
    local function file(name, head, digit)
      return process.write_file(folder .. "/" .. name, head .. text:gsub("KEY", digit:rep(64)))
    end
    local old_rules, new_rules = file("old.yaml", "", "a"), file("new.yaml", "previous: old.yaml\n", "b")
    local old, both = assert(moonshard.load(old_rules)), assert(moonshard.load(new_rules))
    local new = assert(moonshard.load(file("final.yaml", "", "b")))
    finally(function()
      for _, engine in ipairs { old, both, new } do engine:close() end
      process.remove_folder(folder)
    end)
    local function run(engine, list) for _, sql in ipairs(list) do assert(engine:query(sql)) end end
    local function command(...)
      local outcome = process.run { "build/moonshard", ... }
      assert.equal(0, outcome.status, outcome.stdout .. outcome.stderr)
    end
    run(old, {
      "CREATE TABLE acct (id int PRIMARY KEY, card text UNIQUE)", "CREATE TABLE login (name text PRIMARY KEY, n int)",
      "CREATE TABLE bank (id int PRIMARY KEY, pin text)", "CREATE TABLE vault (pin text)",
      "INSERT INTO acct VALUES (1, 'one'), (2, 'two'), (3, NULL)", "INSERT INTO bank VALUES (1, 'b')",
      "INSERT INTO login VALUES ('a', 1), ('b', 1), ('c', 2)", "INSERT INTO vault VALUES ('v'), ('w')",
    })
    command("reshard", new_rules, "--no-switch")
    run(both, {
      "UPDATE acct SET card = 'new' WHERE card = 'two'", "DELETE FROM login WHERE name = 'a'",
      "INSERT INTO login VALUES ('d', 2)", "INSERT INTO bank VALUES (2, 'c')", "UPDATE vault SET pin = 'x'",
    })
    assert.equal("0A000", select(3, new:query "INSERT INTO acct VALUES (9, 'early')"))
    command("reshard", new_rules)
    for _, sql in ipairs { "SELECT id FROM acct WHERE card = 'one'", "INSERT INTO vault VALUES ('late')" } do
      assert.equal("0A000", select(3, old:query(sql)), sql)
    end
    new:close()
    new = assert(moonshard.load(folder .. "/final.yaml"))
    for _, engine in ipairs { both, new } do
      assert.same({ { id = 2, card = "new" } }, assert(engine:query "SELECT * FROM acct WHERE card = 'new'"))
      assert.equal("23505", select(3, engine:query "INSERT INTO acct VALUES (4, 'one')"))
      assert.same({ { n = 2 } }, engine:query "SELECT n FROM login WHERE name = 'd'")
      assert.same({ { count = 3 } }, engine:query "SELECT count(*) FROM login")
      assert.same({ { pin = "b" }, { pin = "c" } }, engine:query "SELECT pin FROM bank ORDER BY id")
      assert.same({ { pin = "x" }, { pin = "x" } }, engine:query "SELECT pin FROM vault")
    end
    command("verify", folder .. "/final.yaml")
  end)
end)
