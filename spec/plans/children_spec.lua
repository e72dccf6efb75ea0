local config = require "moonshard.config"
local golden = require "spec.support.golden"
local moonshard = require "moonshard"

local function lookup(source, name, column, cast, keys)
  local format = "%s: SELECT p.%s FROM %s AS p WHERE p.%s = ANY (CAST($1 AS %s[])) FOR KEY SHARE <- %s"
  return format:format(source, column, name, column, cast, keys)
end

local CASES = {
  { "SELECT * FROM address WHERE owner = 3", "relay", "ds_1: SELECT * FROM address WHERE owner = 3" },
  {
    "SELECT * FROM address WHERE owner IN (1, 2, 3)", "concat",
    "ds_0: SELECT * FROM address WHERE owner IN (2)", "ds_1: SELECT * FROM address WHERE owner IN (1, 3)",
  },
  {
    "SELECT * FROM invoice WHERE sale_id = 1", "concat",
    "ds_0: SELECT * FROM invoice WHERE sale_id = 1", "ds_1: SELECT * FROM invoice WHERE sale_id = 1",
  },
  {
    "SELECT total FROM sale s JOIN invoice ON sale_id = s.id WHERE buyer = 1 AND id = 2", "relay",
    "ds_1: SELECT total FROM sale_0 s JOIN invoice ON sale_id = s.id WHERE buyer = 1 AND id = 2",
  },
  { "INSERT INTO token VALUES (5, 's')", "relay", "ds_1: INSERT INTO token VALUES (5, 's')" },
  {
    "INSERT INTO invoice VALUES (1, 0), (3, 0), (1, 0)", "lookup",
    lookup("ds_0", "sale_1", "id", "integer", "{1,3}"), lookup("ds_1", "sale_1", "id", "integer", "{1,3}"),
  },
  {
    "INSERT INTO parcel VALUES (1, 'a b', 1)", "lookup",
    lookup("ds_0", "shipment", "code", "varchar", '{"a b"}'), lookup("ds_1", "shipment", "code", "varchar", '{"a b"}'),
  },
  {
    "INSERT INTO sale VALUES (1, 2)", "relay",
    "ds_0: INSERT INTO sale_1 VALUES (1, 2) RETURNING pg_catalog.to_json(sale_1.id) #>> '{}'",
  },
  { "TRUNCATE invoice", "ddl", "ds_0: TRUNCATE invoice", "ds_1: TRUNCATE invoice" },
}

local RULES = [[
dataSources: {ds_0: {url: 'postgresql://h/a'}, ds_1: {url: 'postgresql://h/b'}}
rules:
- !SHARDING
  broadcastTables: [region]
  tables: {sale: {databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: two}}}}
  shardingAlgorithms: {two: {type: MOD, props: {sharding-count: 2}}}
  childTables:
]]

local FAULTS = {
  { "a: {parent: sael, joinKey: x, parentKey: y}", 'did you mean "sale"' },
  { "a: {parent: region, joinKey: x, parentKey: y}", "neither a sharded table nor a child table" },
  { "a: {parent: a, joinKey: x, parentKey: y}", "its own ancestor" },
  { "{a: {parent: b, joinKey: x, parentKey: y}, b: {parent: a, joinKey: x, parentKey: y}}", "its own ancestor" },
  { "a: {parent: sale, parentKey: y}", "joinKey" },
  { "sale: {parent: sale, joinKey: x, parentKey: y}", "already has a rule" },
}

describe("a plan on child tables", function()
  for _, case in ipairs(CASES) do
    it(case[1], function()
      local plan = assert(assert(moonshard.load("spec/fixtures/family/rules.yaml")):plan(case[1]))
      assert.same({ unpack(case, 3) }, golden.show(plan))
      assert.same(case[2], plan.tier)
    end)
  end
end)

describe("childTables", function()
  for _, case in ipairs(FAULTS) do
    it("does not load with " .. case[1], function()
      local ok, failure = pcall(config.parse, RULES .. "    " .. case[1], "rules.yaml")
      assert.is_false(ok)
      assert.matches("rules.yaml:8: ", tostring(failure), 1, true)
      assert.matches(case[2], tostring(failure), 1, true)
    end)
  end
end)
