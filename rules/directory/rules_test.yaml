# Run with: build/moonshard test rules/directory/rules.yaml [--sandbox]
# Plans are made without a connection, so variables stand for the entries. The sandbox reads the table itself.
vars: {tenant.acme: dedicated, tenant.birch: shared, tenant.cedar: shared, tenant.nobody: ""}
setup:
- INSERT INTO tenant VALUES ('acme', 'dedicated'), ('birch', 'shared'), ('cedar', 'shared')

tests:
- name: each invoice goes where its tenant is listed
  sql: INSERT INTO invoice VALUES ('acme', 1, 900), ('birch', 1, 12.50), ('cedar', 1, 7)
  nodes: [dedicated.invoice, shared.invoice]
  units:
  - source: dedicated
    sql: INSERT INTO invoice VALUES ('acme', 1, 900)
  - source: shared
    sql: INSERT INTO invoice VALUES ('birch', 1, 12.50), ('cedar', 1, 7)

- name: a large tenant is read from its own database
  sql: SELECT * FROM invoice WHERE tenant = $1
  params: [acme]
  nodes: [dedicated.invoice]

- name: a total covers both databases
  sql: SELECT sum(total) FROM invoice
  nodes: [dedicated.invoice, shared.invoice]

- name: a tenant must be listed first
  sql: INSERT INTO invoice VALUES ('nobody', 1, 1)
  error: 23514

- name: SQL cannot point a tenant away from its rows
  sql: UPDATE tenant SET source = 'shared' WHERE name = 'acme'
  error: 0A000
