# Orders and their items over two databases: the user picks the database, the order picks the table.
# Try it without a server: build/moonshard explain rules/orders/rules.yaml 'SELECT * FROM t_order WHERE user_id = 7'
schema: schema.sql

dataSources:
  ds_0:
    url: postgresql://orders@127.0.0.1:5432/ds_0
  ds_1:
    url: postgresql://orders@127.0.0.1:5432/ds_1

rules:
- !SHARDING
  tables:
    t_order:
      actualDataNodes: ds_${0..1}.t_order_${0..1}
      tableStrategy:
        standard: {shardingColumn: order_id, shardingAlgorithmName: order_table}
      keyGenerateStrategy: {column: order_id, keyGeneratorName: snowflake}
    t_order_item:
      actualDataNodes: ds_${0..1}.t_order_item_${0..1}
      tableStrategy:
        standard: {shardingColumn: order_id, shardingAlgorithmName: item_table}
      keyGenerateStrategy: {column: item_id, keyGeneratorName: snowflake}
  defaultDatabaseStrategy:
    standard: {shardingColumn: user_id, shardingAlgorithmName: user_database}

  # An order's items lie beside it, so their join stays on one node.
  bindingTables:
  - t_order, t_order_item

  shardingAlgorithms:
    user_database:
      type: INLINE
      props:
        algorithm-expression: ds_${user_id % 2}
    order_table:
      type: INLINE
      props:
        algorithm-expression: t_order_${order_id % 2}
    item_table:
      type: INLINE
      props:
        algorithm-expression: t_order_item_${order_id % 2}

  keyGenerators:
    snowflake:
      type: SNOWFLAKE
      props:
        worker-id: 1

# Every database has the whole catalogue, so any query can join it.
- !BROADCAST
  tables:
  - t_product
