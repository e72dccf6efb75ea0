-- Times a read through a lookup index on 16 data sources, against a read by the sharding key.
local harness = require "spec.bench.harness"
local lookup_indexes = require "moonshard.admin.lookup_indexes"
local world = require "spec.support.world"

local SOURCES, ROWS = 16, 16000

local lines = { "dataSources:" }
for i = 0, SOURCES - 1 do
  lines[#lines + 1] = ('  ds_%d: {url: "postgresql://127.0.0.1:1/ds_%d", maxPoolSize: 2}'):format(i, i)
end
lines[#lines + 1] = ([[
rules:
- !SHARDING
  autoTables:
    account:
      shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}
      lookupIndexes: [email]
  shardingAlgorithms:
    by_id: {type: MOD, props: {sharding-count: %d}}
]]):format(SOURCES)

local w = world.new { rules = table.concat(lines, "\n"), setup = {
  "CREATE TABLE account (id int PRIMARY KEY, email text UNIQUE, name text)",
  ("INSERT INTO account SELECT g, 'user' || g, 'name' FROM generate_series(1, %d) g"):format(ROWS),
} }
assert(lookup_indexes.update(w.engine, { say = print }))
for _, source in ipairs(w.engine.rules.source_names) do w:on(source, "VACUUM ANALYZE") end

local function reading(column, value_of)
  local sql = ("SELECT id, name FROM account WHERE %s = $1"):format(column)
  return function(count)
    for i = 1, count do
      local id = i * 7919 % ROWS + 1
      assert(assert(w.engine:query(sql, value_of(id)))[1].id == id)
    end
  end
end

local cases = {
  { name = "by key", run = reading("id", tonumber) },
  { name = "through a lookup index", run = reading("email", function(id) return "user" .. id end), at_least = 1 / 2.5 },
}
-- Each source must have its connection and its prepared statements before the rounds are sized.
for _, case in ipairs(cases) do case.run(SOURCES * 30) end
harness.compare("one-row SELECT on 16 data sources", cases)
w:close()
