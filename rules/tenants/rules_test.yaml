# Run with: build/moonshard test rules/tenants/rules.yaml [--sandbox]
vars: {tenant: 7}

setup:
- INSERT INTO project VALUES (7, 1, 'roof')

tests:
- name: a read is confined to the tenant
  sql: SELECT name FROM project
  nodes: [ds_1.project]
  units:
  - source: ds_1
    sql: SELECT name FROM project AS project WHERE (project.tenant_id = $1)
    params: [7]

- name: another tenant has another database
  sql: SELECT name FROM project
  vars: {tenant: 8}
  nodes: [ds_0.project]

- name: a row cannot be given to another tenant
  sql: INSERT INTO project VALUES (8, 2, 'fence')
  error: must be the session's tenant

- name: a session needs a tenant
  sql: SELECT name FROM project
  vars: {}
  error: the session has no tenant
