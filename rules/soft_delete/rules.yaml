# DELETE stamps a note instead of removing it, and stamped notes are hidden unless session.vars.with_deleted is set.
# Try it: build/moonshard explain rules/soft_delete/rules.yaml 'DELETE FROM note WHERE id = 7'
schema: schema.sql

plugins:
- file: soft_delete.lua
  props:
    tables: note

dataSources:
  ds_0:
    url: postgresql://notes@127.0.0.1:5432/ds_0
  ds_1:
    url: postgresql://notes@127.0.0.1:5432/ds_1

rules:
- !SHARDING
  tables:
    note:
      actualDataNodes: ds_${0..1}.note
      databaseStrategy:
        standard: {shardingColumn: id, shardingAlgorithmName: by_id}
  shardingAlgorithms:
    by_id:
      type: MOD
      props:
        sharding-count: 2
