-- Streams on a link: their rows, their bounds, and the state in which they leave connections.
local cursor = require "moonshard.pg.cursor"
local eventually = require("spec.support.nginx").eventually
local dispatchers = require "moonshard.exec.dispatcher"
local host = require "moonshard.standalone.host"
local merge = require "moonshard.exec.merge_cursor"
local pools = require "moonshard.exec.pools"
local postgres = require "spec.support.postgres"
local result = require "moonshard.pg.result"

local failure_of = postgres.failure_of
local ENDLESS = "SELECT generate_series(1, 1e15::int8) AS g"
local FAILING = "SELECT 1 / (50000 - generate_series(1, 1e15::int8)) AS g"

describe("a stream", function()
  local server = postgres.shared()
  local database = server:fresh_database()
  local all, dispatcher

  local function open(size)
    all = pools.new({
      sources = { server:source("a", database, { size = size }), server:source("b", database, { size = size }) },
    }, host)
    dispatcher = dispatchers.new(all)
  end

  -- One unit for each letter of `sources`.
  local function units(sources, sql)
    local list = {}
    for i = 1, #sources do list[i] = { source = sources:sub(i, i), sql = sql:gsub("#", i) } end
    return list
  end

  local function scalar(sql)
    return result.raw(dispatcher:run(units("a", sql))[1]).rows[1][1]
  end

  local function assert_at_rest()
    assert.same({}, all.streams)
    for _, pool in pairs(all.named) do
      assert.same({ 0, pool.source.pool.size }, { pool.streaming, pool.slots.shared.free })
    end
    for _ = 1, 500 do
      local busy = server:query("postgres", [[SELECT FROM pg_stat_activity
        WHERE datname = $1 AND backend_type = 'client backend' AND state <> 'idle']], { database })
      if busy.count == 0 then return end
      host.sleep(0.01)
    end
    error("a server process is still busy")
  end

  before_each(function() open(2) end)

  after_each(function()
    assert_at_rest()
    all:close()
  end)

  for _, sources in ipairs { "a", "aaa", "abaab" } do
    for _, atomic in ipairs { false, true } do
      local function case(name, fn)
        it(("%s (on %s%s)"):format(name, sources, atomic and ", in a transaction" or ""), function()
          if atomic then dispatcher:atomically(fn) else fn() end
        end)
      end

      case("gives what run gives", function()
        for _, count in ipairs { 0, 1, 256, 257, 20000 } do
          local list = units(sources, ("SELECT g * #, 'x' FROM generate_series(1, %d) g"):format(count))
          assert.same(result.raw(cursor.concat(dispatcher:run(list))),
            result.raw(cursor.concat(dispatcher:stream(list))))
        end
      end)

      case("is read interleaved, between other statements and streams", function()
        local list = units(sources, "SELECT g * # FROM generate_series(1, 30000) g")
        local expected = result.raw(assert(merge.ordered(dispatcher:run(list), { { column = 1 } }))).rows
        local merged, batches = assert(merge.ordered(dispatcher:stream(list), { { column = 1 } })), { columns = { {} } }
        for batch in merged.next, merged do
          table.insert(batches, batch)
          assert.equal("7", scalar("SELECT 7"))
          assert.equal(300, result.raw(dispatcher:stream(units("a", "SELECT generate_series(1, 300)"))[1]).count)
        end
        assert.same(expected, result.raw(cursor.buffered(batches)).rows)
      end)

      case("stops an endless result when closed", function()
        local first = cursor.slice(cursor.concat(dispatcher:stream(units(sources, ENDLESS))), 70000, 1)
        assert.same({ { "70001" } }, result.raw(first).rows)
        assert.equal("0", scalar("SELECT count(*) FROM pg_cursors WHERE name <> ''"))
      end)

      case("holds little however much is read", function()
        local merged = assert(merge.ordered(dispatcher:stream(units(sources, ENDLESS .. ", repeat('x', 2000)")),
          { { column = 1 } }))
        collectgarbage()
        local before, bytes = collectgarbage("count"), 0
        while bytes < 40e6 do bytes = bytes + #merged:next().bytes end
        collectgarbage()
        assert.is_true(collectgarbage("count") - before < 8000)
        merged:close()
      end)

      it(("raises a unit's failure, early or late (on %s, %s)"):format(sources, atomic), function()
        for sql, sqlstate in pairs { [FAILING] = "22012", ["SELECT nothing"] = "42703" } do
          local list = units(sources, ENDLESS)
          list[#list].sql = sql
          local function read() return result.raw(dispatcher:stream(list)[#list]) end
          assert.equal(sqlstate, (atomic and failure_of(dispatcher.atomically, dispatcher, read)
            or failure_of(read)).sqlstate)
          assert_at_rest()
        end
      end)
    end

    it("is recovered when its cursors are collected (on " .. sources .. ")", function()
      for _ = 1, 7 do dispatchers.new(all):stream(units(sources, ENDLESS)) end
      collectgarbage()
      assert.equal("1", scalar("SELECT 1"))
    end)

    it("makes way for its own link in a pool of one (on " .. sources .. ")", function()
      open(1)
      local rows = cursor.concat(dispatcher:stream(units(sources, "SELECT generate_series(1, 20000)")))
      assert.equal("1", scalar("SELECT 1"))
      assert.equal(20000 * #sources, result.raw(rows).count)
    end)
  end

  it("has a small result in hand after one round trip, and keeps the connection", function()
    local pid = scalar("SELECT pg_backend_pid()")
    for _, sources in ipairs { "a", "aaa" } do
      local cursors = dispatcher:stream(units(sources, "SELECT pg_backend_pid()"))
      assert.equal(pid, scalar("SELECT pg_backend_pid()"))
      assert_at_rest()
      assert.same({ { pid } }, result.raw(cursors[#sources]).rows)
    end
  end)

  it("cancels a server that has gone quiet", function()
    local function await_sleepers(count)
      local sql = "SELECT FROM pg_stat_activity WHERE datname = $1 AND wait_event = 'PgSleep'"
      eventually(count .. " sleepers", function() return server:query("postgres", sql, { database }).count == count end)
    end
    local lone = dispatcher:stream(units("a", "SELECT g, pg_sleep(g / 9000 * 600) FROM generate_series(1, 9000) g"))[1]
    await_sleepers(1)
    lone:close()
    await_sleepers(0)
    local first = dispatcher:stream(units("aa", "SELECT g, pg_sleep(g / 300 * 600) FROM generate_series(1, 300) g"))[1]
    first:next()
    await_sleepers(1)
    dispatcher:close()
  end)

  it("sees its transaction's writes, and ends with it", function()
    local rows = dispatcher:atomically(function()
      dispatcher:run(units("a", "CREATE TABLE written AS SELECT generate_series(1, 50000)"), true)
      local opened = dispatcher:stream(units("a", "TABLE written"))[1]
      assert.is_table(opened:next())
      return opened
    end)
    assert.equal("55000", failure_of(rows.next, rows).sqlstate)
    assert.equal("50000", scalar("SELECT count(*) FROM written"))
  end)

  it("raises when its connection is lost", function()
    local rows = cursor.concat(dispatcher:stream(units("aab", ENDLESS)))
    server:query("postgres", "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = $1", { database })
    assert.matches('data source "a"', failure_of(result.raw, rows).message)
  end)
end)
