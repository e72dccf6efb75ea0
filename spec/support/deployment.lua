-- A rules file over fresh databases, which a spec can rewrite.
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local deployment = {}

local RULES = [[
dataSources:
  ds_0: {url: "%s", maxPoolSize: %d}
  ds_1: {url: "%s", maxPoolSize: %d}
rules:
- !SHARDING
  tables:
    t:
      actualDataNodes: ds_${0..1}.t
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}
  shardingAlgorithms:
    by_id: %s
props: {%s}
]]

local Deployment = {}
Deployment.__index = Deployment

-- A table `t` has the ids 1 to `rows`, and its `place` names the data source. The schema `shifted` has another such
-- table, whose rows lie the other way round.
function deployment.new(rows)
  local server, folder = postgres.shared(), process.make_folder()
  process.run { "chmod", "755", folder }
  local self = setmetatable({ server = server, folder = folder, databases = {} }, Deployment)
  for i = 0, 1 do
    self.databases[i] = server:fresh_database()
    server:query(self.databases[i], "CREATE SCHEMA shifted")
    for shift, schema in pairs { [0] = "public", "shifted" } do
      server:query(self.databases[i], ("CREATE TABLE %s.t AS SELECT id, 'ds_%d' AS place "
        .. "FROM generate_series(1, %d) id WHERE (id + %d) %% 2 = %d"):format(schema, i, rows or 10, shift, i))
    end
  end
  self.path = self:write {}
  return self
end

-- `shift` is added to an id before it picks the source. An odd one goes with the schema `shifted`.
function Deployment:write(options)
  local size, urls = options.size or 4, {}
  local schema = (options.shift or 0) % 2 == 1 and "?currentSchema=shifted" or ""
  for i = 0, 1 do urls[i] = self.server:url(self.databases[i]) .. schema end
  local algorithm = options.algorithm
    or ('{type: INLINE, props: {algorithm-expression: "ds_${(id + %d) %% 2}"}}'):format(options.shift or 0)
  return process.write_file(self.folder .. "/" .. (options.name or "rules.yaml"),
    (options.head or "") .. RULES:format(urls[0], size, urls[1], size, algorithm, options.props or ""))
end

function Deployment:remove()
  process.remove_folder(self.folder)
end

-- Prometheus text as a table from series to value.
function deployment.samples(text)
  local samples = {}
  for series, value in ("\n" .. text):gmatch "\nmoonshard_([^\n]*) (%S+)" do samples[series] = tonumber(value) end
  return samples
end

return deployment
