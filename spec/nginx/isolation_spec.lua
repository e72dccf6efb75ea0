-- However a request ends, the next one gets nothing of it, and its connections come back.
local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"
local shop = require "spec.support.shop"

-- Nothing may depend on the collector, nor on `require` in a worker.
local INIT = [[
  kept = { init = { engine:query("SELECT 1") } }
  table.insert(package.loaders, 1, function(name) error("a worker required " .. name) end)
  function in_use() return engine.pools.named.ds_0.in_use + engine.pools.named.ds_1.in_use end
  function kill_after(seconds, fn)
    local thread = ngx.thread.spawn(fn)
    ngx.sleep(seconds)
    assert(ngx.thread.kill(thread))
  end
  function kill_when(flag, fn)
    local thread = ngx.thread.spawn(fn)
    repeat ngx.sleep(0.01) until kept[flag]
    kept[flag] = nil
    assert(ngx.thread.kill(thread))
  end
  function write_both(session)
    assert(session:query("SET TIME ZONE 'Asia/Tokyo'"))
    assert(session:query("INSERT INTO item VALUES (1, 1), (2, 2)"))
  end
  function begun()
    local session = engine:session()
    assert(session:query("BEGIN"))
    write_both(session)
    return session
  end
  SLEEP, MANY = "SELECT pg_sleep(600)", "SELECT generate_series(1, 100000000)"
]]

-- Asked for the status of a thread whose request has ended, nginx reads freed memory, but only rarely crashes.
local THREAD_GUARD = [[
  local running, status, request_of = coroutine.running, coroutine.status, {}
  function coroutine.running()
    -- OpenResty's LuaJIT also gives the main thread, as Lua 5.2 does.
    local thread, is_main = running()
    if thread and not is_main then request_of[thread] = ngx.var.connection end
    return thread, is_main
  end
  function coroutine.status(thread)
    if request_of[thread] == ngx.var.connection then return status(thread) end
    ngx.log(ngx.ALERT, "asked for the status of another request's thread")
    return "dead"
  end
]]

local HTTP = [[
  init_worker_by_lua_block {
    collectgarbage("stop")
    collectgarbage = function() error("the collector was called") end
    kept.init_worker = { engine:query("SELECT 1") }
  }
]]

local LOCATIONS = [[
  location = /tidy {
    lua_check_client_abort on;
    content_by_lua_block {
      ngx.ctx.session = begun()
      ngx.ctx.session:query(SLEEP)
    }
    log_by_lua_block { kept.tidied = { pcall(ngx.ctx.session.close, ngx.ctx.session) } }
  }
  location = /phases {
    set_by_lua_block $unused { kept.set = { engine:query("SELECT 1") } }
    access_by_lua_block { ngx.ctx.session = begun() }
    content_by_lua_block { ngx.print(#assert(ngx.ctx.session:query("SELECT FROM item"))) }
    header_filter_by_lua_block { kept.header_filter = { engine:query("SELECT 1") } }
    body_filter_by_lua_block { kept.body_filter = { engine:query("SELECT 1") } }
    log_by_lua_block {
      kept.log = { ngx.ctx.session:query("SELECT 1") }
      ngx.ctx.session:close()
    }
  }
]]

describe("in nginx, with one connection to each source,", function()
  local database, databases, server

  local function count(sql)
    return tonumber(database:query("postgres", sql .. " AND datname = ANY($1)", { databases }).rows[1][1])
  end

  local function await_backends(condition, number)
    nginx.eventually(condition, function()
      return count("SELECT count(*) FROM pg_stat_activity WHERE " .. condition) == number
    end)
  end

  local function await_sleeper()
    await_backends("wait_event = 'PgSleep'", 1)
  end

  local function check_clean()
    local rows, zone = server:run(function()
      return assert(engine:query("SELECT count(*), 7 AS own FROM item")),
        assert(engine:query("SELECT current_setting('TimeZone') AS zone"))[1].zone
    end)
    assert.same({ { count = 0, own = 7 } }, rows)
    assert.equal("UTC", zone)
    await_backends("state <> 'idle'", 0)
    await_backends("pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory')", 0)
    assert.same({ 0, 0 }, { server:run(function() return in_use(), #engine.pools.streams end) })
    assert.is_nil(server:log():match("[^\n]*%[alert%][^\n]*"))
  end

  setup(function()
    local rules
    database = postgres.shared()
    rules, databases = shop.new({ database, database }, "maxPoolSize: 1, maxWaiting: 3, connectionTimeout: 20000")
    server = nginx.start { rules = rules, init = INIT .. THREAD_GUARD, http = HTTP, server = LOCATIONS }
  end)
  teardown(function() server:stop() end)

  for _, case in ipairs {
    { "a forgotten close", function() kept.session = begun() end },
    { "ngx.exit in a transaction", function()
      engine:transaction(function(session)
        write_both(session)
        ngx.exit(204)
      end)
    end, 204 },
    { "a Lua error", function() error(begun() and "on purpose") end, 500 },
    { "a Lua error under a session-level advisory lock", function()
      kept.session = engine:session()
      assert(kept.session:query("SELECT pg_advisory_lock(1)"))
      assert(kept.session:query("SELECT count(*) FROM item"))
      error("on purpose")
    end, 500 },
    { "a thread killed under a session-level advisory lock", function()
      local session = engine:session()
      assert(session:query("SELECT pg_advisory_lock(1)"))
      kill_when("asleep", function() session:query(SLEEP) end)
      session:close()
      assert(in_use() == 0)
    end, sleeps = true },
    { "a loop over rows that is left", function()
      for row in engine:session():rows(MANY) do
        if row then break end
      end
    end },
    { "ngx.exit in a loop over rows", function()
      for _ in engine:session():rows(MANY) do ngx.exit(204) end
    end, 204 },
    { "a thread killed in a query", function()
      kill_when("asleep", function() engine:query(SLEEP) end)
      assert(engine:query("SELECT 1 AS n")[1].n == 1)
    end, sleeps = true },
    { "a thread killed in a transaction, whose rows its request then writes", function()
      kill_when("written", function()
        engine:transaction(function(session)
          write_both(session)
          kept.written = true
          ngx.sleep(600)
        end)
      end)
      assert(engine:query("INSERT INTO item VALUES (1, 1), (2, 2)"))
      assert(engine:query("DELETE FROM item"))
    end },
    { "a thread killed in a session that its parent then closes", function()
      local session = begun()
      kill_when("asleep", function() session:query(SLEEP) end)
      assert(select(2, pcall(session.query, session, "COMMIT")):find("killed in a statement: close it"))
      session:close()
      assert(in_use() == 0 and session:query("SELECT count(*) FROM item")[1].count == 0)
    end, sleeps = true },
    { "threads killed in the queue", function()
      local session = begun()
      for _ = 1, 5 do
        kill_after(0.01, function() engine:query("SELECT FROM item") end)
        kill_after(0.01, function() engine:session():rows("SELECT FROM item") end)
      end
      local granted = ngx.thread.spawn(function() engine:query("SELECT FROM item") end)
      session:close()
      ngx.thread.kill(granted)
    end },
    { "a thread killed at each wait of connecting and loading the catalog", function()
      for waits = 0, 30 do
        engine.schema_cache:forget()
        for _, pool in pairs(engine.pools.named) do
          if waits % 2 == 0 and pool.idle[1] then pool.idle[1].opened_at = -math.huge end
        end
        local thread = ngx.thread.spawn(function() engine:query("SELECT count(*) FROM item") end)
        for _ = 1, waits do ngx.sleep(0.001) end
        ngx.thread.kill(thread)
        assert(engine:query("SELECT count(*) FROM item"))
      end
    end },
    { "a thread killed while it sends a large pipeline", function()
      local large = { source = "ds_0", sql = "SELECT length($1)", params = { ("x"):rep(2 ^ 24) } }
      kill_when("asleep", function() engine:session().dispatcher:run { { source = "ds_0", sql = SLEEP }, large } end)
    end, sleeps = true },
    { "a thread killed after it has sent a large statement", function()
      kill_when("asleep", function() engine:query(SLEEP .. ", length($1)", ("x"):rep(2 ^ 24)) end)
    end, sleeps = true },
  } do
    it("nothing is left of " .. case[1], function()
      local request = server:begin(case[2])
      if case.sleeps then
        await_sleeper()
        server:run(function() kept.asleep = true end)
      end
      local _, status = request:response()
      assert.equal(case[3] or 200, status, server:log():sub(-1500))
      check_clean()
    end)
  end

  it("a request that has the address of an ended one leaves that one's threads alone", function()
    local function leave_a_transaction()
      local address = tostring(require("resty.core.base").get_request())
      kept.has_same_address, kept.address = kept.has_same_address or address == kept.address and in_use() > 0, address
      -- nginx uses a request's first thread again, but not the others.
      ngx.thread.wait(ngx.thread.spawn(function()
        engine:transaction(function(session)
          write_both(session)
          ngx.exit(204)
        end)
      end))
    end
    nginx.eventually("nginx used an address again", function()
      for _ = 1, 5 do assert.equal(204, select(2, server:begin(leave_a_transaction):response())) end
      return server:run(function() return kept.has_same_address end)
    end)
    check_clean()
  end)

  it("a client's abort cancels its query, and serves those who wait", function()
    local leaver = server:begin(function() begun():query(SLEEP) end)
    await_sleeper()
    local impatient = server:begin(function() engine:query("SELECT FROM item") end)
    local waiter = server:begin(function() return engine:query("SELECT count(*) FROM item") end)
    impatient:abort()
    leaver:abort()
    assert.same({ { count = 0 } }, waiter:results())
    check_clean()
  end)

  -- A server also ignores a request that comes before it has begun the statement, but that cannot be timed.
  describe("a query that outlives the first requests to cancel", function()
    setup(function()
      database:query(databases[1], [[
        CREATE FUNCTION deaf_for(seconds float) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
          BEGIN PERFORM pg_sleep(600); EXCEPTION WHEN query_canceled THEN NULL; END;
          DECLARE until timestamptz = clock_timestamp() + seconds * interval '1s'; BEGIN
            WHILE clock_timestamp() < until LOOP
              BEGIN PERFORM pg_sleep_until(until); EXCEPTION WHEN query_canceled THEN NULL; END;
            END LOOP;
          END;
          PERFORM pg_sleep(600);
        END $$]])
    end)

    it("is stopped after its client's abort", function()
      local leaver = server:begin(function() engine:query("SELECT deaf_for(0)") end)
      await_sleeper()
      leaver:abort()
      check_clean()
    end)

    it("is stopped after its statement has given the server up", function()
      assert.equal("57014", server:run(function()
        return select(3, engine:query("SET statement_timeout = 300; SELECT deaf_for(1.2)"))
      end))
      check_clean()
    end)
  end)

  it("the log phase can close a session whose client left in mid-statement", function()
    local leaver = server:send("/tidy")
    await_sleeper()
    leaver:abort()
    assert.same({ true }, nginx.eventually("it was closed", function()
      return server:run(function() return kept.tidied or false end)
    end))
    check_clean()
  end)

  it("a full queue refuses at once, and the others are served in order", function()
    assert.same({ "53300", { 1, 2, 3 } }, { server:run(function()
      -- Planned beforehand, so that the threads wait for the pool and not for the catalog.
      local function echo(n) return engine:query(("SELECT %d AS n"):format(n))[1].n end
      echo(0)
      local session, threads, order = begun(), {}, {}
      for i = 1, 3 do
        threads[i] = ngx.thread.spawn(function() table.insert(order, echo(i)) end)
      end
      local _, _, sqlstate = engine:query("SELECT 1")
      session:close()
      for i = 1, 3 do assert(ngx.thread.wait(threads[i])) end
      return sqlstate, order
    end) })
  end)

  it("a session or its rows cannot be used by another request, during its own or after", function()
    local function intrude()
      local _, of_query = pcall(kept.session.query, kept.session, "COMMIT")
      local _, of_rows = pcall(function() repeat until not kept.rows() end)
      kept.session:close()
      return of_query:match("belongs to another request"), of_rows:match("belongs to another request")
    end
    local owner = server:begin(function()
      kept.session, kept.go_on = begun(), false
      kept.rows = kept.session:rows("SELECT generate_series(1, 100000)")
      repeat ngx.sleep(0.01) until kept.go_on
      return kept.session:query("SELECT count(*) FROM item")[1].count
    end)
    nginx.eventually("it has rows", function() return server:run(function() return kept.rows ~= nil end) end)
    local refusals = { "belongs to another request", "belongs to another request" }
    assert.same(refusals, { server:run(intrude) })
    server:run(function() kept.go_on = true end)
    assert.equal(2, owner:results())
    assert.same(refusals, { server:run(intrude) })
    check_clean()
  end)

  it("a request that waits leaves another's stream alone", function()
    local reader = server:begin(function()
      local rows = 0
      for _ in engine:session():rows("SELECT generate_series(1, 200000)") do
        rows, kept.reading = rows + 1, true
        while not kept.has_waited do ngx.sleep(0.01) end
      end
      return rows
    end)
    assert.equal(1, server:run(function()
      repeat ngx.sleep(0.01) until kept.reading
      local waiter = ngx.thread.spawn(function() return engine:query("SELECT 1 AS n")[1].n end)
      kept.has_waited = true
      return select(2, ngx.thread.wait(waiter))
    end))
    assert.equal(200000, reader:results())
  end)

  it("a session may go from thread to thread of its request", function()
    assert.equal(2, server:run(function()
      local _, session = assert(ngx.thread.wait(ngx.thread.spawn(begun)))
      kill_after(0.1, function() engine:query("SELECT 1") end)
      return session:query("SELECT count(*) FROM item")[1].count
    end))
    check_clean()
  end)

  it("a phase without sockets is named", function()
    assert.equal("2", (server:get("/phases")))
    for _, phase in ipairs { "init", "init_worker", "set", "header_filter", "body_filter", "log" } do
      assert.matches(("no sockets in the %s phase"):format(phase), server:run(function(name)
        return kept[name][2]
      end, phase))
    end
    check_clean()
  end)

  it("other requests are served while a query runs", function()
    local sleeper = server:begin(function() engine:query(SLEEP) end)
    await_sleeper()
    assert.equal(0, server:run(function() return #assert(engine:query("SELECT FROM item WHERE owner = 1")) end))
    sleeper:abort()
    check_clean()
  end)

  it("a commit that is stopped at any wait ends whole or absent, by recovery on a timer", function()
    local stopped = server:run(function()
      assert(engine:query("SELECT 1"))
      local Socket = getmetatable(engine.pools.named.ds_0.idle[1].channel.socket)
      local receive, stopped = Socket.receive, 0
      for waits = 1, math.huge do
        local left, thread, outcome = waits, nil, nil
        assert(engine:query("SELECT count(*) FROM item"))
        thread = ngx.thread.spawn(function()
          local session = engine:session()
          assert(session:query("BEGIN; INSERT INTO item VALUES (" .. waits .. ", 0), (-" .. waits .. ", 1)"))
          kept.session = session
          function Socket.receive(...)
            if coroutine.running() == thread then left = left - 1 end
            if left == 0 and coroutine.running() == thread then ngx.sleep(600) end
            return receive(...)
          end
          outcome = assert(session:query("COMMIT"))
        end)
        repeat ngx.sleep(0.005) until left == 0 or outcome
        Socket.receive = receive
        if outcome then return stopped end
        ngx.thread.kill(thread)
        kept.session:close()
        stopped = stopped + 1
      end
    end)
    assert.is_true(stopped >= 3)
    nginx.eventually("recovery ran", function()
      return count("SELECT count(*) FROM (SELECT database AS datname FROM pg_prepared_xacts) AS x WHERE true") == 0
    end)
    local totals = server:run(function() return engine:query("SELECT sum(id)::int, count(*) FROM item")[1] end)
    assert.equal(0, totals.sum)
    assert.is_true(totals.count > 2)
  end)
end)

describe("an idle connection in nginx", function()
  for _, limit in ipairs { "idleTimeout: 200", "maxLifetime: 500" } do
    it("is closed at its limit, with no further request: " .. limit, function()
      local database = postgres.shared()
      local server = nginx.start { rules = shop.new({ database, database }, limit) }
      finally(function() server:stop() end)
      local pid = server:run(function() return engine:query("SELECT pg_backend_pid() AS pid")[1].pid end)
      nginx.eventually("it was closed", function()
        return not database:query("postgres", "SELECT FROM pg_stat_activity WHERE pid = $1", { pid }).rows[1]
      end)
      assert.same({ { n = 1 } }, server:run(function() return engine:query("SELECT 1 AS n") end))
      assert.equal("", server:log())
    end)
  end
end)
