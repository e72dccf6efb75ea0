-- Times INSERTs into a table with a unique key that spans two data sources, against the same with a plain index.
local harness = require "spec.bench.harness"
local world = require "spec.support.world"

local w = world.new { rules = [[
dataSources:
  ds_0: {url: "postgresql://127.0.0.1:1/ds_0"}
  ds_1: {url: "postgresql://127.0.0.1:1/ds_1"}
rules:
- !SHARDING
  tables:
    plain: {actualDataNodes: "ds_${0..1}.plain"}
    keyed: {actualDataNodes: "ds_${0..1}.keyed"}
  defaultDatabaseStrategy:
    standard: {shardingColumn: id, shardingAlgorithmName: by_id}
  shardingAlgorithms:
    by_id: {type: INLINE, props: {algorithm-expression: "ds_${id % 2}"}}
]], setup = {
  "CREATE TABLE plain (id bigint PRIMARY KEY, email text)", "CREATE INDEX ON plain (email)",
  "CREATE TABLE keyed (id bigint PRIMARY KEY, email text UNIQUE)",
} }

local last = 0
local function inserting(name, size)
  return function(count)
    for _ = 1, count do
      local rows = {}
      for i = 1, size do rows[i] = ("(%d, 'user%d@example.org')"):format(last + i, last + i) end
      last = last + size
      assert(w.session:raw(("INSERT INTO %s VALUES %s"):format(name, table.concat(rows, ", "))))
    end
  end
end

harness.compare("one-row INSERT", {
  { name = "plain index", run = inserting("plain", 1) },
  { name = "unique across nodes", run = inserting("keyed", 1), at_least = 1 / 3 },
})
harness.compare("1,000-row INSERT", {
  { name = "plain index", run = inserting("plain", 1000) },
  { name = "unique across nodes", run = inserting("keyed", 1000), at_least = 1 / 2 },
})
w:close()
