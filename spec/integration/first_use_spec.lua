-- Processes that meet a table with no record at the same time.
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

describe("the first use of a table", function()
  it("works when another process records it between the visits to two sources", function()
    local server, folder, urls = postgres.shared(), process.make_folder(), {}
    for i = 1, 2 do
      local database = server:fresh_database()
      server:query(database, ("CREATE TABLE t AS SELECT id FROM generate_series(%d, 19, 2) id"):format(i - 1))
      urls[i] = server:url(database)
    end
    local path = process.write_file(folder .. "/rules.yaml", RULES:format(unpack(urls)))
    local slow, fast = assert(moonshard.load(path)), assert(moonshard.load(path))
    local read, overtaken = source_state.read, nil
    finally(function()
      source_state.read = read
      slow:close()
      fast:close()
      process.remove_folder(folder)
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
