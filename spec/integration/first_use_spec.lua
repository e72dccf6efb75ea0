-- Processes that meet a table with no record at the same time.
local connections = require "moonshard.pg.connection"
local host = require "moonshard.standalone.host"
local moonshard = require "moonshard"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local source_state = require "moonshard.exec.record.source_state"

local RULES = [[
dataSources:
  ds_0: {url: "%s"}
  ds_1: {url: "%s"}
rules:
- !SHARDING
  tables:
    t:
      actualDataNodes: ds_${0..1}.t
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}
  shardingAlgorithms:
    by_id: {type: MOD, props: {sharding-count: 2}}
]]
local WAITING = [[
SELECT query_start FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()]]

describe("the first use of a table", function()
  local server, folder, path, databases

  before_each(function()
    server, folder, databases = postgres.shared(), process.make_folder(), {}
    for i = 1, 2 do
      databases[i] = server:fresh_database()
      server:query(databases[i], ("CREATE TABLE t AS SELECT id FROM generate_series(%d, 19, 2) id"):format(i - 1))
    end
    path = process.write_file(folder .. "/rules.yaml", RULES:format(server:url(databases[1]), server:url(databases[2])))
  end)
  after_each(function() process.remove_folder(folder) end)

  it("waits for as long as DDL holds the table", function()
    local engine, holder = assert(moonshard.load(path)), connections.open(server:source("holder", databases[2]), host)
    finally(function()
      holder:close()
      engine:close()
    end)
    local function send(sql)
      holder:queue(sql)
      holder:flush()
      assert.is_nil(select(2, holder:read()) or holder:finish())
    end
    send "BEGIN"
    send "LOCK t"
    local task = host.spawn(engine.query, engine, "SELECT id FROM t")
    local seen, waits = {}, 0
    while waits < 2 and not task.results do
      local row = server:query(databases[2], WAITING).rows[1]
      if row and not seen[row[1]] then seen[row[1]], waits = true, waits + 1 end
      host.sleep(0.02)
    end
    send "COMMIT"
    assert.equal(20, #assert(select(2, assert(host.wait(task)))))
  end)

  it("works when another process records it between the visits to two sources", function()
    local slow, fast = assert(moonshard.load(path)), assert(moonshard.load(path))
    local read, overtaken = source_state.read, nil
    finally(function()
      source_state.read = read
      slow:close()
      fast:close()
    end)
    function source_state.read(...)
      source_state.read = read
      local found = read(...)
      overtaken = #assert(fast:query "SELECT id FROM t")
      return found
    end
    local rows = assert(slow:query "SELECT id FROM t")
    assert.same({ 20, 20 }, { overtaken, #rows })
  end)
end)
