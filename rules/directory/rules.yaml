# Tenants placed by a directory: the table `tenant` names each one's database, and a large one gets one to itself.
# Try it: build/moonshard shell --sandbox rules/directory/rules.yaml
schema: schema.sql

dataSources:
  shared:
    url: postgresql://billing@127.0.0.1:5432/shared
  dedicated:
    url: postgresql://billing@127.0.0.1:5432/dedicated

rules:
- !SHARDING
  tables:
    invoice:
      actualDataNodes: shared.invoice, dedicated.invoice
      databaseStrategy:
        standard: {shardingColumn: tenant, shardingAlgorithmName: by_tenant}
  shardingAlgorithms:
    by_tenant:
      type: DIRECTORY
      props: {table: tenant, key-column: name, target-column: source}
- !BROADCAST
  tables: [tenant]
