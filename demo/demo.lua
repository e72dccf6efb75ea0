-- `make demo`: shows what becomes of each statement. It writes rows, so run it under `moonshard lua --sandbox`.
local moonshard = require "moonshard"
local plan_text = require "moonshard.cli.plan_text"
local table_text = require "moonshard.cli.table_text"

local ORDERS = "rules/orders/"

local STEPS = {
  {
    "A broadcast table is written everywhere, and its rows count once.",
    "INSERT INTO t_product VALUES (1, 'kettle', 39.90), (2, 'teapot', 24.50)",
  },
  {
    "Each row of an INSERT goes to its own node.",
    "INSERT INTO t_order (order_id, user_id) VALUES (100, 7), (101, 7), (102, 8), (104, 8)",
  },
  {
    "A missing key is generated. (Showing the plan and running it each draw their own.)",
    "INSERT INTO t_order_item (order_id, user_id, product_id, quantity) VALUES (101, 7, 1, 1), (101, 7, 2, 3)",
  },
  {
    "With both sharding keys, a read goes to one table.",
    "SELECT * FROM t_order WHERE user_id = $1 AND order_id = $2", { "7", "101" },
  },
  {
    "An IN list is split: each table is asked only for its own values.",
    "UPDATE t_order SET status = 'paid' WHERE user_id = 7 AND order_id IN (100, 101)",
  },
  {
    "Bound tables join on their node, and the broadcast table is there too.",
    "SELECT o.status, p.name, i.quantity * p.price AS total\n"
      .. "FROM t_order o JOIN t_order_item i ON i.user_id = o.user_id AND i.order_id = o.order_id\n"
      .. "JOIN t_product p ON p.product_id = i.product_id\n"
      .. "WHERE o.user_id = 7 AND o.order_id = 101 ORDER BY p.name",
  },
  {
    "Without a key, all nodes are asked at once.",
    "SELECT * FROM t_order WHERE status = 'new'",
  },
  {
    "Each node counts its own rows, and one server adds the counts up.",
    "SELECT status, count(*) FROM t_order GROUP BY status ORDER BY status",
  },
}

local function print_indented(label, text)
  print(("  %-8s%s"):format(label, (text:gsub("\n", "\n" .. (" "):rep(10)))))
end

local function show(engine, session, title, sql, params)
  print("\n" .. title)
  print_indented("SQL", sql)
  print_indented("route", plan_text(assert(engine:plan(sql, unpack(params)))))
  print_indented("result", table_text(assert(session:raw(sql, params))))
end

print(("This is a throwaway PostgreSQL, with the tables of %sschema.sql on every node."):format(ORDERS))
local engine = assert(moonshard.load(ORDERS .. "rules.yaml"))
local session = engine:session()

for _, step in ipairs(STEPS) do show(engine, session, step[1], step[2], step[3] or {}) end

session:close()
print("\nThe server and its files now go. Without one, you can still try:")
print(("  build/moonshard explain %srules.yaml 'SELECT * FROM t_order WHERE user_id = 7'"):format(ORDERS))
