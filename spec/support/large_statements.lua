-- Statements on the fixture's tables that grow with `n`: in depth, or in width.
local large = {}

-- `#` in the pattern becomes 1 to n, and `@` the number before.
local function series(n, pattern, separator)
  local parts = {}
  for i = 1, n do parts[i] = pattern:gsub("[#@]", { ["#"] = i, ["@"] = i - 1 }) end
  return table.concat(parts, separator or "")
end

-- Each {pattern} is repeated n times. In {pattern|separator}, the separator goes between.
local function family(name, template)
  return {
    name = name,
    sql = function(n)
      return (template:gsub("{([^|}]*)|?([^}]*)}", function(pattern, separator)
        return series(n, pattern, separator)
      end):gsub("<n>", n))
    end,
  }
end

large.deep = {
  family("parentheses", "SELECT count(*) FROM sale WHERE {(}customer_id = 1{)}"),
  family("NOT", "SELECT count(*) FROM sale WHERE {NOT }customer_id = 1"),
  family("AND inside OR", "SELECT count(*) FROM sale WHERE {(sale_id = # OR units > # AND }true{)}"),
  family("calls", "SELECT {abs(}units{)} FROM sale ORDER BY 1"),
  family("calls around an aggregate", "SELECT {abs(}sum(units){)} FROM sale"),
  family("CASE", "SELECT sum({CASE WHEN units = # THEN # ELSE }0{ END}) FROM sale"),
  family("sums", "SELECT units{ + #} FROM sale ORDER BY 1"),
  family("sums of aggregates", "SELECT 0{ + max(units)} FROM sale"),
  family("sums as a group", "SELECT units{ + 1}, count(*) FROM sale GROUP BY units{ + 1}"),
  family("sums as a key", "SELECT count(*) FROM sale WHERE customer_id = 1{ + 0}"),
  family("casts of a key", "SELECT count(*) FROM sale WHERE customer_id = 1{::bigint}"),
  family("scalar subqueries", "SELECT {(SELECT }max(units) FROM sale{)}"),
  family("FROM subqueries", "SELECT count(*) FROM {(SELECT * FROM }sale{) AS s#}"),
  family("paged subqueries", "SELECT count(*) FROM {(SELECT id FROM }customer{ ORDER BY id LIMIT 5) AS s#}"),
  family("IN subqueries", "SELECT id FROM customer{ WHERE id IN (SELECT id FROM customer}{)}"),
  family("EXISTS subqueries",
    "SELECT id FROM customer c0 WHERE true{ AND EXISTS (SELECT FROM customer c# WHERE c#.id = c@.id}{)}"),
  family("nested WITH", "{WITH w AS (}SELECT id FROM customer{) SELECT id FROM w}"),
  family("nested WITH over a page",
    "{WITH w AS (}SELECT id FROM customer ORDER BY id LIMIT 5{) SELECT id FROM w}"),
  family("nested WITH of aggregates", "{WITH w AS (}SELECT id FROM customer{) SELECT max(id) AS id FROM w}"),
  family("grouped subqueries", "SELECT count(*) FROM {(SELECT name FROM }customer{ GROUP BY name) AS s#}"),
  family("LATERAL subqueries",
    "SELECT count(*) FROM customer c0{, LATERAL (SELECT FROM customer c#}{ WHERE id < 3) AS s#}"),
  family("joins on the key", "SELECT count(*) FROM customer c0{ JOIN customer c# ON c#.id = c@.id}"),
  family("joins with USING", "SELECT count(*) FROM customer c0{ LEFT JOIN customer c# USING (id)}"),
  family("joins across nodes", "SELECT count(*) FROM customer c0{ JOIN customer c# ON c#.name = c@.name}"),
  family("UNION", "SELECT id FROM customer{ UNION SELECT id FROM customer WHERE id = #}"),
  family("UNION ALL", "SELECT id FROM customer{ UNION ALL SELECT id FROM customer}"),
}

large.wide = {
  family("IN items", "SELECT count(*) FROM sale WHERE customer_id IN ({#|,})"),
  family("IN items with casts", "SELECT count(*) FROM sale WHERE customer_id IN ({#::bigint|,})"),
  family("IN items with comments", "SELECT count(*) FROM sale WHERE customer_id IN ({# /**/|,})"),
  family("IN rows", "SELECT count(*) FROM sale WHERE (customer_id, sale_id) IN ({(#, #)|,})"),
  family("two IN lists", "SELECT count(*) FROM sale WHERE customer_id IN ({#|,}) AND sale_id IN ({#|,})"),
  family("array items", "SELECT count(*) FROM sale WHERE customer_id = ANY (ARRAY[{#|,}])"),
  family("OR terms", "SELECT count(*) FROM sale WHERE {customer_id = #| OR }"),
  family("OR pairs", "SELECT count(*) FROM sale WHERE {customer_id = # AND sale_id = #| OR }"),
  family("AND terms", "SELECT count(*) FROM sale WHERE {customer_id >= -#| AND }"),
  family("AND of ORs", "SELECT count(*) FROM sale WHERE {(customer_id = # OR sale_id = #)| AND }"),
  family("WHEN arms", "UPDATE sale SET units = CASE sale_id {WHEN # THEN # }END"),
  family("rows", "INSERT INTO customer (id, name) VALUES {(#, 'n')|,}"),
  family("rows with casts", "INSERT INTO customer (id, name) VALUES {(#::bigint, lower('N'))|,}"),
  family("rows with computed keys", "INSERT INTO customer (id, name) VALUES {(abs(#), 'n')|,}"),
  family("rows with generated keys", "INSERT INTO sale (customer_id, made) VALUES {(#, now())|,}"),
  family("broadcast rows", "INSERT INTO state VALUES {('s#', lower('N'))|,}"),
  family("joined rows", "SELECT count(*) FROM customer JOIN (VALUES {(#::bigint)|,}) v (id) USING (id)"),
  family("columns", "SELECT {units + # AS c#|,} FROM sale ORDER BY units LIMIT 1"),
  family("aggregates", "SELECT {avg(units + #)|,} FROM sale"),
  family("groups", "SELECT {units + #|,} FROM sale GROUP BY {units + #|,}"),
  family("sort keys", "SELECT sale_id FROM sale ORDER BY {units + #,} sale_id"),
  family("sort positions", "SELECT {units + #|,} FROM sale ORDER BY {#|,}"),
  family("windows", "SELECT {rank() OVER (ORDER BY units + #)|,} FROM sale"),
  family("subqueries", "SELECT count(*) FROM sale WHERE {units <> (SELECT max(id) + # FROM customer)| AND }"),
  family("WITH queries",
    "WITH w0 AS (SELECT id FROM customer){, w# AS (SELECT id FROM w@)} SELECT count(*) FROM w<n>"),
  family("WITH queries used twice",
    "WITH w0 AS (SELECT id FROM customer){, w# AS (SELECT id FROM w@ JOIN w@ b USING (id))} SELECT count(*) FROM w<n>"),
  family("FROM items", "SELECT count(*) FROM customer c0{, customer c#} WHERE true{ AND c#.id = c@.id}"),
  family("statements", "{SELECT name FROM customer WHERE id = #;}"),
  family("comments", "SELECT count(*) {/**/} FROM sale {/*}{*/}"),
}

return large
