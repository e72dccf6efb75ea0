-- The views that random writes read in place of a table. Each has its table's columns.
local views = {}

views.over = { customer = "named_customer", sale = "small_sale", line = "sold_line", state = "any_state" }

views.definitions = {
  "CREATE VIEW named_customer AS SELECT * FROM customer WHERE name IS NOT NULL",
  "CREATE VIEW small_sale AS SELECT * FROM sale WHERE units < 8 OR units IS NULL",
  "CREATE VIEW sold_line AS SELECT * FROM line l WHERE EXISTS (SELECT FROM small_sale s "
    .. "WHERE s.sale_id = l.sale_id AND s.customer_id = l.customer_id)",
  "CREATE VIEW any_state AS SELECT DISTINCT * FROM state",
}

return views
