local golden = require "spec.support.golden"
local null = require("moonshard").null

local ONE = " WHERE customer_id = 2 AND sale_id = 1"

local CASES = {
  ["table names"] = {
    { "SELECT * FROM sale" .. ONE, "ds_0: SELECT * FROM sale_1" .. ONE, tier = "relay" },
    { "SELECT sale.state FROM sale" .. ONE, "ds_0: SELECT sale.state FROM sale_1 AS sale" .. ONE },
    { 'SELECT*FROM"sale"' .. ONE, "ds_0: SELECT*FROM sale_1" .. ONE },
    { "select public.sale.* from PUBLIC.SALE" .. ONE, "ds_0: select sale.* from PUBLIC.sale_1 AS sale" .. ONE },
    { "SELECT 1 FROM shop.sale s" .. ONE, "ds_0: SELECT 1 FROM shop.sale_1 s" .. ONE },
    { "SELECT sale FROM ONLY (sale)" .. ONE, "ds_0: SELECT sale FROM ONLY (sale_1) AS sale" .. ONE },
    { "SELECT sale.id FROM customer sale WHERE id = 3", "ds_1: SELECT sale.id FROM customer_1 sale WHERE id = 3" },
    { "WITH sale AS (SELECT 1) SELECT * FROM sale", "ds_0: WITH sale AS (SELECT 1) SELECT * FROM sale" },
    {
      "WITH customer AS (SELECT * FROM customer) SELECT * FROM customer WHERE id = 3",
      "ds_1: WITH customer AS (SELECT * FROM customer_1) SELECT * FROM customer WHERE id = 3",
    },
    {
      "/* sale */ SELECT 'sale' FROM customer WHERE id = $1 FOR UPDATE OF customer; -- sale",
      "ds_1: /* sale */ SELECT 'sale' FROM customer_1 AS customer WHERE id = $1 FOR UPDATE OF customer; -- sale <- 3",
      params = { 3 },
    },
    {
      "SELECT 1 FROM sale JOIN line USING (sale_id, customer_id) WHERE customer_id = 3",
      "ds_1: SELECT 1 FROM sale_0 JOIN line_0 USING (sale_id, customer_id) WHERE customer_id = 3",
      "ds_1: SELECT 1 FROM sale_1 JOIN line_1 USING (sale_id, customer_id) WHERE customer_id = 3",
      tier = "concat",
    },
    { "SELECT * FROM town, state", "ds_1: SELECT * FROM town, state" },
    { "SELECT * FROM elsewhere", "ds_0: SELECT * FROM elsewhere" },
    { "DELETE FROM state", "ds_0: DELETE FROM state", "ds_1: DELETE FROM state" },
  },
  ["IN split"] = {
    {
      "SELECT 1 FROM customer WHERE id IN (2, 1, NULL, 3)",
      "ds_0: SELECT 1 FROM customer_0 WHERE id IN (2)",
      "ds_1: SELECT 1 FROM customer_1 WHERE id IN (1, 3)",
    },
    {
      "UPDATE customer SET name = $4 WHERE id IN ($1, $2, $3)",
      "ds_0: UPDATE customer_0 SET name = $1 WHERE id IN ($2) <- x 2",
      "ds_1: UPDATE customer_1 SET name = $1 WHERE id IN ($2, $3) <- x 1 3",
      params = { 1, 2, 3, "x" },
    },
    {
      "SELECT $2::bigint FROM customer WHERE id IN ($1, $2)",
      "ds_0: SELECT $1::bigint FROM customer_0 WHERE id IN ($1) <- 2",
      "ds_1: SELECT $2::bigint FROM customer_1 WHERE id IN ($1, $2) <- 1 2",
      params = { 1, 2 },
    },
    {
      "DELETE FROM sale WHERE (customer_id, sale_id) IN ((2, 1), (3, 2), (4, 3))",
      "ds_0: DELETE FROM sale_1 WHERE (customer_id, sale_id) IN ((2, 1), (4, 3))",
      "ds_1: DELETE FROM sale_0 WHERE (customer_id, sale_id) IN ((3, 2))",
    },
    {
      "SELECT 1 FROM customer WHERE id = ANY (ARRAY[1, 2])",
      "ds_0: SELECT 1 FROM customer_0 WHERE id = ANY (ARRAY[2])",
      "ds_1: SELECT 1 FROM customer_1 WHERE id = ANY (ARRAY[1])",
    },
    {
      "SELECT 1 FROM customer WHERE id = ANY (ARRAY[1, '2'])",
      "ds_0: SELECT 1 FROM customer_0 WHERE id = ANY (ARRAY[1, '2'])",
      "ds_1: SELECT 1 FROM customer_1 WHERE id = ANY (ARRAY[1, '2'])",
    },
    {
      "SELECT 1 FROM customer WHERE id = ANY ('{1,2}'::int8[])",
      [[ds_0: SELECT 1 FROM customer_0 WHERE id = ANY ('{2}'::int8[])]],
      [[ds_1: SELECT 1 FROM customer_1 WHERE id = ANY ('{1}'::int8[])]],
    },
    {
      "SELECT 1 FROM customer WHERE id = ANY ($1)",
      'ds_0: SELECT 1 FROM customer_0 WHERE id = ANY ($1) <- {2}',
      'ds_1: SELECT 1 FROM customer_1 WHERE id = ANY ($1) <- {1,3}',
      params = { { 1, 2, 3 } },
    },
    {
      "SELECT 1 FROM customer WHERE id IN (NULL, 1, 3) OR name = 'a'",
      "ds_0: SELECT 1 FROM customer_0 WHERE id IN (1) OR name = 'a'",
      "ds_1: SELECT 1 FROM customer_1 WHERE id IN (1, 3) OR name = 'a'",
    },
    {
      "SELECT 1 FROM customer WHERE id IN (1, 1 + 1)",
      "ds_0: SELECT 1 FROM customer_0 WHERE id IN (1, 1 + 1)",
      "ds_1: SELECT 1 FROM customer_1 WHERE id IN (1, 1 + 1)",
    },
    {
      "SELECT 1 FROM customer WHERE id NOT IN (1, 2)",
      "ds_0: SELECT 1 FROM customer_0 WHERE id NOT IN (1, 2)",
      "ds_1: SELECT 1 FROM customer_1 WHERE id NOT IN (1, 2)",
    },
  },
  ["ranges and impossible keys"] = {
    {
      "SELECT 1 FROM visit WHERE at >= date '2024-02-01' AND at < '2024-03-01'",
      "ds_0: SELECT 1 FROM visit_202402 WHERE at >= date '2024-02-01' AND at < '2024-03-01'",
    },
    { "SELECT 1 FROM visit WHERE at = '2031-01-01'", "ds_0: SELECT 1 FROM visit_202401 WHERE at = '2031-01-01'" },
    { "SELECT 1 FROM sale WHERE sale_id = $1", "ds_0: SELECT 1 FROM sale_0 WHERE sale_id = $1 <- NULL",
      params = { null } },
    { "SELECT 1 FROM sale WHERE sale_id = $1", "1 needed, 2 given", params = { 1, 2 }, fails = "08P01" },
  },
  ["VALUES split"] = {
    {
      "INSERT INTO customer VALUES (1, 'a'), (2, '),('), (3, NULL) RETURNING id",
      "ds_1: INSERT INTO customer_1 VALUES (1, 'a'), (3, NULL) RETURNING id",
      "ds_0: INSERT INTO customer_0 VALUES (2, '),(') RETURNING id",
    },
    {
      "INSERT INTO customer (name, id) VALUES (upper($1), $2), ($1, $3) ON CONFLICT (id) DO UPDATE SET town = $4",
      "ds_1: INSERT INTO customer_1 (name, id) VALUES (upper($1), $2) ON CONFLICT (id) "
        .. "DO UPDATE SET town = $3 <- a 1 t",
      "ds_0: INSERT INTO customer_0 (name, id) VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET town = $3 <- a 2 t",
      params = { "a", 1, 2, "t" },
    },
    { "INSERT INTO customer (name) VALUES ('a')", "customer.id", fails = "23502" },
    { "INSERT INTO customer VALUES (1), (NULL)", "customer.id", fails = "23502" },
    { "INSERT INTO visit VALUES ('2031-01-01')", "visit takes a row with at = 2031-01-01", fails = "23514" },
  },
  ["generated keys"] = {
    {
      "INSERT INTO sale (customer_id) VALUES (2), (2)",
      "ds_0: INSERT INTO sale_1 (customer_id, sale_id) VALUES (2, 101)",
      "ds_0: INSERT INTO sale_0 (customer_id, sale_id) VALUES (2, 102)",
      generates = true,
    },
    {
      "INSERT INTO sale VALUES (DEFAULT,1,'a'), (6,$2,'b'), (8,$1,'c')",
      "ds_1: INSERT INTO sale_1 VALUES ($1, 1, 'a') <- 101",
      "ds_0: INSERT INTO sale_0 VALUES (6,$1,'b'), (8,$2,'c') <- 4 2",
      params = { 2, 4 },
      generates = true,
    },
    {
      "INSERT INTO sale VALUES (DEFAULT, $1, lower('A')), (7, $1, 'b')",
      "ds_1: INSERT INTO sale_1 VALUES ($1, $2, lower('A')), (7, $2, 'b') <- 101 3",
      params = { 3 },
      generates = true,
    },
  },
}

for title, cases in pairs(CASES) do
  describe(title, function()
    for _, case in ipairs(cases) do
      it(case[1], function()
        golden.check(assert, case)
      end)
    end
  end)
end
