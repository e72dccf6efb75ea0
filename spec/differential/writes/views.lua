-- The views that random writes use in place of a table. Each has its table's columns.
local views = {}

views.over = { customer = "named_customer", sale = "small_sale", line = "sold_line", state = "any_state" }

-- Those that they write through. `sold_line` has a subquery and `any_state` a DISTINCT, so neither can be written.
views.written = { customer = "named_customer", sale = "small_sale", line = "any_line", note = "starred_note",
  address = "upper_address" }

views.definitions = {
  "CREATE VIEW named_customer AS SELECT * FROM customer WHERE name IS NOT NULL",
  "CREATE VIEW small_sale AS SELECT * FROM sale WHERE units < 8 OR units IS NULL",
  "CREATE VIEW sold_line AS SELECT * FROM line l WHERE EXISTS (SELECT FROM small_sale s "
    .. "WHERE s.sale_id = l.sale_id AND s.customer_id = l.customer_id)",
  "CREATE VIEW any_state AS SELECT DISTINCT * FROM state",
  "CREATE VIEW any_line AS SELECT * FROM line",
  "CREATE VIEW starred_note AS SELECT n.sale_id, body, stars FROM note n WHERE n.stars > 2",
  "CREATE VIEW town_address AS SELECT * FROM address WHERE town IS NOT NULL",
  "CREATE VIEW upper_address AS SELECT * FROM town_address WHERE floor > 0",
}

return views
