CREATE TABLE t_product (
  product_id integer PRIMARY KEY,
  name text NOT NULL,
  price numeric(10, 2) NOT NULL
);

CREATE TABLE t_order (
  order_id bigint PRIMARY KEY,
  user_id integer NOT NULL,
  status text NOT NULL DEFAULT 'new'
);

CREATE TABLE t_order_item (
  item_id bigint PRIMARY KEY,
  order_id bigint NOT NULL,
  user_id integer NOT NULL,
  product_id integer NOT NULL,
  quantity integer NOT NULL CHECK (quantity > 0)
);

CREATE INDEX t_order_by_user ON t_order (user_id);
