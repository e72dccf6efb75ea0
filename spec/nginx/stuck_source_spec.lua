local cqueues = require "cqueues"
local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local moonshard = require "moonshard"

local RULES = [[
dataSources:
  ds_0: { url: "%s", maxPoolSize: 2, connectionTimeoutMilliseconds: 3000 }
  ds_1: { url: "%s", maxPoolSize: 2 }
rules:
- !SHARDING
  tables:
    t:
      actualDataNodes: ds_${0..1}.t
      databaseStrategy: { standard: { shardingColumn: id, shardingAlgorithmName: by_id } }
  shardingAlgorithms:
    by_id: { type: INLINE, props: { algorithm-expression: "ds_${id %% 2}" } }
]]
local HEALTHY, STUCK = "SELECT v FROM t WHERE id = 1", "SELECT v FROM t WHERE id = 0"

-- ds_0, which is the default source, is the one that gets stuck.
describe("a source that stops answering", function()
  local own, server, engine, paused

  local function signal(name)
    for _, pid in ipairs(paused) do process.run { "kill", name, pid } end
  end

  local function pause()
    local main = process.read_file(own.directory .. "/data/postmaster.pid"):match "%d+"
    paused = { main }
    signal "-STOP"
    for pid in process.read_file(("/proc/%s/task/%s/children"):format(main, main)):gmatch "%d+" do
      table.insert(paused, pid)
    end
    signal "-STOP"
  end

  local function state_of(sql)
    return select(3, _G.engine:query(sql)) or "ok"
  end

  local function url(of)
    return ("postgresql://%s:%s@%s:%d/%s"):format(of.user, of.password, of.host, of.port, of:fresh_database())
  end

  setup(function()
    own, paused = postgres.start(), {}
    server = nginx.start { rules = RULES:format(url(own), url(postgres.shared())) }
    engine = assert(moonshard.load(server.folder .. "/rules.yaml"))
    assert(engine:query "CREATE TABLE t (id int PRIMARY KEY, v int)")
    assert(engine:query "INSERT INTO t VALUES (0, 0), (1, 0)")
  end)
  after_each(function()
    signal "-CONT"
    nginx.eventually("nginx uses the source again", function() return server:run(state_of, STUCK) == "ok" end)
    nginx.eventually("the engine uses it again", function() return engine:query(STUCK) end)
  end)
  teardown(function()
    engine:close()
    server:stop()
    own:stop()
  end)

  it("is not mistaken for a slow query", function()
    assert.equal("ok", server:run(state_of, "SELECT pg_sleep(6.5) FROM t WHERE id = 0"))
  end)

  it("fails its waiters with no statement timeout, and they keep nobody from the other source", function()
    assert.equal("ok", server:run(state_of, "SELECT sum(v) FROM t"))
    pause()
    local waiters = {}
    for i = 1, 6 do
      waiters[i] = server:begin(function(first, second)
        local _, _, sqlstate = _G.engine:transaction(function(session)
          assert(session:query(first))
          _G.holders = (_G.holders or 0) + 1
          return session:query(second)
        end)
        _G.ended = (_G.ended or 0) + 1
        return sqlstate
      end, HEALTHY, STUCK)
      -- Four can have a connection to ds_1 at once only if two have given up their slots.
      if i == 4 then
        nginx.eventually("four got past ds_1", function() return server:run(function() return _G.holders == 4 end) end)
        assert.is_true(server:run(function() return (_G.ended or 0) < 2 end))
      end
    end
    assert.equal("ok", server:run(state_of, HEALTHY))
    for _, waiter in ipairs(waiters) do assert.matches("^08", (waiter:results())) end
  end)

  it("fails a statement that is too large to be sent to it, on both hosts", function()
    local LENGTH = "SELECT length($1) FROM t WHERE id = 0"
    assert(engine:query(LENGTH, "x"))
    local session = engine:session()
    finally(function() session:close() end)
    assert(session:query("BEGIN; " .. STUCK))
    local waiter = server:begin(function(sql)
      return _G.engine:transaction(function(inner)
        assert(inner:query(sql, "x"))
        _G.is_ready = true
        while _G.is_ready do _G.ngx.sleep(0.01) end
        return inner:query(sql, ("x"):rep(3e7))
      end)
    end, LENGTH)
    nginx.eventually("it began", function() return server:run(function() return _G.is_ready or false end) end)
    pause()
    server:run(function() _G.is_ready = false end)
    local expected = "while sending: the server has stopped answering"
    assert.matches(expected, (select(2, session:query(LENGTH, ("x"):rep(3e7)))))
    assert.matches(expected, (select(2, waiter:results())))
  end)

  it("leaves the outcome of a commit unknown, and then lets one statement at a time try", function()
    local session = engine:session()
    finally(function() session:close() end)
    assert(session:query "BEGIN; UPDATE t SET v = v + 1 WHERE id = 0")
    pause()
    local _, message, sqlstate = session:query "COMMIT"
    assert.equal("08007", sqlstate)
    assert.matches("stopped answering", message)
    local controller, refused = cqueues.new(), 0
    for _ = 1, 3 do
      controller:wrap(function()
        if select(2, engine:query(STUCK)):find "another is under way" then refused = refused + 1 end
      end)
    end
    assert(controller:loop())
    assert.equal(2, refused)
  end)

  it("is not waited for by the catalog reads of a statement on the other source", function()
    -- With this much patience, the source is not given up for ten seconds.
    local fresh = assert(moonshard.load(server.folder .. "/rules.yaml"))
    finally(function() fresh:close() end)
    local source = fresh.rules.source_named.ds_0
    source.pool.connect_timeout = 60
    assert(fresh:query "SELECT sum(v) FROM t")
    pause()
    for _, each in ipairs { fresh, assert(moonshard.load(server.folder .. "/rules.yaml")) } do
      each.schema_cache:forget()
      assert.same({ { v = 0 } }, each:query "SELECT abs(v) AS v FROM t WHERE id = 1")
      assert.is_false(require("moonshard.pg.health").is_silent(each.rules.source_named.ds_0))
      each:close()
    end
  end)
end)
