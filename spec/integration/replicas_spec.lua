local Engine = require "moonshard.engine"
local config = require "moonshard.config"
local host = require "moonshard.standalone.host"
local postgres = require "spec.support.postgres"
local registry = require "moonshard.registry"
local sandbox = require "moonshard.sandbox.postgres"

local RULES = [[
rules:
- !SHARDING
  tables:
    t:
      actualDataNodes: g${0..1}.t_${0..1}
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: two}}
      tableStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: half}}
  shardingAlgorithms:
    two: {type: MOD, props: {sharding-count: 2}}
    half: {type: INLINE, props: {algorithm-expression: "t_${id.intdiv(2) % 2}"}}
- !READWRITE_SPLITTING
  dataSourceGroups:
    g0: {writeDataSourceName: p0, readDataSourceNames: [a0, b0], loadBalancerName: it}
    g1: {writeDataSourceName: p1, readDataSourceNames: [a1]}
  loadBalancers:
    it: ]]

-- Each member has an application_name of its own.
local WHO = "current_setting('application_name')"
local POINT = "SELECT " .. WHO .. " AS who FROM t WHERE id = 2"

registry.register {
  kind = "load_balancer", name = "spec_named",
  new = function(props) return { choose = function() return assert(props.name, "undecided"):match "%a%d" end } end,
}

describe("replicas", function()
  local primary, standby, databases, engine, session

  local function on(server, sql)
    return postgres.run(primary.source(server, "direct", "postgres"), sql)
  end

  local function holds(server, condition)
    return on(server, "SELECT WHERE " .. condition).count == 1
  end

  local function await(is_done)
    local deadline = host.now() + 30
    while not is_done() do
      assert(host.now() < deadline, "waited in vain")
      host.sleep(0.02)
    end
  end

  local function catch_up()
    local position = primary:query("postgres", "SELECT pg_current_wal_lsn()").rows[1][1]
    await(function() return holds(standby, ("pg_last_wal_replay_lsn() >= '%s'"):format(position)) end)
  end

  local function lag()
    catch_up()
    on(standby, "SELECT pg_wal_replay_pause()")
    await(function() return holds(standby, "pg_get_wal_replay_pause_state() = 'paused'") end)
  end

  local function open(balancer, database_of_a0)
    if engine then engine:close() end
    local lines = { "dataSources:" }
    for _, name in ipairs { "p0", "a0", "b0", "p1", "a1" } do
      local database = name == "a0" and database_of_a0 or databases[name:sub(2) + 1]
      lines[#lines + 1] = ("  %s: {url: '%s?application_name=%s'}"):format(name,
        (name:find "p" and primary or standby):url(database), name)
    end
    engine = Engine.new(config.parse(table.concat(lines, "\n") .. "\n" .. RULES .. balancer), host, {})
    session = engine:session()
  end

  local function who(sql)
    return assert(session:query(sql or POINT))[1].who
  end

  local function tally(count)
    local seen = {}
    for _ = 1, count do
      local name = who()
      seen[name] = (seen[name] or 0) + 1
    end
    return seen
  end

  lazy_setup(function()
    primary = postgres.shared()
    databases = { primary:fresh_database(), primary:fresh_database() }
    standby = primary
    open "{type: ROUND_ROBIN}"
    assert(session:query "CREATE TABLE t (id int PRIMARY KEY, n int)")
    assert(session:query "INSERT INTO t SELECT g, g + 1 FROM generate_series(1, 1000) g")
    assert(session:query "CREATE SEQUENCE s")
    standby = sandbox.start { replica_of = primary }
  end)
  lazy_teardown(function()
    engine:close()
    standby:stop()
  end)
  before_each(function()
    on(standby, "SELECT pg_wal_replay_resume()")
    catch_up()
    open "{type: ROUND_ROBIN}"
  end)

  it("serve a repeated point read through engine:query too", function()
    open "{type: spec_named, props: {name: b0}}"
    catch_up()
    for _ = 1, 10 do assert.equal("b0", assert(engine:query(POINT))[1].who) end
  end)

  it("serve reads in turn, under the group's name", function()
    assert.same({ "a0", "b0", "a0", "b0" }, { who(), who(), who(), who() })
    assert.same("on", who "SELECT current_setting('in_hot_standby') AS who FROM t WHERE id = 1")
    assert.same("g0", engine:plan(POINT).units[1].source)
    for row in session:rows(POINT) do assert.same("a0", row.who) end
    assert.same({ "b0", "a0" }, { engine:query(POINT)[1].who, engine:query(POINT)[1].who })
  end)

  it("say what a user's type is, for decoding", function()
    assert(session:query "CREATE TYPE mood AS ENUM ('sad')")
    catch_up()
    local decoding = engine:session { decode = true, decoders = { mood = string.upper } }
    local sql = "SELECT '{sad}'::mood[] AS moods, " .. WHO .. " AS who FROM t WHERE id = 2"
    assert.same({ { moods = { "SAD" }, who = "a0" } }, decoding:query(sql))
  end)

  it("are chosen at random, by weight or by a plugin", function()
    math.randomseed(1)
    open "{type: RANDOM}"
    local seen = tally(100)
    assert.is_true(seen.a0 > 30 and seen.b0 > 30)
    open "{type: WEIGHT, props: {a0: 9, b0: 1}}"
    seen = tally(200)
    assert.is_true(seen.a0 > 160 and seen.b0 > 5)
    open "{type: WEIGHT, props: {a0: 0, b0: 0.5}}"
    assert.same({ b0 = 20 }, tally(20))
    open "{type: FIXED_PRIMARY}"
    assert.same("p0", who())
    open "{type: spec_named, props: {name: b0}}"
    assert.same({ b0 = 3 }, tally(3))
    open "{type: spec_named, props: {name: none}}"
    assert.same("p0", who())
    for _, faulty in ipairs { "{type: spec_named, props: {name: a1}}", "{type: spec_named}" } do
      open(faulty)
      local _, message, sqlstate = session:query(POINT)
      assert.same("38000", sqlstate)
      assert.matches('load balancer "spec_named" failed: spec/integration/replicas_spec.lua:%d+', message)
    end
  end)

  it("leave to the primary whatever writes, locks or reads the catalog", function()
    for _, sql in ipairs {
      POINT .. " FOR UPDATE",
      "SELECT * FROM (" .. POINT .. " FOR SHARE) q",
      "UPDATE t SET n = n WHERE id = 2 RETURNING " .. WHO .. " AS who",
      "WITH w AS (UPDATE t SET n = n WHERE id = 2 RETURNING id) SELECT " .. WHO .. " AS who FROM w",
      "SELECT nextval('s'), " .. WHO .. " AS who",
      "SELECT pg_advisory_xact_lock(1), " .. WHO .. " AS who",
      "SELECT " .. WHO .. " AS who FROM pg_class LIMIT 1",
      "SELECT 1; " .. POINT,
    } do
      assert.same("p0", who(sql), sql)
    end
  end)

  it("leave hinted statements to the primary", function()
    assert.same("p0", who("/* SHARDINGSPHERE_HINT: WRITE_ROUTE_ONLY=true */ " .. POINT))
    assert.same("a0", who())
    session:hint { primary = true }
    assert.same({ p0 = 3 }, tally(3))
    session:hint(nil)
    assert.same("b0", who())
  end)

  it("leave transactions to the primaries, which commit them together", function()
    lag()
    assert(session:query "BEGIN")
    assert.same("p0", who())
    assert(session:query "INSERT INTO t VALUES (2001, 0), (2002, 0)")
    assert(session:query "COMMIT")
    assert.same(2, #assert(session:query "SELECT FROM t WHERE id > 2000"))
    assert.same(2, assert(session:query "DELETE FROM t WHERE id > 2000").affected_rows)
    assert(engine:recover())
    assert(session:query "SET default_transaction_isolation = serializable")
    assert.same("p0", who())
  end)

  it("leave a read of several groups to the primaries, since each replica lags by its own amount", function()
    local sql = "SELECT " .. WHO .. " FROM t WHERE id IN (%s) ORDER BY id"
    assert.same({ { "p1" }, { "p0" } }, assert(session:raw(sql:format "1, 2")).rows)
    assert.same({ { "a0" }, { "a0" } }, assert(session:raw(sql:format "2, 4")).rows)
  end)

  it("serve a writer only once they have its writes", function()
    local function elsewhere(fn) return coroutine.wrap(fn)() end
    local read = "SELECT " .. WHO .. " || n AS who FROM t WHERE id = 2"
    for n, write in ipairs {
      function(sql) assert(session:query(sql)) end,
      function(sql) assert(session:query("SELECT 1; " .. sql)) end,
      function(sql) assert(engine:query(sql)) end,
      function(sql) assert(engine:transaction(function(inside) return inside:query(sql) end)) end,
    } do
      lag()
      write(("UPDATE t SET n = %d WHERE id = 2"):format(-n))
      assert.same({ "p0" .. -n, "p0" .. -n }, { who(read), assert(engine:query(read))[1].who })
      assert.matches("^[ab]0", elsewhere(function() return assert(engine:query(read))[1].who end))
      on(standby, "SELECT pg_wal_replay_resume()")
      await(function() return who(read):find("^[ab]0%-" .. n) end)
    end
    lag()
    elsewhere(function() assert(session:query "UPDATE t SET n = 3 WHERE id = 2") end)
    assert.same("p03", who(read))
  end)

  it("keep a statement's steps on one member of each group", function()
    local sql = ("SELECT DISTINCT x.who || y.who || %s AS who FROM (SELECT n, %s AS who FROM t WHERE id IN (2, 4)) x, "
      .. "(SELECT n, %s AS who FROM t WHERE id IN (6, 8)) y"):format(WHO, WHO, WHO)
    assert.same({ "a0a0a0", "b0b0b0" }, { who(sql), who(sql) })
  end)

  it("finish a large join without temporary tables", function()
    local even = {}
    for i = 1, 500 do even[i] = 2 * i end
    local sql = ("SELECT count(*) AS n, current_setting('in_hot_standby') AS r FROM t x JOIN t y ON y.id = x.n + 1 "
      .. "WHERE x.id IN (EVEN) AND y.id IN (EVEN)"):gsub("EVEN", table.concat(even, ","))
    assert.same("gather", engine:plan(sql).tier)
    assert.same({ n = 499, r = "on" }, assert(session:query(sql))[1])
  end)

  it("give way to the primary while they lag behind a change to a table", function()
    lag()
    assert(session:query "CREATE TABLE fresh (id int)")
    assert(session:query "ALTER TABLE t ADD COLUMN extra int DEFAULT 7")
    assert.same(0, assert(session:query "SELECT count(*) FROM fresh")[1].count)
    assert.same(7, assert(session:query "SELECT extra FROM t WHERE id = 2")[1].extra)
    assert.same({ id = 1, n = 2, extra = 7 }, assert(session:query "SELECT * FROM t ORDER BY id LIMIT 1")[1])
    assert.same("42703", select(3, session:query "SELECT absent FROM t WHERE id = 2"))
    assert(session:query "ALTER TABLE t DROP COLUMN extra")
  end)

  it("are skipped when they refuse connections", function()
    open("{type: ROUND_ROBIN}", "no_such_database")
    assert.same({ b0 = 4 }, tally(4))
  end)

  it("give way to the primary while they are down, and come back", function()
    assert.same({ a0 = 1, b0 = 1 }, tally(2))
    standby:control "stop"
    assert.same({ p0 = 3 }, tally(3))
    assert.same(1000, assert(session:query "SELECT count(*) FROM t")[1].count)
    standby:control "start"
    await(function() return who() ~= "p0" end)
  end)
end)
