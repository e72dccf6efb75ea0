local moonshard = require "moonshard"
local pgbouncer = require "spec.support.pgbouncer"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local LENIENT = "ignore_startup_parameters = extra_float_digits, array_nulls, transform_null_equals\n"

describe("a PgBouncer that the rules do not declare", function()
  -- Two clients read a column each, over and over.
  local function read_through(settings)
    local server, folder = postgres.shared(), process.make_folder()
    local database, pooler = server:fresh_database(), pgbouncer.start(server, LENIENT .. settings)
    server:query(database, "CREATE TABLE t AS SELECT 'a'::text AS a, 'b'::text AS b")
    local path = process.write_file(folder .. "/rules.yaml",
      ('dataSources: {ds: {url: "%s"}}\n'):format(pooler:url(database)))
    local clients = { a = assert(moonshard.load(path)), b = assert(moonshard.load(path)) }
    finally(function()
      for _, engine in pairs(clients) do engine:close() end
      pooler:stop()
      process.remove_folder(folder)
    end)
    -- Makes the pooler open two connections, if it may.
    if not settings:find "default_pool_size" then
      clients.a:transaction(function(session)
        assert(session:query "TABLE t")
        assert(clients.b:query "TABLE t")
      end)
    end
    for round = 1, 60 do
      for column, engine in pairs(clients) do
        for _ = 0, round % 3 do
          assert.same({ { [column] = column } }, assert(engine:query("SELECT " .. column .. " FROM t")))
        end
      end
    end
    local on_server = "/* SHARDINGSPHERE_HINT: DATA_SOURCE_NAME=ds */ "
    return assert(clients.a:query(on_server .. "SELECT count(*) FROM pg_prepared_statements"))[1].count
  end

  it("never has one client run another's prepared statement", function()
    assert.equal(2, read_through "default_pool_size = 1")
  end)

  it("is not left with ever more statements when it changes servers", function()
    assert.is_true(read_through "server_round_robin = 1" <= 8)
  end)
end)

describe("a source with `pgbouncer: true`", function()
  it("refuses code that would leave a setting for other clients", function()
    local server, folder = postgres.shared(), process.make_folder()
    local engine = assert(moonshard.load(process.write_file(folder .. "/rules.yaml",
      ('dataSources: {ds: {url: "%s", pgbouncer: true}}\n'):format(server:url(server:fresh_database())))))
    finally(function()
      engine:close()
      process.remove_folder(folder)
    end)
    for body, expected in pairs {
      ["PERFORM set_config('app.user', 'a', false)"] = "0A000", ["SET app.name = 'a'"] = "0A000",
      ["PERFORM set_config('app.user', 'a', true)"] = "ok", ["SET LOCAL app.name = 'a'"] = "ok",
    } do
      assert(engine:query(("CREATE OR REPLACE FUNCTION f() RETURNS void LANGUAGE plpgsql AS $$ BEGIN %s; END $$")
        :format(body)))
      local _, message, sqlstate = engine:query "SELECT f()"
      assert.equal(expected, sqlstate or "ok", message)
    end
  end)
end)
