-- Times 22 analytic queries on shards, on read-only shards and on one plain database. SALES sets the scale.
local monotime = require("cqueues").monotime
local queries = require "spec.fixtures.wholesale.queries"
local rows = require "spec.fixtures.wholesale.rows"
local world = require "spec.support.world"

local sales = tonumber(os.getenv "SALES") or 30000
local w = world.new { rules = "spec/fixtures/wholesale/rules.yaml", setup = rows(sales) }
assert(w:reference "VACUUM ANALYZE")
for _, source in ipairs(w.engine.rules.source_names) do w:on(source, "VACUUM ANALYZE") end

local function best_ms(run, owner, sql)
  local best = math.huge
  for _ = 1, 2 do
    local started = monotime()
    assert(run(owner, sql))
    best = math.min(best, monotime() - started)
  end
  return best * 1000
end

local function read_only(session, sql)
  return w:read_only(session.raw, session, sql)
end

print(("%d lines, in ms\n%-38s %8s %8s %10s"):format(sales * 4, "", "plain", "sharded", "read-only"))
for i, query in ipairs(queries) do
  local sql = query[2]
  w:same(sql)
  print(("%2d %-35s %8.0f %8.0f %10.0f"):format(i, query[1], best_ms(w.reference, w, sql),
    best_ms(w.session.raw, w.session, sql), best_ms(read_only, w.session, sql)))
end
w:close()
