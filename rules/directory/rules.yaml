# Tenants placed by a directory: each has an entry in tenants.txt, and a large one gets a database to itself.
# Try it: build/moonshard explain rules/directory/rules.yaml "SELECT * FROM invoice WHERE tenant = 'acme'"
schema: schema.sql

plugins:
- directory.lua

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
      type: directory
      props:
        file: tenants.txt
