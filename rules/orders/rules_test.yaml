# Run with: build/moonshard test rules/orders/rules.yaml [--sandbox]
setup:
- INSERT INTO t_product VALUES (1, 'kettle', 39.90), (2, 'teapot', 24.50)
- INSERT INTO t_order (order_id, user_id) VALUES (100, 7), (101, 7), (102, 8), (103, 8)
- INSERT INTO t_order_item (order_id, user_id, product_id, quantity) VALUES (101, 7, 1, 1), (101, 7, 2, 3)

tests:
- name: both keys choose one table
  sql: SELECT * FROM t_order WHERE user_id = $1 AND order_id = $2
  params: [7, 101]
  nodes: [ds_1.t_order_1]
  units:
  - source: ds_1
    sql: SELECT * FROM t_order_1 WHERE user_id = $1 AND order_id = $2
    params: [7, 101]

- name: the user alone chooses the database
  sql: SELECT order_id FROM t_order WHERE user_id = 8 ORDER BY order_id
  nodes: [ds_0.t_order_0, ds_0.t_order_1]
  tier: ordered

- name: a generated key chooses the table
  sql: INSERT INTO t_order (user_id) VALUES (7), (7) RETURNING order_id
  nodes: [ds_1.t_order_0, ds_1.t_order_1]
  units:
  - source: ds_1
    sql: INSERT INTO t_order_1 (user_id, order_id) VALUES (7, 1) RETURNING order_id
  - source: ds_1
    sql: INSERT INTO t_order_0 (user_id, order_id) VALUES (7, 2) RETURNING order_id

- name: items join their order on its node
  sql: SELECT quantity FROM t_order JOIN t_order_item USING (user_id, order_id) WHERE user_id = 7 AND order_id = 101
  nodes: [ds_1.t_order_1, ds_1.t_order_item_1]

- name: a product is written everywhere
  sql: UPDATE t_product SET price = 42 WHERE product_id = 1
  nodes: [ds_0.t_product, ds_1.t_product]

- name: a count asks every node
  sql: SELECT status, count(*) FROM t_order GROUP BY status
  tier: finish

- name: an order needs its user
  sql: INSERT INTO t_order (order_id) VALUES (5)
  error: t_order.user_id

- name: an order is placed once
  sql: INSERT INTO t_order (order_id, user_id) VALUES (100, 7)
  nodes: [ds_1.t_order_0]
  fails: 23505
