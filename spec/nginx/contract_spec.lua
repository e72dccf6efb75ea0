-- The same calls must give the same answers on both hosts.
local cjson = require "cjson"
local moonshard = require "moonshard"
local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local shop = require "spec.support.shop"

local hosts = {}

function hosts.nginx(rules)
  local server = nginx.start { rules = rules }
  return function(fn) return server:run(fn) end, function() server:stop() end
end

function hosts.standalone(rules)
  local path = process.write_file(os.tmpname(), rules)
  local engine = assert(moonshard.load(path))
  os.remove(path)
  return function(fn)
    setfenv(fn, setmetatable({ engine = engine }, { __index = _G }))
    return unpack(cjson.decode(cjson.encode { fn() }))
  end, function() engine:close() end
end

for _, name in ipairs { "standalone", "nginx" } do
  describe("the API on the " .. name .. " host", function()
    local server, databases, run, stop

    setup(function()
      local rules
      server = postgres.shared()
      rules, databases = shop.new({ server, server }, "maxPoolSize: 2")
      run, stop = hosts[name](rules)
    end)
    teardown(function() stop() end)
    before_each(function()
      run(function() assert(engine:query("DELETE FROM item")) end)
    end)

    it("writes to several sources, and reads one or all", function()
      local written, one, all = run(function()
        local insert = "INSERT INTO item (id, owner, note) VALUES (9007199254740993, 1, 'é'), (2, 2, $1)"
        return assert(engine:query(insert, nil)).affected_rows,
          assert(engine:query("SELECT id, note FROM item WHERE owner = $1", 1)),
          assert(engine:query("SELECT owner, note FROM item ORDER BY owner DESC"))
      end)
      assert.equal(2, written)
      assert.same({ { id = "9007199254740993", note = "é" } }, one)
      assert.same({ { owner = 2, note = cjson.null }, { owner = 1, note = "é" } }, all)
    end)

    it("decodes values, and writes results as JSON", function()
      local texts = run(function()
        local lib, session = require "moonshard", engine:session { decode = true, decoders = { numeric = tonumber } }
        local texts = {
          lib.json(session:query "SELECT id FROM item"),
          lib.json(session:query "INSERT INTO item (id, owner) VALUES (9007199254740993, 1) RETURNING id"),
          lib.json(session:query("SELECT ARRAY[$1::bytea, NULL] AS v", lib.bytes "\255")),
        }
        for row in session:rows "SELECT '[{}, [], 9007199254740993]'::jsonb AS doc, ARRAY[1.5] AS list FROM item" do
          texts[4] = lib.json { row.doc, row.list }
        end
        session:close()
        return texts
      end)
      assert.same({
        "[]", '[{"id":"9007199254740993"}]', '[{"v":["\\\\xff",null]}]', "[[{},[],9007199254740993],[1.5]]",
      }, texts)
    end)

    it("returns a failure with its SQLSTATE", function()
      local outcome = { run(function() return engine:query("SELECT 1/0") end) }
      assert.same({ cjson.null, "division by zero", "22012" }, outcome)
    end)

    it("commits or rolls back a transaction on every source", function()
      assert.same({ { id = 1 }, { id = 2 } }, run(function()
        for first = 1, 3, 2 do
          engine:transaction(function(session)
            for id = first, first + 1 do assert(session:query("INSERT INTO item VALUES ($1, $2)", id, id)) end
            if first == 3 then return nil, "changed my mind" end
          end)
        end
        return engine:query("SELECT id FROM item ORDER BY id")
      end))
    end)

    it("keeps a session's settings to that session", function()
      assert.same({ "Asia/Tokyo", "UTC" }, { run(function()
        local session, sql = engine:session(), "SELECT current_setting('TimeZone') AS zone"
        assert(session:query("SET TIME ZONE 'Asia/Tokyo'"))
        local own, other = session:query(sql)[1].zone, engine:query(sql)[1].zone
        session:close()
        return own, other
      end) })
    end)

    it("streams, and gets its connections back from loops that are left", function()
      assert.same({ 5, 200000 }, { run(function()
        local session, left, count = engine:session(), 0, 0
        for _ = 1, 5 do
          for row in session:rows("SELECT generate_series(1, 200000) AS n") do
            if row.n == 1 then left = left + 1 end
            if row.n == 2 then break end
          end
        end
        for _ in session:rows("SELECT generate_series(1, 200000)") do count = count + 1 end
        session:close()
        return left, count
      end) })
    end)

    it("sends a pipeline whose replies fill the socket before it is all sent", function()
      assert.equal(24 * 2 ^ 20, run(function()
        local session, units, bytes = engine:session(), {}, 0
        for i = 1, 24 do units[i] = { source = "ds_" .. i % 2, sql = "SELECT $1", params = { ("x"):rep(2 ^ 20) } } end
        for _, cursor in ipairs(session.dispatcher:run(units)) do
          bytes = bytes + #require("moonshard.pg.result").raw(cursor).rows[1][1]
        end
        session:close()
        return bytes
      end))
    end)

    it("gives a server's notice to a callback, which may wait", function()
      assert.same({ "NOTICE hello" }, run(function()
        local session, heard = engine:session(), {}
        session:on_notice(function(notice)
          heard[#heard + 1] = engine:query("SELECT $1 || ' ' || $2 AS line", notice.severity, notice.message)[1].line
        end)
        assert(session:query "DO $$ BEGIN RAISE NOTICE 'hello'; END $$")
        session:close()
        return heard
      end))
    end)

    it("runs the pgmoon client, and rolls back what it leaves open", function()
      assert.same({ { id = "9007199254740993", list = { 1, 2 } } }, run(function()
        local pg = require("moonshard.pgmoon").new { engine = engine }
        assert(pg:connect())
        assert(pg:query("INSERT INTO item VALUES ($1, $2)", "9007199254740993", 1))
        assert(pg:query "BEGIN; INSERT INTO item VALUES (2, 2), (3, 3)")
        assert(pg:keepalive())
        assert(pg:connect())
        assert(pg:query "COMMIT")
        local rows = assert(pg:query "SELECT id, note, ARRAY[1, 2] AS list FROM item")
        assert(pg:disconnect())
        return rows
      end))
    end)

    if name == "nginx" then
      it("carries no transaction to the next request in a pgmoon client that both use", function()
        run(function()
          local pg = require("moonshard.pgmoon").new { engine = engine }
          package.loaded.shared_client = pg
          assert(pg:connect())
          assert(pg:query "BEGIN; SET TIME ZONE 'Europe/Paris'; INSERT INTO item VALUES (2, 2)")
        end)
        assert.same({ "not connected", { { n = 1, zone = "UTC" } } }, { run(function()
          local pg = package.loaded.shared_client
          local _, message = pg:query "COMMIT"
          assert(pg:connect())
          assert(pg:query "INSERT INTO item VALUES (2, 2)")
          return message, (pg:query "SELECT count(*) AS n, current_setting('TimeZone') AS zone FROM item")
        end) })
      end)
    end

    it("replaces a connection that died while idle", function()
      local function backend() return assert(engine:query("SELECT pg_backend_pid() AS pid"))[1].pid end
      local before = run(backend)
      assert.equal(before, run(backend))
      server:query(databases[1], "SELECT pg_terminate_backend($1, 10000)", { before })
      assert.not_equal(before, run(backend))
    end)

    it("fails a statement that finds no free connection in time", function()
      assert.same({ 'data source "ds_0": all 2 connections are in use', "53300" }, { run(function()
        local sessions = { engine:session(), engine:session() }
        for _, session in ipairs(sessions) do assert(session:query("BEGIN; SELECT FROM item WHERE owner = 0")) end
        -- Only now, since it also limits connecting.
        local limits = engine.pools:of("ds_0").source.pool
        local usual = limits.connect_timeout
        limits.connect_timeout = 0.1
        local _, message, sqlstate = engine:query("SELECT FROM item WHERE owner = 0")
        limits.connect_timeout = usual
        for _, session in ipairs(sessions) do session:close() end
        return message, sqlstate
      end) })
    end)
  end)
end
