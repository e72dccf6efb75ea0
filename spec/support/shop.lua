-- Rules for one small sharded table on two fresh databases, for the specs of the hosts.
local shop = {}

local RULES = [[
dataSources:
  ds_0: {url: "%s", %s}
  ds_1: {url: "%s", %s}
rules:
- !SHARDING
  tables:
    item:
      actualDataNodes: ds_${0..1}.item
      databaseStrategy:
        standard: {shardingColumn: owner, shardingAlgorithmName: by_owner}
      keyGenerateStrategy: {column: id, keyGeneratorName: ids}
  shardingAlgorithms:
    by_owner: {type: INLINE, props: {algorithm-expression: "ds_${owner %% 2}"}}
  keyGenerators:
    ids: {type: SNOWFLAKE}
]]

-- `servers` are those of ds_0 and ds_1, and `pool` is YAML for both. Returns the rules and the databases' names.
function shop.new(servers, pool)
  local databases = {}
  for i, server in ipairs(servers) do
    databases[i] = server:fresh_database()
    server:query(databases[i], "CREATE TABLE item (id bigint PRIMARY KEY, owner int NOT NULL, note text)")
  end
  return RULES:format(servers[1]:url(databases[1]), pool, servers[2]:url(databases[2]), pool), databases
end

return shop
