-- The servers and rules of the history checker, and its own view of the data.
local lookup_indexes = require "moonshard.admin.lookup_indexes"
local moonshard = require "moonshard"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local result = require "moonshard.pg.result"
local servers = require "spec.stress.servers"

local Cluster = {}
Cluster.__index = Cluster

local RULES = [[
dataSources:
  ds_0: {url: "URL_1", maxPoolSize: POOL}
  ds_1: {url: "URL_2", maxPoolSize: POOL}
  ds_2: {url: "URL_3", maxPoolSize: POOL}
transaction: {recoveryIntervalMilliseconds: 500}
props: {PROPS}
rules:
- !SHARDING
  tables: {SHARDED}
  defaultDatabaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_three}}
  defaultTableStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_two}}
  shardingAlgorithms:
    by_three: {type: MOD, props: {sharding-count: 3}}
    by_two: {type: MOD, props: {sharding-count: 2}}
- !BROADCAST
  tables: [BROADCAST_TABLES]
]]
local SETTLE_ATTEMPTS = 30

-- options.pool is the size of each pool, and options.props a list of "name: value".
function Cluster.open(workloads, options)
  local self = setmetatable({ folder = process.make_folder(), workloads = workloads }, Cluster)
  local urls
  self.servers, urls = servers.start { max_connections = 200 }
  local sharded, broadcast = {}, {}
  for _, workload in ipairs(workloads) do
    for _, name in ipairs(workload.sharded or {}) do
      sharded[#sharded + 1] = ('%s: {actualDataNodes: "ds_${0..2}.%s_${0..1}", lookupIndexes: [%s]}')
        :format(name, name, workload.lookup_column or "")
    end
    for _, name in ipairs(workload.broadcast or {}) do broadcast[#broadcast + 1] = name end
  end
  self.rules = process.write_file(self.folder .. "/rules.yaml", (RULES:gsub("%u[%u%d_]+", {
    URL_1 = urls[1], URL_2 = urls[2], URL_3 = urls[3], POOL = options.pool, PROPS = table.concat(options.props, ", "),
    SHARDED = table.concat(sharded, ", "), BROADCAST_TABLES = table.concat(broadcast, ", "),
  })))
  self:connect()
  return self
end

-- A new engine has no connections to a server that has crashed since.
function Cluster:connect()
  if self.engine then self.engine:close() end
  self.engine = assert(moonshard.load(self.rules))
end

function Cluster:query(sql)
  return assert(self.engine:query(sql))
end

-- Asks each data source directly. Returns rows of text, by source name.
function Cluster:on_each(sql)
  local answers = {}
  for _, source in ipairs(self.engine.rules.sources) do
    answers[source.name] = result.raw(postgres.run(source, sql)).rows
  end
  return answers
end

function Cluster:reset()
  for _, workload in ipairs(self.workloads) do
    for _, names in ipairs { workload.sharded or {}, workload.broadcast or {} } do
      for _, name in ipairs(names) do self:query("DROP TABLE IF EXISTS " .. name) end
    end
    for _, sql in ipairs(workload.setup) do self:query(sql) end
  end
  assert(lookup_indexes.update(self.engine, { say = function() end }))
end

-- Ends the commits that faults interrupted.
function Cluster:settle()
  self:connect()
  for _ = 1, SETTLE_ATTEMPTS do
    local prepared = 0
    for _, rows in pairs(self:on_each "SELECT gid FROM pg_prepared_xacts") do prepared = prepared + #rows end
    if prepared == 0 then return end
    self.engine:recover()
  end
  error("recovery leaves prepared transactions")
end

-- Who waits for whom, to explain a stall.
function Cluster:activity()
  local lines = {}
  for source, rows in pairs(self:on_each [[
    SELECT concat_ws(' ', pid, state, wait_event, pg_blocking_pids(pid), left(query, 160)) FROM pg_stat_activity
    WHERE datname = current_database() AND state <> 'idle' AND pid <> pg_backend_pid()
    UNION ALL SELECT 'prepared ' || gid FROM pg_prepared_xacts WHERE database = current_database()]]) do
    for _, row in ipairs(rows) do lines[#lines + 1] = ("    %s: %s"):format(source, row[1]:gsub("%s+", " ")) end
  end
  return table.concat(lines, "\n")
end

function Cluster:close()
  self.engine:close()
  for _, server in ipairs(self.servers) do server:stop() end
  process.remove_folder(self.folder)
end

return Cluster
