-- `session:rows` as a program uses it: to the end, nested, and left early in every way.
local cqueues = require "cqueues"
local postgres = require "spec.support.postgres"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: { url: "postgresql://u@127.0.0.1/ds_0", maxPoolSize: 3 }
  ds_1: { url: "postgresql://u@127.0.0.1/ds_1", maxPoolSize: 3 }
rules:
- !SHARDING
  tables:
    t:
      actualDataNodes: ds_0.t_0, ds_0.t_1, ds_1.t_2
      tableStrategy:
        standard: { shardingColumn: id, shardingAlgorithmName: by_id }
  shardingAlgorithms:
    by_id: { type: INLINE, props: { algorithm-expression: "t_${id % 3}" } }
]]
local COUNT = 30000
local ORDERED = "SELECT id, note FROM t ORDER BY id"

describe("session:rows", function()
  local w, session

  local function held()
    return w.engine.pools:of("ds_0").streaming + w.engine.pools:of("ds_1").streaming
  end

  setup(function()
    w = world.new { rules = RULES, setup = { "CREATE TABLE t (id int PRIMARY KEY, note text)" } }
    for i, source in ipairs { "ds_0", "ds_0", "ds_1" } do
      w:on(source, ("INSERT INTO t_%d SELECT g, md5(g::text) FROM generate_series(%d, %d, 3) g")
        :format(i - 1, i - 1, COUNT - 1))
    end
  end)

  -- With the collector stopped, only the engine can be what frees a connection.
  before_each(function()
    session = w.engine:session()
    collectgarbage("stop")
  end)

  after_each(function()
    collectgarbage("restart")
    session:close()
    assert.equal(0, held())
  end)

  teardown(function() w:close() end)

  it("gives the rows of query, in every tier", function()
    for _, sql in ipairs {
      "SELECT * FROM t WHERE id = $1", "SELECT * FROM t WHERE id > $1", "SELECT * FROM t WHERE id < -$1::int",
      "SELECT note FROM t ORDER BY id DESC OFFSET $1 LIMIT 9000", "SELECT id FROM t WHERE id > $1 ORDER BY note",
      "SELECT count(*) FROM t WHERE id > $1", "UPDATE t SET note = note WHERE id = $1 RETURNING id",
    } do
      local streamed = {}
      for row in session:rows(sql, 7) do table.insert(streamed, row) end
      assert.equal(0, held())
      local expected = assert(session:query(sql, 7))
      expected.affected_rows = nil
      assert.same(expected, streamed)
    end
  end)

  it("raises a failure at once or midway", function()
    assert.equal("42P01", postgres.failure_of(session.rows, session, "TABLE absent").sqlstate)
    local seen = 0
    assert.equal("22012", postgres.failure_of(function()
      for _ in session:rows("SELECT id, 1 / (id - 25000) FROM t ORDER BY id") do seen = seen + 1 end
    end).sqlstate)
    assert.is_true(seen > 0)
    assert.equal(0, held())
  end)

  it("allows statements and other loops inside the loop", function()
    local seen = 0
    for row in session:rows(ORDERED) do
      assert(row.id == seen)
      seen = seen + 1
      if seen % 100 == 0 then assert.same({ row }, session:query("SELECT * FROM t WHERE id = $1", row.id)) end
      if seen % 3000 == 0 then
        for inner in session:rows(ORDERED) do
          if inner.id == 1 then break end
        end
        assert(coroutine.wrap(function() return session:query("SELECT 1") end)())
      end
    end
    assert.equal(COUNT, seen)
  end)

  it("frees the connections at the next statement after a break, a return or an error", function()
    local function first()
      for row in session:rows(ORDERED) do if row.id == 0 then return row end end
    end
    for _, leave in ipairs {
      function() for row in session:rows(ORDERED) do if row.id == 500 then break end end end,
      first,
      coroutine.wrap(first),
      function() pcall(function() for _ in session:rows(ORDERED) do error("stop") end end) end,
    } do
      leave()
      assert.equal(2, held())
      assert(session:query("SELECT 1"))
      assert.equal(0, held())
    end
  end)

  it("lets an iterator in a variable go on after a break and a statement", function()
    local next_row, last = session:rows(ORDERED), nil
    for row in next_row do if row.id == 5 then break end end
    assert(session:query("SELECT 1"))
    for row in next_row do last = row.id end
    assert.equal(COUNT - 1, last)
  end)

  it("raises instead of ending early once its session is closed", function()
    local next_row = session:rows(ORDERED)
    session:close()
    assert.equal("55000", postgres.failure_of(function() repeat until not next_row() end).sqlstate)
  end)

  it("never exhausts the pool, however its loops are dropped", function()
    for _ = 1, 70 do
      for row in session:rows(ORDERED) do if row.id == 200 then break end end
      assert(held() == 2)
    end
    for _ = 1, 8 do assert.equal(0, w.engine:session():rows(ORDERED)().id) end
    local controller = cqueues.new()
    for _ = 1, 12 do
      controller:wrap(function()
        for row in w.engine:session():rows(ORDERED) do if row.id == 1 then break end end
      end)
    end
    assert(controller:loop())
    collectgarbage()
    assert(session:query("SELECT 1"))
  end)

  it("does not wait for its own locks", function()
    local seen = 0
    for row in session:rows(ORDERED) do
      if row.id == 0 then assert(session:query("ALTER TABLE t ALTER note SET DEFAULT ''")) end
      seen = seen + 1
    end
    assert.equal(COUNT, seen)
    for row in session:rows("SELECT id FROM t FOR UPDATE") do
      assert(held() == 0)
      if row.id == 0 then assert(session:query("UPDATE t SET note = note WHERE id = 0")) end
    end
  end)
end)
