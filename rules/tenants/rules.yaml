# Every statement sees and changes only the rows of session.vars.tenant, and goes to that tenant's database.
schema: schema.sql

plugins:
- file: tenant.lua
  props:
    column: tenant_id
    shared: priority

dataSources:
  ds_0:
    url: postgresql://tracker@127.0.0.1:5432/ds_0
  ds_1:
    url: postgresql://tracker@127.0.0.1:5432/ds_1

rules:
- !SHARDING
  tables:
    project:
      actualDataNodes: ds_${0..1}.project
    task:
      actualDataNodes: ds_${0..1}.task
  defaultDatabaseStrategy:
    standard: {shardingColumn: tenant_id, shardingAlgorithmName: by_tenant}
  bindingTables:
  - project, task
  shardingAlgorithms:
    by_tenant:
      type: LUA
      props:
        source: |
          local key = require "moonshard.key"
          return function(tenant) return key.mod(tenant, #targets) end

- !BROADCAST
  tables:
  - priority
