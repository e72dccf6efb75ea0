local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://localhost/ds_0"}
  ds_1: {url: "postgresql://localhost/ds_1"}
rules:
- !SHARDING
  tables:
    t:
      actualDataNodes: ds_${0..1}.t
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: spread}}
    sales.v:
      actualDataNodes: ds_${0..1}.v
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: spread}}
    public.x:
      actualDataNodes: ds_${0..1}.x
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: spread}}
    u:
      actualDataNodes: ds_0.u_0, ds_1.u_1
      tableStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: spread}}
  shardingAlgorithms:
    spread: {type: MOD, props: {sharding-count: 2}}
- !SINGLE
  tables: [ds_0.listed.t]
]]

describe("a table with a rule's name in another schema", function()
  local w

  setup(function()
    w = world.new { rules = RULES, setup = { "CREATE SCHEMA archive", "CREATE SCHEMA tenant", "CREATE SCHEMA listed" } }
    for _, name in ipairs { "archive.t", "archive.u", "listed.t" } do
      local sql = ("CREATE TABLE %s AS SELECT generate_series(1, 4) AS id"):format(name)
      w:on("ds_0", sql)
      assert(w:reference(sql))
    end
  end)

  teardown(function() w:close() end)

  it("is refused, with the way out, if it is one plain table", function()
    for _, sql in ipairs {
      "SELECT * FROM archive.t WHERE id = 1", "SELECT count(*) FROM archive.t", "DELETE FROM archive.t",
      "SELECT * FROM archive.u", "INSERT INTO archive.u VALUES (2)", "TRUNCATE archive.t", "DROP TABLE archive.t",
      "DROP TABLE IF EXISTS archive.u", "SET search_path = archive; SELECT * FROM u",
    } do
      local _, message, sqlstate = w.engine:session():query(sql)
      assert.equal("0A000", sqlstate, sql)
      assert.matches("list ds_0%.archive%.[tu] under !SINGLE", message)
    end
    assert.equal(8, #w:on("ds_0", "TABLE archive.t UNION ALL TABLE archive.u").rows)
  end)

  it("is a single table once it is listed as one", function()
    w:same "SELECT * FROM listed.t WHERE id = 1"
    w:same "SELECT count(*) FROM listed.t"
  end)

  it("is refused by its bare name, if the search path leads to one whose rule names that schema", function()
    w:same "CREATE SCHEMA sales"
    w:same "CREATE TABLE sales.v (id int)"
    for _, sql in ipairs { "INSERT INTO v VALUES (1)", "TABLE v", "TRUNCATE v", "DROP TABLE v" } do
      local session = w.engine:session()
      assert(session:query "SET search_path = sales")
      local _, message, sqlstate = session:query(sql)
      session:close()
      assert.equal("0A000", sqlstate, sql)
      assert.matches("write sales.v", message, 1, true)
    end
    w:same "TABLE sales.v"
    w:same "CREATE TABLE public.x (id int)"
    for _, sql in ipairs { "INSERT INTO x VALUES (1)", "TRUNCATE x" } do
      assert.matches("write public.x", select(2, w.engine:query(sql)), 1, true)
    end
  end)

  it("is sharded by the rule if its nodes are there", function()
    for _, name in ipairs { "tenant.t", "tenant.u" } do
      for _, sql in ipairs {
        "TABLE %s", "DROP TABLE IF EXISTS %s", "CREATE TABLE %s (id int)", "INSERT INTO %s VALUES (1), (2)", "TABLE %s",
      } do
        w:same(sql:format(name))
      end
    end
    assert.same({ { "1" }, { "1" } }, w:on("ds_1", "TABLE tenant.t UNION ALL TABLE tenant.u_1").rows)
  end)
end)
