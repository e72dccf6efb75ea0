-- Deadlocks in which one transaction is already committing: it waits at a gate, and may have prepared a branch.
local cqueues = require "cqueues"
local order = require "moonshard.txn.order"
local sessions = require "spec.support.sessions"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: { url: "postgresql://localhost/a" }
  ds_1: { url: "postgresql://localhost/b" }
  ds_2: { url: "postgresql://localhost/c" }
rules:
- !SHARDING
  tables:
    t:
      actualDataNodes: ds_${0..2}.t
      databaseStrategy: { standard: { shardingColumn: id, shardingAlgorithmName: by_source } }
  shardingAlgorithms:
    by_source: { type: INLINE, props: { algorithm-expression: "ds_${id % 3}" } }
]]
local SETUP = { "CREATE TABLE t (id int PRIMARY KEY, v int)", "INSERT INTO t VALUES (0, 0), (1, 0), (2, 0)" }
local WAITING = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
local PREPARED = "SELECT FROM pg_prepared_xacts WHERE database = current_database()"

describe("a deadlock with a transaction that is committing", function()
  local w, sources

  local function await(source, sql)
    local gives_up_at = cqueues.monotime() + 30
    while w:on(source, sql).count == 0 do
      assert(cqueues.monotime() < gives_up_at, "never found: " .. sql)
      cqueues.sleep(0.005)
    end
  end

  local function add(session, source, amount)
    return sessions.column(session, ("UPDATE t SET v = v + %d WHERE id = %s"):format(amount, source:sub(-1)))
  end

  -- The holder keeps the last gate shut, and then asks for the writer's row on the middle source.
  local function cross(written, is_prepared)
    local writer, holder, loop, states = w.engine:session(), w.engine:session(), cqueues.new(), {}
    finally(function()
      writer:close()
      holder:close()
    end)
    assert(writer:raw "UPDATE t SET v = 0" and writer:raw "BEGIN" and holder:raw "BEGIN")
    for _, source in ipairs(written) do assert.equal("", add(writer, source, 1)) end
    holder.dispatcher:run { { source = sources[3], sql = "LOCK moonshard.gate_v1 IN SHARE MODE" } }
    loop:wrap(function() states.writer = sessions.column(writer, "COMMIT") end)
    loop:wrap(function()
      await(sources[3], WAITING)
      if is_prepared then await(sources[2], PREPARED) end
      states.holder = add(holder, sources[2], 100)
      assert(holder:raw "ROLLBACK")
    end)
    assert(loop:loop(60))
    assert(loop:empty(), "still waiting")
    assert.equal("40P01", states.writer .. states.holder)
    assert.equal(tostring(states.writer == "" and #written or 0), sessions.column(w.session, "SELECT sum(v) FROM t"))
    for _, source in ipairs(sources) do assert.equal(0, w:on(source, PREPARED).count) end
  end

  lazy_setup(function()
    w, sources = world.new { rules = RULES, setup = SETUP }, {}
    local all = { { source = "ds_0" }, { source = "ds_1" }, { source = "ds_2" } }
    for i, each in ipairs(order.sort(w.engine.pools, all)) do sources[i] = each.source end
  end)
  lazy_teardown(function() w:close() end)

  it("has one victim if it goes through a gate", function() cross({ sources[2], sources[3] }, false) end)

  it("has one victim if it goes through a prepared branch", function() cross(sources, true) end)
end)
