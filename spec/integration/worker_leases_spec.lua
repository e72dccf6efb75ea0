local cqueues = require "cqueues"
local host = require "moonshard.standalone.host"
local moonshard = require "moonshard"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local worker_leases = require "moonshard.exec.worker_leases"

local START = 1700000000000
local LEASES = "moonshard.worker_lease_v1"

describe("worker id leases", function()
  local server, database, time, timers, warnings

  -- The leases of one process, on a host whose clock and timers the test moves.
  local function new_process(databases)
    local sources = {}
    for i, name in ipairs(databases or { database }) do sources[i] = server:source("ds_" .. i, name) end
    local source = sources[1]
    return worker_leases.new(source, setmetatable({
      now = function() return host.now() + time end,
      after = function(seconds, fn)
        timers[#timers + 1] = { due = time + seconds, fn = fn }
        return true
      end,
      warn = function(line) warnings[#warnings + 1] = line end,
    }, { __index = host }), sources), source, sources
  end

  local function run_next_timer()
    local timer = table.remove(timers, 1)
    time = timer.due
    timer.fn()
  end

  before_each(function()
    server = postgres.shared()
    database, time, timers, warnings = server:fresh_database(), 0, {}, {}
  end)

  it("give each host its own id, and all its processes the same, even when all start at once", function()
    local loop, workers, distinct = cqueues.new(), {}, {}
    for i = 1, 12 do loop:wrap(function() workers[i] = new_process():lease("host" .. i % 4, START).worker end) end
    assert(loop:loop())
    for i = 1, 8 do assert.equal(workers[i], workers[i + 4]) end
    for i = 1, 4 do
      assert.is_nil(distinct[workers[i]])
      distinct[workers[i]] = true
    end
  end)

  it("notice a second host on a given id, and pass the id on only after the last millisecond of its lease", function()
    local first, second = new_process():lease("a", START, 3), new_process()
    assert.same({ worker = 3, first = START, last = START + 30000 }, first)
    assert.not_equal(3, second:lease("b", first.last, 3).worker)
    assert.matches("worker%-id 3 is leased to another host", warnings[1])
    local successor = new_process():lease("c", first.last + 1, 3)
    assert.same({ 3, first.last + 1 }, { successor.worker, successor.first })
    -- Neither the paused first holder nor a host whose clock is behind gets it now.
    assert.not_equal(3, new_process():lease("a", first.last + 2, 3).worker)
    assert.not_equal(3, new_process():lease("d", START - 60000, 3).worker)
  end)

  it("keep an id from a host with another default source, and after the default source has lost the lease", function()
    local other = server:fresh_database()
    local first = new_process { database, other }:lease("a", START, 3)
    assert.equal(3, first.worker)
    assert.not_equal(3, new_process { other, database }:lease("b", START, 3).worker)
    server:query(database, "DELETE FROM " .. LEASES)
    assert.not_equal(3, new_process { database, other }:lease("c", first.last, 3).worker)
    -- Another source that is down does not stop a lease.
    local leases, _, sources = new_process { database, other }
    sources[2].port = 1
    assert.equal(4, leases:lease("d", START, 4).worker)
  end)

  it("fail when every id is taken, and reuse those that have run out", function()
    new_process():lease("a", START)
    server:query(database, ("INSERT INTO %s SELECT n, 'x', 1, $1, false FROM generate_series(0, 1023) n "
      .. "ON CONFLICT DO NOTHING"):format(LEASES), { START + 10 })
    local leases = new_process()
    assert.matches("all are in use", postgres.failure_of(leases.lease, leases, "b", START).message)
    assert.equal(START + 11, leases:lease("b", START + 11).first)
  end)

  it("grow to ten minutes in the background, and outlast a source that is down", function()
    local leases, source = new_process()
    local worker = leases:lease("a", START).worker
    while time < 300 do run_next_timer() end
    local port, stopped_at = source.port, time
    source.port = 1
    for _ = 1, 3 do run_next_timer() end
    local lease = leases:lease("a", START + math.floor(time * 1000))
    assert.equal(worker, lease.worker)
    assert.is_true(lease.last >= START + (stopped_at + 599) * 1000)
    assert.equal(1, #warnings)
    assert.matches("cannot lease a worker id", postgres.failure_of(leases.lease, leases, "a", lease.last + 1).message)
    source.port = port
    run_next_timer()
    assert.is_true(leases:lease("a", lease.last).last > lease.last)
    leases:stop()
    run_next_timer()
    assert.same({}, timers)
  end)

  describe("through an engine", function()
    local folder, engines

    local function load(generator, more)
      local state = folder .. "/" .. #engines
      process.run { "mkdir", state }
      engines[#engines + 1] = assert(moonshard.load(process.write_file(state .. "/rules.yaml", ([[
dataSources:
  ds: {url: "%s"}
rules:
- !SHARDING
  tables:
    t: {actualDataNodes: ds.t, keyGenerateStrategy: {column: id, keyGeneratorName: ids}}
  keyGenerators:
    ids: {type: %s, props: {state-directory: "%s"}}
%s]]):format(server:url(database), generator, state, more or ""))))
      return engines[#engines]
    end

    local function count()
      return tonumber(server:query(database, "SELECT count(*) FROM " .. LEASES).rows[1][1])
    end

    before_each(function() folder, engines = process.make_folder(), {} end)
    after_each(function()
      for _, engine in ipairs(engines) do engine:close() end
      process.remove_folder(folder)
    end)

    it("serve INSERT and next_key, last through a reload, and are not taken by a plan", function()
      local a, b = load "SNOWFLAKE", load "SNOWFLAKE"
      assert(a:query("CREATE TABLE t (id bigint, a int)"))
      assert(b:plan("INSERT INTO t (a) VALUES (1)"))
      assert(a:query("BEGIN; INSERT INTO t (a) VALUES (1); ROLLBACK"))
      assert.equal(1, count())
      assert(b:next_key("t"))
      assert.equal(2, count())
      server:query(database, "DELETE FROM " .. LEASES)
      assert(b:reload())
      assert(b:next_key("t"))
      assert.equal(0, count())
    end)

    it("are refused once a column's epoch has been raised, until the record is deleted", function()
      local engine = load "SNOWFLAKE"
      local rules = assert(io.open(engine.path))
      local text = rules:read "*a"
      rules:close()
      local function next_key_with(epoch)
        process.write_file(engine.path, (text:gsub("props: {", ("%%0epoch: %d, "):format(epoch))))
        assert(engine:reload())
        return engine:next_key("t")
      end
      assert(next_key_with(START))
      assert(next_key_with(START - 1000))
      local _, message, sqlstate = next_key_with(START)
      assert.equal("0A000", sqlstate)
      assert.equal("0A000", select(3, engine:next_key("t")))
      server:query(database, message:match "run (DELETE .*) on data source")
      assert(engine:next_key("t"))
    end)

    it("serve a generator that wraps SNOWFLAKE", function()
      local plugin = process.write_file(folder .. "/wrapped.lua", [[
        local snowflake = require "moonshard.plugins.keys.snowflake"
        return { kind = "key_generator", name = "wrapped", props = snowflake.props, new = function(props)
          local ids = snowflake.new(props)
          return { next = function() return ("ord_%d"):format(ids.next()) end }
        end }]])
      assert.matches("^ord_%d+$", assert(load("wrapped", ("plugins: [%q]"):format(plugin)):next_key("t")))
      assert.equal(1, count())
    end)

    it("name a column that is too narrow for the ids", function()
      local engine = load "SNOWFLAKE"
      for _, type in ipairs { "integer", "double precision" } do
        assert(engine:query(("DROP TABLE IF EXISTS t; CREATE TABLE t (id %s, a int)"):format(type)))
        local _, message, sqlstate = engine:query("INSERT INTO t (a) VALUES (1)")
        assert.matches("t.id of type " .. type .. ": make the column a bigint", message, 1, true)
        assert.equal("22003", sqlstate)
      end
    end)
  end)
end)
