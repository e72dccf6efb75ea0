-- Times INSERTs that look up parents or probe children, against ones that are routed by key alone.
local harness = require "spec.bench.harness"
local world = require "spec.support.world"

local ROWS, SALES = 1000, 20000

local w = world.new { rules = "spec/fixtures/family/rules.yaml" }
local session = w.session
assert(session:raw(("INSERT INTO sale SELECT g, g / 2 FROM generate_series(1, %d) g"):format(SALES)))
assert(session:raw "DROP TABLE address")
assert(session:raw "CREATE TABLE address (owner int, total numeric)")
assert(session:raw "CREATE INDEX ON address (owner)")
for _, source in ipairs(w.engine.rules.source_names) do w:on(source, "VACUUM ANALYZE") end

-- The two tables have the same columns and index, and get the same rows.
local function insert_into(name, parents)
  local rows = {}
  for i = 1, ROWS do rows[i] = ("(%d, %d.5)"):format(i % parents * 19 + 1, i) end
  return ("INSERT INTO %s VALUES %s"):format(name, table.concat(rows, ", "))
end

local function repeating(sql)
  return function(count)
    for _ = 1, count do assert(session:raw(sql)) end
  end
end

local lookups = assert(w.engine:plan(insert_into("invoice", ROWS))).units
print(("%d lookups for %d parent nodes"):format(#lookups, #w.engine.rules:table(nil, "sale").nodes))
harness.compare("1,000-row child INSERT", {
  { name = "routed by key", run = repeating(insert_into("address", ROWS)) },
  { name = "1,000 parents looked up", run = repeating(insert_into("invoice", ROWS)), at_least = 0.5 },
  { name = "100 parents looked up", run = repeating(insert_into("invoice", 100)), at_least = 0.5 },
})

for _, source in ipairs(w.engine.rules.source_names) do w:on(source, "ANALYZE") end
local last = SALES
local function new_sales(columns, row)
  return function(count)
    for _ = 1, count do
      last = last + 1
      assert(session:raw(("INSERT INTO sale (%s) VALUES (%s)"):format(columns, row:format(last, last))))
    end
  end
end

harness.compare("one-row parent INSERT", {
  { name = "generated key", run = new_sales("buyer", "%d") },
  { name = "given key, two child tables probed", run = new_sales("id, buyer", "%d, %d") },
})
w:close()
