local deployment = require "spec.support.deployment"
local meters = require "moonshard.metrics.meter"
local moonshard = require "moonshard"
local process = require "spec.support.process"
local prometheus = require "moonshard.metrics.prometheus"

describe("watching an engine", function()
  local site, engine, lines

  local function load(props)
    lines = {}
    local function log(line) table.insert(lines, line) end
    engine = assert(moonshard.load(site:write { props = props }, { log = log }))
  end

  local function samples()
    return deployment.samples(engine:metrics())
  end

  setup(function() site = deployment.new() end)
  teardown(function() site:remove() end)
  before_each(function() load() end)
  after_each(function() engine:close() end)

  describe("by its metrics", function()
    it("counts statements, plans and errors, across a reload", function()
      for id = 1, 3 do assert(engine:query("SELECT * FROM t WHERE id = " .. id)) end
      assert(engine:query("SELECT count(*) FROM t"))
      assert(engine:reload(site:write { size = 3 }))
      engine:query("SELECT 1 / 0")
      engine:query("SELEC")
      assert(engine:recover())
      local now = samples()
      assert.same({ 4, 1 }, { now['statements_total{tier="relay"}'], now['statements_total{tier="finish"}'] })
      assert.same({ 2, 3 }, { now.plan_cache_hits_total, now.plan_cache_misses_total })
      assert.same({ 1, 1 }, { now['errors_total{class="22"}'], now['errors_total{class="42"}'] })
      assert.is_true(now['recovery_passes_total{outcome="complete"}'] >= 1)
      assert.equal(3, now['pool_connections_max{source="ds_0"}'])
    end)

    it("shows the connections that a transaction holds, and its round trips", function()
      local function use()
        local now = samples()
        return {
          now['pool_connections_in_use{source="ds_1"}'], now['pool_connections_idle{source="ds_1"}'],
          now['round_trip_seconds_count{source="ds_1"}'],
        }
      end
      assert(engine:transaction(function(session)
        assert(session:query("SELECT * FROM t WHERE id = 1"))
        assert.same({ 1, 0, 1 }, use())
      end))
      assert.same({ 0, 1, 1 }, use())
    end)

    it("puts each time in the first bucket that holds it, and escapes labels", function()
      local meter = meters.new()
      for i = 1, #meters.BOUNDS do meter:round_trip('a"\\\nb', math.min(meters.BOUNDS[i], 11)) end
      local now = deployment.samples(prometheus.text(meter:read()))
      for i, bound in ipairs(meters.BOUNDS) do
        local le = bound == math.huge and "+Inf" or bound
        assert.equal(i, now[([[round_trip_seconds_bucket{source="a\"\\\nb",le="%s"}]]):format(le)])
      end
      assert.near(30.44425, now[ [[round_trip_seconds_sum{source="a\"\\\nb"}]] ], 1e-9)
    end)
  end)

  describe("by its slow-statement log", function()
    it("hears only of what reaches the threshold", function()
      assert(engine:query("SELECT pg_sleep(0.02)"))
      assert(engine:reload(site:write { props = "slow-statement-milliseconds: 600000" }))
      assert(engine:query("SELECT pg_sleep(0.02)"))
      assert.same({}, lines)
      assert(engine:reload(site:write { props = "slow-statement-milliseconds: 10" }))
      assert(engine:query("SELECT pg_sleep($1)", 0.02))
      assert.matches("^moonshard: slow statement: %d+%.%d ms, ok: SELECT pg_sleep%(%$1%)$", lines[1])
      assert.equal(1, samples().slow_statements_total)
    end)

    it("leaves out every kind of value, and keeps to one line", function()
      load "slow-statement-milliseconds: 0"
      for _, case in ipairs {
        { "SELECT 'secret', 7.5, true -- secret\nFROM t /* secret */ WHERE id IN (1, 2)",
          "ok: SELECT ?, ?, ? FROM t WHERE id IN (? )" },
        { "SELECT E'se\\'cret', $x$secret$x$, U&'secret', B'01', X'ff', 'se'\n'cret'", "ok: SELECT ?, ?, ?, ?, ?, ?" },
        { 'SELECT 1 AS "it\'s\r\na\226\128\168name", U&\'secret\'', [[ok: SELECT ? AS "it's  a name", ?]] },
        { "SELECT 'secret'::int", "failed with 22P02: SELECT ?::int" },
        { "SELECT 1secret", "failed with 42601: SELECT ?" },
        { "SELECT 'secret", "failed with 42601: (unreadable)" },
      } do
        engine:query(case[1])
        assert.equal(case[2], lines[#lines]:match " ms, (.*)")
      end
      engine:query("SELECT " .. ("id, "):rep(1000) .. "id FROM t WHERE id = 1")
      assert.is_true(#lines[#lines] < 1600)
    end)

    it("goes to standard error by default, and fails no statement", function()
      local script = process.write_file(site.folder .. "/script.lua", [[
        for _, options in ipairs { {}, { log = function() error("disk full", 0) end } } do
          assert(require("moonshard").load(arg[1], options):query("SELECT 1"))
        end]])
      local outcome = process.run {
        "build/moonshard", "lua", script, site:write { props = "slow-statement-milliseconds: 0" },
      }
      assert.equal(0, outcome.status)
      assert.matches("ok: SELECT %?\nmoonshard: the log function failed: disk full\n$", outcome.stderr)
    end)
  end)
end)
