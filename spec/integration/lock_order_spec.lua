local cqueues = require "cqueues"
local sessions = require "spec.support.sessions"
local world = require "spec.support.world"
local order = require "moonshard.txn.order"

local RULES = [[
dataSources:
  ds_0: { url: "postgresql://localhost/a" }
  ds_1: { url: "postgresql://localhost/b" }
rules:
- !SHARDING
  tables:
    t:
      actualDataNodes: ds_${0..1}.t_${0..1}
      databaseStrategy: { standard: { shardingColumn: id, shardingAlgorithmName: by_source } }
      tableStrategy: { standard: { shardingColumn: id, shardingAlgorithmName: by_table } }
  shardingAlgorithms:
    by_source: { type: INLINE, props: { algorithm-expression: "ds_${id % 2}" } }
    by_table: { type: INLINE, props: { algorithm-expression: "t_${id.intdiv(2) % 2}" } }
- !BROADCAST
  tables: [product, keyless]
props: { statement-timeout-milliseconds: 30000 }
]]
local SETUP = {
  "CREATE TABLE t (id int PRIMARY KEY, v int)", "CREATE TABLE product (id int PRIMARY KEY, v int)",
  "CREATE TABLE keyless (id int, v int)",
}
local BUMP = "UPDATE t SET v = v + 1 WHERE id = "
local WAITING = [[SELECT count(*) FROM pg_stat_activity
  WHERE datname = current_database() AND wait_event_type = 'Lock' AND clock_timestamp() - query_start > '10 ms']]

describe("concurrent writers", function()
  local w, a, b, c

  local function run(session, ...)
    for _, sql in ipairs { ... } do assert(session:raw(sql)) end
  end

  local function together(...)
    local controller = cqueues.new()
    for _, fn in ipairs { ... } do controller:wrap(fn) end
    assert(controller:loop())
  end

  local function until_waiting(source)
    local gives_up_at = cqueues.monotime() + 20
    while w:on(source, WAITING).rows[1][1] == "0" do
      assert(cqueues.monotime() < gives_up_at, "nothing waits on " .. source)
      cqueues.sleep(0.003)
    end
  end

  local function sources_in_order()
    local sorted = order.sort(w.engine.pools, { { source = "ds_0" }, { source = "ds_1" } })
    return sorted[1].source, sorted[2].source
  end

  local function copy(source, name)
    return w:on(source, ("SELECT string_agg(id || '=' || v, ' ' ORDER BY id) FROM %s"):format(name)).rows[1][1]
  end

  setup(function()
    w = world.new { rules = RULES, setup = SETUP }
    a, b, c = w.engine:session(), w.engine:session(), w.engine:session()
  end)

  teardown(function()
    for _, session in ipairs { a, b, c } do session:close() end
    w:close()
  end)

  before_each(function()
    for _, session in ipairs { a, b, c } do run(session, "ROLLBACK", "RESET ALL") end
    run(a, "TRUNCATE t, product, keyless", "INSERT INTO t VALUES (0, 0), (1, 0), (2, 0), (3, 0), (4, 0)",
      "INSERT INTO product VALUES (1, 0), (2, 0)", "INSERT INTO keyless VALUES (1, 0), (2, 0)")
  end)

  it("order the sources by their stored ids", function()
    local first, second = sources_in_order()
    local function id(source) return w:on(source, "SELECT id FROM moonshard.source_v1").rows[1][1] end
    assert.is_true(id(first) < id(second))
  end)

  for _, sql in ipairs {
    "UPDATE t SET v = v + 1 WHERE id IN (0, 1)",
    "INSERT INTO t VALUES (0, 1), (1, 1) ON CONFLICT (id) DO UPDATE SET v = t.v + 1",
    "INSERT INTO t VALUES (0, 1), (1, 1), (4, 1) ON CONFLICT (id) DO UPDATE SET v = t.v + 1 WHERE true RETURNING id",
  } do
    it("all succeed in " .. sql, function()
      local function client(session)
        return function() for _ = 1, 10 do run(session, sql) end end
      end
      together(client(a), client(b), client(c))
      assert.same("30 30", sessions.column(a, "SELECT v FROM t WHERE id IN (0, 1)"))
    end)
  end

  for held = 0, 1 do
    it("do not deadlock with a transaction that takes row " .. held .. " and then the other", function()
      run(a, "BEGIN", BUMP .. held)
      together(function() assert.same(2, assert(b:raw "DELETE FROM t WHERE id IN (0, 1) AND v < 2").count) end,
        function()
          until_waiting("ds_" .. held)
          run(a, BUMP .. 1 - held, "COMMIT")
        end)
    end)
  end

  describe("that run a trigger", function()
    local function with_trigger(body)
      run(a, "CREATE OR REPLACE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN " .. body .. " END$$",
        "CREATE TRIGGER touch BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION touch()")
    end
    after_each(function()
      run(a, "ROLLBACK")
      run(a, "DROP TRIGGER touch ON t")
    end)

    it("do not deadlock with a transaction that takes the rows in either order", function()
      with_trigger "NEW.v := NEW.v + 10; RETURN NEW;"
      for held = 0, 1 do
        run(a, "BEGIN", BUMP .. held)
        together(function() run(b, "UPDATE t SET v = v + 1 WHERE id IN (0, 1)") end, function()
          until_waiting("ds_" .. held)
          run(a, BUMP .. 1 - held, "COMMIT")
        end)
      end
      assert.same("44 44", sessions.column(a, "SELECT v FROM t WHERE id IN (0, 1)"))
    end)

    it("give it no lock timeout to catch", function()
      with_trigger("NEW.v := (current_setting('lock_timeout') <> '0')::int; RETURN NEW; "
        .. "EXCEPTION WHEN OTHERS THEN RETURN NULL;")
      assert.same("0 0", sessions.column(b, "UPDATE t SET v = 7 WHERE id IN (0, 1) RETURNING v"))
    end)
  end)

  it("take the nodes of one source in one order", function()
    run(a, "BEGIN", BUMP .. 0)
    local upsert = "INSERT INTO t VALUES (2, 1), (0, 1) ON CONFLICT (id) DO UPDATE SET v = t.v + 1 RETURNING id"
    together(function() assert.same("2 0", sessions.column(b, upsert)) end, function()
      until_waiting "ds_0"
      run(a, BUMP .. 2, "COMMIT")
    end)
  end)

  it("keep the user's lock_timeout, and the earlier work of a transaction", function()
    run(a, "BEGIN", BUMP .. 0, BUMP .. 1)
    run(b, "SET lock_timeout TO '30ms'")
    assert.same("55P03", sessions.column(b, "UPDATE t SET v = 9"))
    assert.same("55P03", sessions.column(b, "TRUNCATE t"))
    run(b, "BEGIN", "SET LOCAL lock_timeout TO '1min'", BUMP .. 2)
    together(function() run(b, "UPDATE t SET v = v + 10") end, function()
      until_waiting((sources_in_order()))
      run(a, "COMMIT")
    end)
    assert.same("1min", sessions.column(b, "SELECT current_setting('lock_timeout') FROM t WHERE id = 2"))
    run(b, "COMMIT")
    assert.same("11 11 11 10 10", sessions.column(a, "SELECT v FROM t ORDER BY id"))
  end)

  for _, sql in ipairs {
    "ALTER TABLE t ADD COLUMN added int", "CREATE INDEX ON t (v)", "TRUNCATE t", "BEGIN; LOCK TABLE t; COMMIT",
  } do
    it("let a transaction reach its second node beside " .. sql, function()
      for held = 0, 1 do
        run(a, "BEGIN", BUMP .. held)
        together(function() run(b, sql) end, function()
          until_waiting("ds_" .. held)
          run(a, BUMP .. 1 - held, "SELECT count(*) FROM t", "COMMIT")
        end)
        run(b, "ALTER TABLE t DROP COLUMN IF EXISTS added")
      end
    end)
  end

  it("hold a new transaction back while DDL waits, but not one that has used the table", function()
    local seen, events = w.engine.pools.records.notices, {}
    -- Planning would take a connection.
    run(c, "SELECT count(*) FROM t WHERE id = 3")
    run(a, "BEGIN", BUMP .. 0)
    together(function() run(b, "TRUNCATE t") end, function()
      local gives_up_at = cqueues.monotime() + 20
      while not seen.t do
        assert(cqueues.monotime() < gives_up_at, "no notice")
        w.engine.pools.records.reviewed_at.ds_0 = nil
        run(a, BUMP .. 0)
        cqueues.sleep(0.02)
      end
      local is_released = false
      together(function()
        run(c, "BEGIN")
        run(c, "SELECT count(*) FROM t WHERE id = 3")
        events.after_commit = is_released
        run(c, "COMMIT")
      end, function()
        cqueues.sleep(0.1)
        events.joined = c.dispatcher.transaction.branches[1] ~= nil
        run(a, BUMP .. 0)
        is_released = true
        run(a, "COMMIT")
      end)
    end)
    assert.same({ false, true }, { events.joined, events.after_commit })
  end)

  it("end waiting DDL at the statement timeout, and at once with NOWAIT", function()
    run(a, "BEGIN", BUMP .. 1)
    run(b, "SET statement_timeout TO '150ms'")
    assert.same("57014", sessions.column(b, "TRUNCATE t"))
    assert.same("55P03", sessions.column(c, "BEGIN; LOCK TABLE t NOWAIT"))
    run(a, "COMMIT")
    assert.same("5", sessions.column(a, "SELECT count(*) FROM t"))
  end)

  it("find a real deadlock between two transactions that upgrade their table locks", function()
    local states = {}
    local function client(session)
      run(session, "BEGIN", "SELECT * FROM t WHERE id = 0")
      return function()
        local state = sessions.column(session, "LOCK TABLE t")
        table.insert(states, state)
        run(session, "ROLLBACK")
      end
    end
    together(client(a), client(b))
    table.sort(states)
    assert.same({ "", "40P01" }, states)
  end)

  it("write different rows of a broadcast table without waiting", function()
    run(a, "BEGIN", "UPDATE product SET v = 1 WHERE id = 1", "INSERT INTO product VALUES (3, 3)")
    run(b, "SET lock_timeout TO '1s'", "BEGIN", "UPDATE product SET v = 2 WHERE id = 2",
      "INSERT INTO product VALUES (4, 4) ON CONFLICT DO NOTHING", "COMMIT")
    run(a, "COMMIT")
    for source = 0, 1 do assert.same("1=1 2=2 3=3 4=4", copy("ds_" .. source, "product")) end
  end)

  -- The first copy takes its snapshot and waits for row 1. The second starts after the other has committed.
  for _, change in ipairs {
    "INSERT INTO product VALUES (3, 0)", "DELETE FROM product WHERE id = 2; INSERT INTO product VALUES (3, 0), (4, 0)",
  } do
    it("keep the copies alike when this commits between them: " .. change, function()
      run(a, "BEGIN", "UPDATE product SET v = 0 WHERE id = 1", change)
      together(function() run(b, "BEGIN", "UPDATE product SET v = v + 1", "COMMIT") end, function()
        until_waiting((sources_in_order()))
        run(a, "COMMIT")
      end)
      assert.matches("^1=1 ", copy("ds_0", "product"))
      assert.same(copy("ds_0", "product"), copy("ds_1", "product"))
    end)
  end

  it("never commit a write that met as many rows in each copy, but other ones", function()
    w:on("ds_1", "UPDATE product SET id = 3 WHERE id = 2")
    assert.same("40001", sessions.column(a, "UPDATE product SET v = 7"))
    assert.same({ "1=0 2=0", "1=0 3=0" }, { copy("ds_0", "product"), copy("ds_1", "product") })
  end)

  it("take turns on a broadcast table that has no primary key", function()
    run(a, "BEGIN", "INSERT INTO keyless VALUES (3, 0)")
    together(function() run(b, "UPDATE keyless SET v = v + 1") end, function()
      until_waiting "ds_0"
      run(a, "COMMIT")
    end)
    for source = 0, 1 do assert.same("1=1 2=1 3=1", copy("ds_" .. source, "keyless")) end
  end)
end)
