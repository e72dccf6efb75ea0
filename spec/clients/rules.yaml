# The tables of the client programs. spec/support/clients.lua replaces the two URLs.
dataSources:
  ds_0: {url: "postgresql://127.0.0.1:1/ds_0"}
  ds_1: {url: "postgresql://127.0.0.1:1/ds_1"}
authority:
  users:
  - {user: app, password: secret}
rules:
- !SHARDING
  autoTables:
    account: &by_id
      actualDataSources: ds_0, ds_1
      shardingStrategy:
        standard: {shardingColumn: id, shardingAlgorithmName: four}
    sample: *by_id
    entry:
      actualDataSources: ds_0, ds_1
      shardingStrategy:
        standard: {shardingColumn: account_id, shardingAlgorithmName: four}
    pgbench_accounts: &by_aid
      actualDataSources: ds_0, ds_1
      shardingStrategy:
        standard: {shardingColumn: aid, shardingAlgorithmName: four}
    pgbench_history: *by_aid
    shop_customer:
      actualDataSources: ds_0, ds_1
      shardingStrategy:
        standard: {shardingColumn: id, shardingAlgorithmName: two}
    shop_order:
      actualDataSources: ds_0, ds_1
      shardingStrategy:
        standard: {shardingColumn: customer_id, shardingAlgorithmName: two}
  bindingTables:
  - account, entry
  - shop_customer, shop_order
  childTables:
    shop_line: {parent: shop_order, joinKey: order_id, parentKey: id}
  shardingAlgorithms:
    two: {type: MOD, props: {sharding-count: 2}}
    four: {type: MOD, props: {sharding-count: 4}}
- !BROADCAST
  tables: [currency, shop_product]
- !SINGLE
  tables: [ds_1.public.memo]
