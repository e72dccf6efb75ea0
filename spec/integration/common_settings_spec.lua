local moonshard = require "moonshard"
local nginx = require "spec.support.nginx"
local pgbouncer = require "spec.support.pgbouncer"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local RULES = [[
dataSources:
  ds_0: {url: "%s"}
  ds_1: {url: "%s", %s}
rules:
- !SHARDING
  tables:
    t:
      actualDataNodes: ds_${0..1}.t
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}
  shardingAlgorithms:
    by_id: {type: MOD, props: {sharding-count: 2}}
]]
local INSERT = "INSERT INTO t VALUES ($1, '01/02/2024 09:00', '-1 2:00')"
-- As the first source reads and prints them.
local STORED = { at = "2024-02-01 09:00:00+09", span = "-1 2:00:00" }

describe("data sources whose settings differ", function()
  local server, folder, first, second, engines

  local function admin(sql, ...)
    return server:query("postgres", sql:format(...))
  end

  local function rules(other, keys)
    return RULES:format(server:url(first), other or server:url(second), keys or "")
  end

  local function load(...)
    engines[#engines + 1] = assert(moonshard.load(process.write_file(folder .. "/rules.yaml", rules(...))))
    return engines[#engines]
  end

  local function stored(engine, id)
    assert(engine:query(INSERT, id))
    return assert(engine:query("SELECT at::text, span::text FROM t WHERE id = $1", id))[1]
  end

  lazy_setup(function()
    server, folder, engines = postgres.shared(), process.make_folder(), {}
    first, second = server:fresh_database(), server:fresh_database()
    for name, value in pairs { TimeZone = "Asia/Tokyo", DateStyle = "ISO, DMY", IntervalStyle = "sql_standard" } do
      admin("ALTER DATABASE %s SET %s = '%s'", first, name, value)
    end
    assert(load():query "CREATE TABLE t (id int, at timestamptz, span interval)")
  end)
  after_each(function()
    while engines[1] do table.remove(engines):close() end
  end)
  lazy_teardown(function() process.remove_folder(folder) end)

  it("all take the default source's, whichever is used first", function()
    local engine = load()
    assert.same({ STORED, STORED }, { stored(engine, 1), stored(engine, 2) })
  end)

  it("keep them after a session resets its own", function()
    local session = load():session()
    assert(session:query "SET TIME ZONE 'UTC'")
    assert(session:query "BEGIN; SELECT FROM t; RESET TIME ZONE")
    assert.same(STORED, stored(session, 3))
    assert(session:query "COMMIT")
  end)

  it("take them in nginx", function()
    local web = nginx.start { rules = rules() }
    finally(function() web:stop() end)
    assert.same(STORED, web:run(function(sql)
      return assert(_G.engine:query(sql .. " RETURNING at::text, span::text", 5))[1]
    end, INSERT))
  end)

  it("take them from their copy while the default source is down, and are refused without one", function()
    local function without_default()
      local engine = load()
      engine.rules.sources[1].port = nginx.free_port()
      return engine
    end
    assert.same(STORED, stored(without_default(), 7))
    server:query(second, "DELETE FROM moonshard.settings_v1")
    local engine = without_default()
    assert.equal("08001", select(3, engine:query(INSERT, 9)))
    local session = engine:session()
    session:hint { source = "ds_1" }
    assert.matches('"ds_0".*"ds_1" must take its time zone', (select(2, session:query "SELECT 1")))
    engine.rules.sources[1].port = server.port
    assert.same(STORED, stored(engine, 9))
  end)

  it("are refused if the collation differs", function()
    admin "CREATE DATABASE in_libc TEMPLATE template0 LOCALE_PROVIDER libc"
    finally(function() admin "DROP DATABASE in_libc WITH (FORCE)" end)
    server:query("in_libc", "CREATE TABLE t (id int, at timestamptz, span interval)")
    local _, message, sqlstate = load(server:url "in_libc"):query(INSERT, 1)
    assert.equal("0A000", sqlstate)
    assert.matches('collation is libc C.UTF%-8 .* on "ds_1", but ICU en%-US .* on "ds_0"', message)
  end)

  it("are refused behind PgBouncer only for a setting that it does not pass on", function()
    local pooler = pgbouncer.start(server)
    finally(function() pooler:stop() end)
    local _, message, sqlstate = load(pooler:url(second), "pgbouncer: true"):query(INSERT, 11)
    assert.equal("0A000", sqlstate)
    assert.matches('IntervalStyle is postgres on "ds_1", but sql_standard', message)
    pooler:stop()
    admin("ALTER DATABASE %s SET IntervalStyle = sql_standard", second)
    pooler = pgbouncer.start(server)
    assert.same(STORED, stored(load(pooler:url(second), "pgbouncer: true"), 11))
  end)
end)
