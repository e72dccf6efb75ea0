local heavy_reads = require "moonshard.exec.heavy_reads"
local host = require "moonshard.standalone.host"
local statement = require "moonshard.session.statement"
local trust = require "moonshard.exec.trust"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://localhost/a"}
  ds_1: {url: "postgresql://localhost/b"}
rules:
- !SHARDING
  tables:
    player:
      actualDataNodes: ds_${0..1}.player
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}
  shardingAlgorithms:
    by_id: {type: INLINE, props: {algorithm-expression: "ds_${id % 2}"}}
]]
local TOP = "SELECT id FROM player ORDER BY score DESC LIMIT 3 OFFSET 1"

describe("a read of all nodes that comes again", function()
  local w
  local holds, is_late, note_time = trust.holds, trust.is_late, heavy_reads.note_time

  local function rehearse(sql, params)
    for _ = 1, 7 do assert(w:same(sql, params)) end
  end

  local function general_runs(sql, params)
    local run, calls = statement.run, 0
    function statement.run(call)
      calls = calls + 1
      return run(call)
    end
    local ok, failure = pcall(w.same, w, sql, params)
    statement.run = run
    assert(ok, failure)
    return calls
  end

  local function behind_its_back(sql)
    for _, source in ipairs { "ds_0", "ds_1" } do w:on(source, sql) end
    assert(w:reference(sql))
  end

  setup(function()
    w = world.new { rules = RULES, setup = {
      "CREATE TABLE player (id int PRIMARY KEY, score int, name text)",
      "INSERT INTO player SELECT g, g * 7 % 23, chr(65 + g % 2 * 32 + g) FROM generate_series(1, 20) g",
    } }
    -- No check expires and no read counts as heavy, however slow the machine is.
    function trust.holds(verified_at) return verified_at ~= nil and verified_at > -math.huge end
    function trust.is_late(verified_at) return not trust.holds(verified_at) end
    function heavy_reads.note_time() end
    w.engine.rules.limits.catalog_age = math.huge
    w.engine.schema_cache:forget()
  end)

  teardown(function()
    trust.holds, trust.is_late, heavy_reads.note_time = holds, is_late, note_time
    w:close()
  end)

  it("takes the short path, and sees new rows", function()
    rehearse(TOP)
    w:same "UPDATE player SET score = 50 WHERE id = 4"
    assert.equal(0, general_runs(TOP))
  end)

  it("takes each call's own parameters and row count", function()
    local sql = "SELECT id, 10 / (score - $3) FROM player WHERE score < $2 ORDER BY score LIMIT $1"
    rehearse(sql, { 3, 20, -1 })
    assert.equal(0, general_runs(sql, { 3, 2, -2 }))
    assert.equal(0, general_runs(sql, { 3, 20, 1 }))
    assert.equal(1, general_runs(sql, { 8, 20, -1 }))
    sql = "SELECT id FROM player WHERE score > $1"
    rehearse(sql, { 5 })
    assert.equal(0, general_runs(sql, { 15 }))
  end)

  it("leaves routing by keys, and an order that only a server knows, to the general path", function()
    local by_keys, by_name = "SELECT id FROM player WHERE id IN ($1, $2)", "SELECT id FROM player ORDER BY name LIMIT 4"
    rehearse(by_keys, { 1, 2 })
    assert.equal(1, general_runs(by_keys, { 4, 3 }))
    rehearse(by_name)
    assert.equal(1, general_runs(by_name))
  end)

  it("notices a commit on both sources, and a column's new type", function()
    rehearse(TOP)
    -- Only after a lull does a read go without the gates, and so have to start again after a commit.
    host.sleep(0.3)
    rehearse(TOP)
    w:same "UPDATE player SET score = score + 100 WHERE id IN (1, 2)"
    assert.equal(1, general_runs(TOP))
    rehearse(TOP)
    behind_its_back "ALTER TABLE player ALTER score TYPE text"
    assert.equal(1, general_runs(TOP))
  end)
end)
