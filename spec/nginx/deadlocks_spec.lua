-- Deadlocks that span data sources, pools and hosts. The sources are databases of one server.
local cqueues = require "cqueues"
local moonshard = require "moonshard"
local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local shop = require "spec.support.shop"

-- Every wait here ends by then, so a lock that is never freed fails the spec and does not hang it.
local PATIENCE_SECONDS = 30

describe("deadlocks", function()
  local server, rules, databases, engines
  local open = {}

  -- Item n is on ds_(n % 2).
  local function touch(session, id)
    return select(3, session:query("UPDATE item SET note = 'x' WHERE owner = $1", id)) or "ok"
  end

  local function begun(engine, ...)
    local session = engine:session()
    open[#open + 1] = session
    assert(session:query "BEGIN")
    for _, id in ipairs { ... } do assert.equal("ok", touch(session, id)) end
    return session
  end

  local function backends(condition)
    local sql = "SELECT count(*) FROM pg_stat_activity WHERE datname IN ($1, $2) AND " .. condition
    return tonumber(server:query(databases[1], sql, { databases[1], databases[2] }).rows[1][1])
  end

  local function await_lock_waits(count)
    nginx.eventually("the sessions wait", function() return backends "wait_event_type = 'Lock'" >= count end)
  end

  -- Runs the functions at once, and returns their answers in order.
  local function together(...)
    local loop, answers = cqueues.new(), {}
    for i, fn in ipairs { ... } do loop:wrap(function() answers[i] = fn() end) end
    assert(loop:loop(2 * PATIENCE_SECONDS))
    assert(loop:empty(), "still waiting")
    return answers
  end

  local function sorted(list)
    table.sort(list)
    return list
  end

  local function then_commit(session, id)
    return function()
      local state = touch(session, id)
      assert(session:query "COMMIT")
      return state
    end
  end

  setup(function()
    server = postgres.shared()
    rules, databases = shop.new({ server, server }, "maxPoolSize: 3")
    rules = rules .. ("props: {statement-timeout-milliseconds: %d}\n"):format(1000 * PATIENCE_SECONDS)
    local path = process.write_file(os.tmpname(), rules)
    -- They share nothing but the databases, as two hosts do.
    engines = { assert(moonshard.load(path)), assert(moonshard.load(path)) }
    os.remove(path)
    for id = 0, 11 do assert(engines[1]:query("INSERT INTO item (id, owner) VALUES ($1, $2)", id, id)) end
  end)
  -- What a failed test has left open would hold up the next ones.
  after_each(function()
    while open[1] do table.remove(open):close() end
  end)
  teardown(function()
    for _, engine in ipairs(engines) do engine:close() end
  end)

  it("get one victim in each cycle, among hosts, and leave bystanders and their settings alone", function()
    local a, b, c = begun(engines[1], 0), begun(engines[2], 1), begun(engines[1], 2)
    local bystander = begun(engines[2], 3)
    assert(bystander:query "SET LOCAL application_name = 'mine'")
    local answers = together(then_commit(a, 1), then_commit(b, 2), function()
      await_lock_waits(3)
      return then_commit(c, 0)()
    end, function()
      assert.equal("ok", touch(bystander, 0))
      local row = bystander:query("SELECT current_setting('application_name') || current_setting('lock_timeout') AS s "
        .. "FROM item WHERE owner = 0")[1]
      assert(bystander:query "COMMIT")
      return row.s
    end)
    assert.equal("mine0", table.remove(answers))
    assert.same({ "40P01", "ok", "ok" }, sorted(answers))
  end)

  it("free the victim's advisory and row locks at once, back to its savepoint", function()
    local function lock(session, id)
      return select(3, session:query("SELECT FROM item WHERE owner = $1 FOR UPDATE", id)) or "ok"
    end
    -- Looking the function up later would release the engine's savepoint on ds_1. Whoever waits for a row that was
    -- locked under a released savepoint waits for the whole transaction.
    assert(engines[2]:query "SELECT pg_advisory_xact_lock(7)")
    local a, b = begun(engines[1], 4), begun(engines[2], 5)
    assert(a:query "SAVEPOINT s; SELECT pg_advisory_xact_lock(7)")
    assert(b:query "SAVEPOINT s")
    assert.equal("ok", lock(b, 1))
    local answers = together(function() return lock(a, 1) end,
      function() return select(3, b:query "SELECT pg_advisory_xact_lock(7)") or "ok" end)
    local victim, kept = answers[1] == "ok" and b or a, answers[1] == "ok" and 5 or 4
    assert.same({ "40P01", "ok" }, sorted(answers))
    assert(victim:query "ROLLBACK TO s")
    assert.equal("55P03", select(3, engines[1]:query("SELECT FROM item WHERE owner = $1 FOR UPDATE NOWAIT", kept)))
    assert(a:query "ROLLBACK")
    assert(b:query "ROLLBACK")
  end)

  it("do not come of a failed statement whose own savepoint hides the user's", function()
    local a, b = begun(engines[1], 4), begun(engines[2])
    assert(a:query "SAVEPOINT s; SELECT pg_advisory_xact_lock(7)")
    assert.equal("22012", select(3, a:query("SELECT 1 / (owner - 4) FROM item WHERE owner = $1", 4)))
    assert.is_true(b:query("SELECT pg_try_advisory_xact_lock(7) AS got")[1].got)
    assert.equal("25P02", select(3, a:query "SELECT 1"))
    assert(a:query "ROLLBACK TO s")
    assert.equal("ok", touch(a, 4))
  end)

  it("do not come of a wait that gives up within a second, as DDL's attempts do", function()
    local a, b = begun(engines[1], 0), begun(engines[2], 1)
    assert(b:query "SET LOCAL lock_timeout = 700")
    assert.same({ "ok", "55P03" }, together(then_commit(a, 1), function()
      nginx.eventually("the search has begun", function()
        return backends "wait_event_type = 'Lock' AND clock_timestamp() - query_start > '1 s'" > 0
      end)
      return then_commit(b, 0)()
    end))
  end)

  it("are found when DDL keeps trying under a session's advisory lock", function()
    local a, b = begun(engines[1]), begun(engines[2], 1)
    assert(a:query "COMMIT; SELECT pg_advisory_lock(8)")
    local function then_end(session, sql)
      return function()
        local state = select(3, session:query(sql)) or "ok"
        session:close()
        return state
      end
    end
    assert.same({ "40P01", "ok" }, sorted(together(then_end(a, "ALTER TABLE item ALTER note DROP DEFAULT"),
      then_end(b, "SELECT pg_advisory_xact_lock(8)"))))
  end)

  it("are found while a large statement is still being sent", function()
    local function write(session, id)
      return function()
        local rows, note = {}, ("x"):rep(2 ^ 23)
        -- The first statement waits, and the rest of the pipeline is not read meanwhile.
        rows[1] = { source = "ds_" .. id, sql = ("SELECT pg_advisory_xact_lock(%d)"):format(id) }
        rows[2] = { source = "ds_" .. id, sql = "SELECT length($1::text)", params = { note } }
        session.dispatcher.deadline:set(PATIENCE_SECONDS)
        local ok, failure = pcall(session.dispatcher.run, session.dispatcher, rows)
        session:close()
        return ok and "ok" or failure.sqlstate
      end
    end
    local sessions = { begun(engines[1]), begun(engines[2]) }
    for id = 0, 1 do
      local sql = ("SELECT pg_advisory_xact_lock(%d)"):format(id)
      sessions[id + 1].dispatcher:run { { source = "ds_" .. id, sql = sql } }
    end
    assert.same({ "40P01", "ok" }, sorted(together(write(sessions[1], 1), write(sessions[2], 0))))
  end)

  it("do not come of pools that are taken in both orders", function()
    local work, expected = {}, {}
    for id = 0, 5 do work[id + 1], expected[id + 1] = then_commit(begun(engines[1], id), 11 - id), "ok" end
    assert.same(expected, together(unpack(work)))
    for _, pool in pairs(engines[1].pools.named) do
      assert.same({ 0, 0, true }, { pool.in_use, pool.slots.overflow, #pool.idle <= 3 })
    end
  end)

  it("do not come of a pool whose users all wait, through another host, for the one who asks", function()
    local holder, middle = begun(engines[1], 0), begun(engines[2], 1)
    local function queue() return then_commit(begun(engines[1]), 1)() end
    assert.same({ "ok", "ok", "ok", "ok", "ok" }, together(then_commit(middle, 0), queue, queue, queue, function()
      await_lock_waits(4)
      return then_commit(holder, 3)()
    end))
  end)

  it("are not assumed of a pool whose users wait for somebody else", function()
    local holder, outsider, pool = begun(engines[1], 0), begun(engines[2], 1), engines[1].pools.named.ds_1
    local function queue() return then_commit(begun(engines[1]), 1)() end
    local answers = together(queue, queue, queue, function()
      await_lock_waits(3)
      return then_commit(holder, 3)()
    end, function()
      await_lock_waits(3)
      -- Until the detector has read the waits twice.
      local detector, passes, last = engines[1].pools.deadlocks, 0, nil
      while passes < 4 do
        cqueues.sleep(0.01)
        if detector.running_until ~= last then passes, last = passes + 1, detector.running_until end
      end
      local in_use = pool.in_use
      assert(outsider:query "COMMIT")
      return in_use
    end)
    assert.same({ "ok", "ok", "ok", "ok", 3 }, answers)
  end)

  it("are ended in nginx too, in pools and in locks", function()
    local host = nginx.start { rules = rules }
    finally(function() host:stop() end)
    local pools, locks = host:run(function()
      local function cross(ids, other)
        local sessions, threads, states = {}, {}, {}
        local function update(session, id)
          return select(3, session:query("UPDATE item SET note = 'y' WHERE owner = $1", id)) or "ok"
        end
        local ready = 0
        for i, id in ipairs(ids) do
          threads[i] = ngx.thread.spawn(function()
            sessions[i] = engine:session()
            assert(sessions[i]:query "BEGIN")
            update(sessions[i], id)
            ready = ready + 1
            while ready < #ids do ngx.sleep(0.01) end
            states[i] = update(sessions[i], other - id)
            sessions[i]:close()
          end)
        end
        for _, thread in ipairs(threads) do assert(ngx.thread.wait(thread)) end
        table.sort(states)
        return table.concat(states, " ")
      end
      -- The first use of the table reads its definition, which takes connections of its own.
      assert(engine:query "UPDATE item SET note = 'y'")
      return cross({ 0, 1, 2, 3, 4, 5 }, 11), cross({ 0, 1 }, 1)
    end)
    assert.same({ "ok ok ok ok ok ok", "40P01 ok" }, { pools, locks })
  end)
end)
