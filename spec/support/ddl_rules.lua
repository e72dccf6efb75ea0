-- The rules that the DDL tests share: tables of every kind on two data sources.
local moonshard = require "moonshard"

local ddl_rules = {}

local TEXT = [[
dataSources:
  ds_0: { url: "@ds_0@" }
  ds_1: { url: "@ds_1@" }
rules:
- !SHARDING
  tables:
    t_order:
      actualDataNodes: ds_${0..1}.t_order_${0..1}
      databaseStrategy: &by_user
        standard: { shardingColumn: user_id, shardingAlgorithmName: source }
      tableStrategy:
        standard: { shardingColumn: order_id, shardingAlgorithmName: order }
    t_item:
      actualDataNodes: ds_${0..1}.t_item_${0..1}
      databaseStrategy: *by_user
      tableStrategy:
        standard: { shardingColumn: order_id, shardingAlgorithmName: item }
    t_user:
      actualDataNodes: ds_0.t_user_0, ds_1.t_user_1
      databaseStrategy: *by_user
      keyGenerateStrategy: { column: token, keyGeneratorName: uuid }
    Mixed:
      actualDataNodes: ds_0.Mixed_0, ds_1.Mixed_1
      databaseStrategy: *by_user
    sales.t_lead:
      actualDataNodes: ds_0.t_lead_0, ds_1.t_lead_1
      databaseStrategy: *by_user
  bindingTables:
  - t_order, t_item
  shardingAlgorithms:
    source: { type: INLINE, props: { algorithm-expression: "ds_${user_id % 2}" } }
    order: { type: INLINE, props: { algorithm-expression: "t_order_${order_id % 2}" } }
    item: { type: INLINE, props: { algorithm-expression: "t_item_${order_id % 2}" } }
  keyGenerators:
    uuid: { type: UUID }
- !BROADCAST
  tables: [t_status]
- !SINGLE
  tables: [ds_1.t_city, ds_1.v_city]
]]

local function write(text)
  local path = os.tmpname()
  local file = assert(io.open(path, "wb"))
  file:write(text)
  file:close()
  return path
end

function ddl_rules.load(text)
  local path = write(text)
  local engine, message = moonshard.load(path)
  os.remove(path)
  return assert(engine, message)
end

-- `urls` has one for each source. `schema` is the text of a schema file.
function ddl_rules.engine(urls, schema)
  local schema_path = schema and write(schema)
  local engine = ddl_rules.load(TEXT:gsub("@(ds_%d)@", urls) .. (schema and "schema: " .. schema_path or ""))
  if schema_path then os.remove(schema_path) end
  return engine
end

return ddl_rules
