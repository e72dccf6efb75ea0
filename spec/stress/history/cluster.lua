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
PREVIOUS
dataSources: {SOURCES}
transaction: {recoveryIntervalMilliseconds: 500}
props: {PROPS}
rules:
- !SHARDING
  tables: {SHARDED}
  defaultDatabaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_source}}
  defaultTableStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_table}}
  shardingAlgorithms:
    by_source: {type: MOD, props: {sharding-count: SOURCE_COUNT}}
    by_table: {type: MOD, props: {sharding-count: TABLE_COUNT}}
- !BROADCAST
  tables: [BROADCAST_TABLES]
- !SINGLE
  defaultDataSource: ds_DEFAULT_SOURCE
]]
local SETTLE_ATTEMPTS = 30

-- options.pool is the size of each pool, and options.props a list of "name: value".
function Cluster.open(workloads, options)
  local self = setmetatable({ folder = process.make_folder(), workloads = workloads, options = options }, Cluster)
  self.servers, self.urls = servers.start { max_connections = 200 }
  self:write_rules { 3, 2 }
  self:connect()
  return self
end

-- `layout` is how many data sources there are, how many tables on each, and the default source's number if not 0.
-- `previous` is the path of other rules.
function Cluster:write_rules(layout, previous)
  local sources, sharded, broadcast = {}, {}, {}
  for i = 1, layout[1] do
    sources[i] = ('ds_%d: {url: "%s", maxPoolSize: %d}'):format(i - 1, self.urls[i], self.options.pool)
  end
  for _, workload in ipairs(self.workloads) do
    for _, name in ipairs(workload.sharded or {}) do
      sharded[#sharded + 1] = ('%s: {actualDataNodes: "ds_${0..%d}.%s_${0..%d}", lookupIndexes: [%s]}')
        :format(name, layout[1] - 1, name, layout[2] - 1, workload.lookup_column or "")
    end
    for _, name in ipairs(workload.broadcast or {}) do broadcast[#broadcast + 1] = name end
  end
  self.layout = layout
  self.rules = process.write_file(self.folder .. (previous and "/new.yaml" or "/rules.yaml"), (RULES:gsub("%u[%u_]+", {
    PREVIOUS = previous and "previous: " .. previous or "", SOURCES = table.concat(sources, ", "),
    PROPS = table.concat(self.options.props, ", "), SOURCE_COUNT = layout[1], TABLE_COUNT = layout[2],
    SHARDED = table.concat(sharded, ", "), BROADCAST_TABLES = table.concat(broadcast, ", "),
    DEFAULT_SOURCE = layout[3] or 0,
  })))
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
