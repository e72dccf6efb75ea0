local deployment = require "spec.support.deployment"
local nginx = require "spec.support.nginx"
local process = require "spec.support.process"

local RELAYED, IDLE = 'statements_total{tier="relay"}', 'pool_connections_idle{source="ds_0"}'

describe("operating an engine in nginx", function()
  local site, server

  local function start(options, props)
    options.rules = process.read_file(site:write { props = props })
    server = nginx.start(options)
  end

  local function samples()
    return deployment.samples(server:run(function() return _G.engine:metrics() end))
  end

  local function place_of_2()
    return server:run(function()
      return assert(_G.engine:query("SELECT place FROM t WHERE id = 2"))[1].place, _G.ngx.worker.pid()
    end)
  end

  local function await(series, value)
    nginx.eventually(series .. " = " .. value, function() return samples()[series] == value end)
  end

  setup(function() site = deployment.new() end)
  teardown(function() site:remove() end)
  after_each(function() server:stop() end)

  it("adds up the workers, keeps the counters of those that end, and drops their gauges", function()
    start { workers = 2, http = "lua_shared_dict moonshard_metrics 1m;" }
    local _, first = place_of_2()
    process.run { "kill", "-STOP", first }
    -- Until it has left its wait, the kernel may wake it alone for the next connection.
    nginx.eventually("it stopped", function() return process.read_file("/proc/" .. first .. "/stat"):find "%) T " end)
    local ok, _, second = pcall(place_of_2)
    process.run { "kill", "-CONT", first }
    assert.is_true(ok and second ~= first)
    await(RELAYED, 2)
    await(IDLE, 2)
    process.run { "kill", "-KILL", first, second }
    await(IDLE, 0)
    place_of_2()
    server:reload()
    await(RELAYED, 3)
  end)

  it("reports on one worker without a dictionary, and rejects one that is not declared", function()
    start {}
    place_of_2()
    assert.equal(1, samples()[RELAYED])
    assert.matches('no lua_shared_dict "absent"', server:run(function()
      return select(2, pcall(require("moonshard").load, _G.engine.rules.path, { metrics_dict = "absent" }))
    end))
  end)

  it("reloads in a worker, and writes slow statements to the error log", function()
    start {}
    assert.equal("ds_0", (place_of_2()))
    local path = site:write { shift = 1, size = 3, props = "slow-statement-milliseconds: 0" }
    assert.is_true(server:run(function(given) return _G.engine:reload(given) end, path))
    assert.equal("ds_1", (place_of_2()))
    assert.matches("%[warn%][^\n]* slow statement: [%d.]+ ms, ok: SELECT place FROM t WHERE id = %?", server:log())
  end)
end)
