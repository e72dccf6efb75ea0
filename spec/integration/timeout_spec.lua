local cqueues = require "cqueues"
local eventually = require("spec.support.nginx").eventually
local process = require "spec.support.process"
local socket = require "cqueues.socket"
local trust = require "moonshard.exec.trust"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: { url: "postgresql://localhost/a", maxPoolSize: 2 }
  ds_1: { url: "postgresql://localhost/b", maxPoolSize: 2 }
rules:
- !SHARDING
  tables:
    t:
      actualDataNodes: ds_${0..1}.t
      databaseStrategy: { standard: { shardingColumn: id, shardingAlgorithmName: by_id } }
  shardingAlgorithms:
    by_id: { type: INLINE, props: { algorithm-expression: "ds_${id % 2}" } }
- !BROADCAST
  tables: [copied]
props: { statement-timeout-milliseconds: 20000 }
]]
local SETUP = {
  "CREATE TABLE t (id int PRIMARY KEY, v int)", "INSERT INTO t VALUES (0, 0), (1, 0)",
  "CREATE TABLE copied (v int)", "INSERT INTO copied VALUES (7)",
}
local SLOW = "SELECT id FROM t WHERE pg_sleep(60) IS NOT NULL"
local TIMEOUT = "canceling statement due to statement timeout"
-- In milliseconds. A statement whose time is up before it is sent fails in another way.
local TIME_TO_SEND = 1000

describe("a statement", function()
  local w, session, stopped
  local holds = trust.holds

  local function limit(milliseconds)
    w.engine.rules.limits.statement_timeout = milliseconds
  end

  local function state_of(sql)
    return (select(3, session:query(sql)))
  end

  local function sleepers()
    return tonumber(w:on("ds_1", "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'").rows[1][1])
  end

  local function backend(id)
    return assert(session:query("SELECT pg_backend_pid() AS pid FROM t WHERE id = $1", id))[1].pid
  end

  local function stall(id)
    stopped = backend(id)
    -- A check that fell due now would meet the stopped connection before the statement does.
    trust.holds = function(verified_at) return verified_at ~= nil end
    process.run { "kill", "-STOP", stopped }
  end

  local function together(...)
    local controller = cqueues.new()
    for _, fn in ipairs { ... } do controller:wrap(fn) end
    assert(controller:loop())
  end

  -- Points ds_0 at a listener that never answers.
  local function move_ds_0()
    local listener, pool = assert(socket.listen("127.0.0.1", 0):listen()), w.engine.pools.named.ds_0
    pool.source.port = select(3, listener:localname())
    while pool.idle[1] do table.remove(pool.idle):close() end
    return listener, pool
  end

  before_each(function()
    w = world.new { rules = RULES, setup = SETUP }
    session, stopped = w.session, nil
    assert(session:query(SLOW .. " AND false"))
  end)

  after_each(function()
    trust.holds = holds
    if stopped then process.run { "kill", "-CONT", stopped } end
    w:close()
  end)

  it("that runs out of time is cancelled on every server, which keeps its connection", function()
    local before = { backend(0), backend(1) }
    limit(200)
    for _, sql in ipairs { SLOW, SLOW .. " ORDER BY id", "SELECT count(pg_sleep(60)::text) FROM t" } do
      assert.same({ nil, TIMEOUT, "57014" }, { session:query(sql) })
      assert.equal(0, sleepers())
    end
    assert.equal("57014", select(2, pcall(session.rows, session, SLOW)).sqlstate)
    limit(0)
    assert.same(before, { backend(0), backend(1) })
  end)

  it("has one limit for all its steps, which the session can set", function()
    assert(session:query "SET statement_timeout = '500ms'")
    assert.equal("57014", state_of [[
      SELECT pg_sleep(0.3) FROM (SELECT id FROM t WHERE pg_sleep(0.3)::text = '' ORDER BY id LIMIT 1) s]])
    local patient = w.engine:session()
    assert(patient:query "SET statement_timeout = 0")
    limit(100)
    assert(patient:query "SELECT pg_sleep(0.2)")
  end)

  it("that runs out of time aborts its transaction as far as a savepoint", function()
    assert(session:query "BEGIN; UPDATE t SET v = 1; SAVEPOINT s")
    limit(200)
    assert.equal("57014", state_of(SLOW))
    limit(0)
    assert.equal("25P02", state_of "SELECT 1")
    assert(session:query "ROLLBACK TO s; COMMIT")
    assert.same({ { v = 1 }, { v = 1 } }, session:query "SELECT v FROM t")
  end)

  it("that is cancelled while writing changes nothing", function()
    limit(200)
    for _, filter in ipairs { "id = 0", "true" } do
      assert.equal("57014", state_of("UPDATE t SET v = length(pg_sleep(60 * (1 - id))::text) + 1 WHERE " .. filter))
    end
    limit(0)
    assert.same({ { v = 0 }, { v = 0 } }, session:query "SELECT v FROM t")
  end)

  it("on a stalled server costs that one connection", function()
    -- A healthy server ends a reader that sits in its commit gate, on purpose. consistent_reads_spec covers that.
    w.engine.pools.consistent_reads = false
    local healthy = backend(1)
    assert(session:query "SELECT * FROM t")
    stall(0)
    limit(TIME_TO_SEND)
    local _, message, sqlstate = session:query "SELECT * FROM t"
    assert.same({ "57014", 'data source "ds_0": ' .. TIMEOUT .. ": the server did not answer" }, { sqlstate, message })
    limit(0)
    assert.equal(healthy, backend(1))
    assert.not_equal(stopped, backend(0))
  end)

  it("that writes on a stalled server has an unknown outcome", function()
    assert(session:query "UPDATE t SET v = 1 WHERE id = 0")
    stall(0)
    limit(TIME_TO_SEND)
    assert.equal("08007", state_of "UPDATE t SET v = 1 WHERE id = 0")
  end)

  it("finishes a commit that runs out of time after its commit point", function()
    assert(session:query "UPDATE t SET v = 1; COMMIT; BEGIN; UPDATE t SET v = 2")
    local connection, deadline = session.dispatcher.transaction.branch_on.ds_1.connection, session.dispatcher.deadline
    function connection:queue(sql, ...)
      if sql:find "^COMMIT PREPARED" then deadline:set(0) end
      return getmetatable(self).queue(self, sql, ...)
    end
    assert(session:query "COMMIT")
    assert.equal(0, deadline.seconds)
    assert.same({ { "2" } }, w:on("ds_1", "SELECT v FROM t").rows)
  end)

  it("does not wait for a connection beyond its limit", function()
    local holders = { w.engine:session(), w.engine:session() }
    for _, holder in ipairs(holders) do assert(holder:query "BEGIN; SELECT * FROM t WHERE id = 0") end
    limit(100)
    together(function() assert.equal("57014", state_of "SELECT * FROM t WHERE id = 0") end)
    for _, holder in ipairs(holders) do holder:close() end
    local listener = move_ds_0()
    assert.equal("57014", state_of "SELECT * FROM t WHERE id = 0")
    listener:close()
  end)

  it("can be cancelled from another coroutine, even on a stalled server", function()
    assert.is_false(session:cancel())
    limit(0)
    together(function()
      assert.same({ nil, "canceling statement due to user request", "57014" }, { session:query(SLOW) })
    end, function()
      eventually("both servers slept", function() return sleepers() == 2 end)
      assert.is_true(session:cancel())
    end)
    assert.equal(0, sleepers())
    stall(0)
    local stalled = w.engine.pools.named.ds_0.idle[1]
    together(function() assert.equal("57014", state_of "SELECT * FROM t") end, function()
      -- Cancelled any sooner, the statement would leave the stalled connection in the pool.
      eventually("the statement was sent", function() return stalled.channel.waiting end)
      assert.is_true(session:cancel())
    end)
    assert.is_true(stalled:is_closed())
    assert(session:query "SELECT * FROM t")
  end)

  it("fails only if it needs the source that is down, and reads a broadcast table elsewhere", function()
    assert(w.engine:query "SELECT v FROM copied")
    move_ds_0():close()
    assert.same({ { v = 7 } }, w.engine:query "SELECT v FROM copied")
    for _, opening in ipairs { "BEGIN", "COMMIT" } do
      assert(session:query(opening))
      assert.same({ { v = 7 } }, session:query "SELECT v FROM copied")
      assert.same({ { v = 0 } }, session:query "SELECT v FROM t WHERE id = 1")
    end
    for _, sql in ipairs { "SELECT * FROM t", "SELECT v FROM copied FOR UPDATE", "DELETE FROM copied" } do
      local _, message, sqlstate = session:query(sql)
      assert.equal("08001", sqlstate)
      assert.matches('^data source "ds_0"', message)
    end
  end)

  it("reads a broadcast table where its transaction already is", function()
    assert(session:query "BEGIN; SELECT * FROM t WHERE id = 1; SELECT * FROM copied")
    assert.is_nil(session.dispatcher.transaction.branch_on.ds_0)
  end)

  it("does not wait for a silent source while another does", function()
    local listener, pool = move_ds_0()
    pool.source.pool.connect_timeout = 0.2
    local messages = {}
    local function read() table.insert(messages, (select(2, w.engine:query "SELECT * FROM t WHERE id = 0"))) end
    read()
    together(read, read)
    listener:close()
    assert.matches("another is under way$", messages[2])
    assert.matches("timeout$", messages[3])
  end)

  it("is sent again after a dead pooled connection only if it reads", function()
    local function kill_unseen()
      local pid = backend(0)
      w.engine.pools.named.ds_0.idle[1].resume = function() return true end
      w:on("ds_0", "SELECT pg_terminate_backend($1, 10000)", { pid })
    end
    for _, sql in ipairs { "SELECT v FROM t WHERE id = 0", "SELECT sum(v) AS v FROM t" } do
      kill_unseen()
      assert.same({ { v = 0 } }, session:query(sql))
    end
    -- With the plan cached and the clock stopped, no read of the catalog meets the dead connection first.
    local clock = w.engine.pools.host
    local now, stopped_at = clock.now, clock.now()
    finally(function() clock.now = now end)
    function clock.now() return stopped_at end
    assert(session:query "UPDATE t SET v = v + 0 WHERE id = 0")
    kill_unseen()
    assert.is_nil((session:query "UPDATE t SET v = v + 1 WHERE id = 0"))
    assert.same({ { v = 0 } }, session:query "SELECT v FROM t WHERE id = 0")
  end)
end)
