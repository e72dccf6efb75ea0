# A blog for Lapis. Users are spread over two databases, and each user's posts lie with that user.
# The tables are made by `lapis migrate`.
dataSources:
  ds_0:
    url: postgresql://blog@127.0.0.1:5432/ds_0
  ds_1:
    url: postgresql://blog@127.0.0.1:5432/ds_1

rules:
- !SHARDING
  tables:
    users:
      actualDataNodes: ds_${0..1}.users
      databaseStrategy:
        standard: {shardingColumn: id, shardingAlgorithmName: by_user}
    posts:
      actualDataNodes: ds_${0..1}.posts
      databaseStrategy:
        standard: {shardingColumn: user_id, shardingAlgorithmName: by_user}
      keyGenerateStrategy: {column: id, keyGeneratorName: post_ids}
  bindingTables:
  - users, posts
  shardingAlgorithms:
    by_user: {type: MOD, props: {sharding-count: 2}}
  keyGenerators:
    post_ids: {type: SNOWFLAKE}
