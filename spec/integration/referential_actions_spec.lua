-- The action of a foreign key runs on each node by itself, and must not repeat a unique key across them.
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://localhost/a"}
  ds_1: {url: "postgresql://localhost/b"}
rules:
- !SHARDING
  autoTables:
    account: &by_tenant
      actualDataSources: ds_0, ds_1
      shardingStrategy: {standard: {shardingColumn: tenant, shardingAlgorithmName: three}}
    profile: *by_tenant
  bindingTables: ["account, profile"]
  shardingAlgorithms:
    three: {type: MOD, props: {sharding-count: 3}}
- !BROADCAST
  tables: [plan]
]]

local SETUP = {
  "CREATE TABLE plan (id int PRIMARY KEY, name text)",
  "CREATE TABLE account (tenant int, id int, name text, PRIMARY KEY (tenant, id))",
  "INSERT INTO plan VALUES (1), (2), (9)",
  "INSERT INTO account VALUES (1, 1), (2, 2)",
}

describe("a foreign key's action on a unique key", function()
  local w
  setup(function() w = world.new { rules = RULES, setup = SETUP } end)
  teardown(function() w:close() end)

  local function create(rest)
    w:same "DROP TABLE IF EXISTS profile"
    assert(w:same("CREATE TABLE profile (tenant int, n int " .. rest .. ")"))
    assert(w:same "INSERT INTO profile VALUES (1, 1), (2, 2)")
  end

  local function refused(sql)
    local _, message, sqlstate = w.session:raw(sql)
    assert.same("0A000", sqlstate, message)
    assert.matches("unique key of profile", message)
  end

  it("is refused where it could give two rows one value", function()
    for _, rest in ipairs { "UNIQUE DEFAULT 9 REFERENCES plan ON DELETE SET DEFAULT",
      "UNIQUE NULLS NOT DISTINCT REFERENCES plan ON DELETE SET NULL" } do
      create(rest)
      refused "DELETE FROM plan WHERE id < 3"
      assert(w:same "UPDATE plan SET name = 'a'")
    end
    create "UNIQUE, FOREIGN KEY (tenant, n) REFERENCES account ON UPDATE CASCADE"
    refused "UPDATE account SET id = 1 WHERE tenant = 2"
    refused "INSERT INTO account VALUES (2, 2) ON CONFLICT (tenant, id) DO UPDATE SET id = 1"
    assert(w:same "UPDATE account SET name = 'a'")
  end)

  it("runs where it cannot", function()
    create "DEFAULT 9 REFERENCES plan ON UPDATE SET DEFAULT, UNIQUE (tenant, n)"
    assert(w:same "UPDATE plan SET id = id WHERE id = 1")
    create "UNIQUE REFERENCES plan ON UPDATE CASCADE ON DELETE SET NULL"
    assert(w:same "UPDATE plan SET id = 5 WHERE id = 1")
    assert(w:same "DELETE FROM plan WHERE id < 9")
    w:same "SELECT * FROM profile"
  end)
end)
