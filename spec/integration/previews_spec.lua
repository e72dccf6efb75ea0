local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://localhost/ds_0"}
  ds_1: {url: "postgresql://localhost/ds_1"}
rules:
- !SHARDING
  tables:
    t:
      actualDataNodes: ds_${0..1}.t
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: spread}}
  shardingAlgorithms:
    spread: {type: JUMP_HASH, props: {sharding-count: 2}}
]]

describe("engine:plan with no schema file", function()
  it("says that a key's type is unknown, and agrees with a run once the table has been read", function()
    local w = world.new { rules = RULES, setup = { "CREATE TABLE t (id bigint)" } }
    finally(function() w:close() end)
    local select = "SELECT * FROM t WHERE id = $1"
    -- The first is planned, and the later ones are cached.
    for _, sql in ipairs { select, select, select, "INSERT INTO t (id) VALUES ($1)" } do
      for _, planner in ipairs { w.engine, w.session } do
        local plan = assert(planner:plan(sql, "7"))
        assert.equal("t.id", plan.unknown_types)
        assert.matches("the type of t.id is unknown", plan.reason, 1, true)
      end
    end
    assert.is_nil(w.engine:plan("SELECT * FROM t").unknown_types)
    assert(w.engine:query "INSERT INTO t SELECT generate_series(1, 20)")
    for id = 1, 20 do
      local plan = assert(w.engine:plan(select, tostring(id)))
      assert.is_nil(plan.unknown_types)
      assert.equal(1, #w:on(plan.units[1].source, select, { id }).rows)
    end
  end)
end)
