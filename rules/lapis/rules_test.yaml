# Run with: build/moonshard test rules/lapis/rules.yaml [--sandbox]
setup:
- CREATE TABLE users (id serial PRIMARY KEY, name text)
- CREATE TABLE posts (id bigint, user_id integer, title text, PRIMARY KEY (user_id, id))
- INSERT INTO users (name) VALUES ('ada'), ('bo')
- INSERT INTO posts VALUES (10, 1, 'first'), (11, 2, 'second')

tests:
- name: a user is on one database
  sql: SELECT name FROM users WHERE id = 1
  nodes: [ds_1.users]

- name: the posts of a user lie with that user
  sql: SELECT title FROM users JOIN posts ON user_id = users.id WHERE users.id = 2
  tier: relay
  nodes: [ds_0.users, ds_0.posts]
