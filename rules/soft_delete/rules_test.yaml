# Run with: build/moonshard test rules/soft_delete/rules.yaml [--sandbox]
setup:
- INSERT INTO note (id, body) VALUES (7, 'old'), (8, 'new')

tests:
- name: DELETE stamps the note
  sql: DELETE FROM note WHERE id = 7
  nodes: [ds_1.note]
  units:
  - source: ds_1
    sql: UPDATE  note AS note SET deleted_at = now()  WHERE (id = 7) AND (note.deleted_at IS NULL)

- name: stamped notes are hidden
  sql: SELECT id FROM note
  nodes: [ds_0.note, ds_1.note]
  units:
  - source: ds_0
    sql: SELECT id FROM note AS note WHERE (note.deleted_at IS NULL)
  - source: ds_1
    sql: SELECT id FROM note AS note WHERE (note.deleted_at IS NULL)

- name: unless the session asks for them
  sql: SELECT id FROM note WHERE id = 7
  vars: {with_deleted: true}
  nodes: [ds_1.note]
  units:
  - source: ds_1
    sql: SELECT id FROM note WHERE (id = 7) AND ('true')
