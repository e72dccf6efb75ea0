-- One case for each kind of fault that comparisons with PostgreSQL have found.
local world = require "spec.support.world"

local CASES = {
  { "aggregates in a parenthesised arm of a set operation",
    "SELECT id FROM customer UNION ALL (SELECT count(*) FROM customer GROUP BY name)",
    "((SELECT count(*) FROM sale GROUP BY state))" },
  { "ORDER BY a name that two spellings of one column share",
    "SELECT total, a.total FROM sale a JOIN sale USING (sale_id, customer_id, total) GROUP BY 1, 2 ORDER BY total" },
  { "column aliases on a join count the columns that are not used",
    "SELECT j.c, j.e FROM (visit v JOIN word w ON w.uses = v.customer_id) j (a, b, c, d, e, f)" },
  { "a subquery that is written twice stays one expression",
    "SELECT DISTINCT ON ((SELECT max(id) FROM customer)) id FROM customer ORDER BY (SELECT max(id) FROM customer), id",
    [[SELECT DISTINCT (SELECT count(*) FROM sale WHERE units = id) FROM customer
      ORDER BY (SELECT count(*) FROM sale WHERE units = id)]],
    [[SELECT id IN (SELECT uses FROM word), count(*) FROM customer GROUP BY id IN (SELECT uses FROM word)]],
    [[SELECT string_agg(DISTINCT (SELECT min(word) FROM word), ',' ORDER BY (SELECT min(word) FROM word)) FROM sale]] },
  { "a primary key covers its table's columns through a join's alias",
    "SELECT j.word, j.uses FROM (word w JOIN customer c ON c.id = w.uses) j GROUP BY 1",
    "SELECT * FROM (word w JOIN customer c ON c.id = w.uses) j (a, b) GROUP BY a, id" },
  { "a subquery's ORDER BY reaches the query around it",
    "SELECT array_agg(id) FROM (SELECT id FROM customer ORDER BY id DESC) q",
    "WITH q AS (SELECT name FROM customer ORDER BY name, id) SELECT string_agg(name, ',') FROM q",
    "SELECT * FROM (SELECT sale_id FROM sale ORDER BY sale_id DESC) q LIMIT 3" },
  { "a primary key covers its table's whole row",
    "SELECT to_json(c), count(*) FROM customer c JOIN sale s ON s.units = c.id GROUP BY c.id" },
  { "GROUP BY an output's name beside a function in FROM",
    "SELECT line_id AS k, sku, count(*) FROM line JOIN unnest(ARRAY[1, 2]) u (m) ON m = n, visit GROUP BY k",
    "SELECT state AS k, count(*) FROM sale, generate_series(1, 2) g GROUP BY k, state" },
  { "a repeated subquery does not take the label of the first",
    "SELECT (SELECT max(word) FROM word) FROM customer HAVING count(*) > 2 ORDER BY (SELECT max(word) FROM word)" },
  { "a recursive WITH query that only it reads",
    [[WITH RECURSIVE r (x) AS (SELECT word FROM word UNION SELECT name FROM r JOIN customer ON town = x)
      SELECT line_id FROM line]] },
  { "a primary key covers a column that USING merged",
    "SELECT line_id, customer_id, count(*) FROM line JOIN visit USING (customer_id) GROUP BY line_id" },
  { "a subquery in DISTINCT ON is not a FROM item",
    [[SELECT * FROM (SELECT DISTINCT ON ((SELECT name FROM customer WHERE id = customer_id)) sale_id FROM sale
      ORDER BY (SELECT name FROM customer WHERE id = customer_id), sale_id) s]] },
  { "a primary key that is in every grouping set covers its table's columns",
    "SELECT name, count(*) FROM customer GROUP BY GROUPING SETS ((id, town), (since, id))",
    "SELECT c.name, word, count(*) FROM customer c JOIN word ON uses = id GROUP BY id, ROLLUP (word)" },
  { "a key that a primary key covers is still NULL in the grouping sets that lack it",
    "SELECT c.*, count(*) FROM customer c GROUP BY id, CUBE (town, name)",
    "SELECT id, name, town AS t, count(*) FROM customer, word GROUP BY id, ROLLUP (t)" },
  { "a primary key covers columns through USING with a function",
    "SELECT id, name, count(*) FROM customer JOIN generate_series(1::bigint, 3) id USING (id) GROUP BY id" },
  { "a primary key covers columns that have no equality",
    "SELECT c.id, doc, spots, count(*) FROM customer c JOIN sale s ON s.customer_id = c.id GROUP BY c.id",
    "SELECT c.*, count(*) FROM customer c JOIN word ON uses = id GROUP BY c.id",
    "SELECT * FROM customer c JOIN word w ON uses = id GROUP BY c.id, w.word",
    "SELECT to_json(c), ROW(c.*)::text FROM word LEFT JOIN customer c ON uses = id + 3 GROUP BY c.id",
    [[SELECT id, doc ->> 'a', (SELECT count(*) FROM state WHERE doc ->> 'a' = '1')
      FROM customer JOIN word ON uses = id GROUP BY id, 2 HAVING doc IS NOT NULL ORDER BY doc ->> 'a', 1]] },
  { "a sharded table's name is a type",
    [[SELECT * FROM json_populate_record(NULL::customer, '{"id": 1}')]],
    { "SELECT (json_populate_record(NULL::public.sale, $1)).*", '{"units": 4}' },
    "SELECT sale_id, coalesce(s, NULL::sale)::text FROM sale s",
    "SELECT c.id, r.word FROM customer c JOIN word w ON uses = id, jsonb_populate_record(NULL::word, to_jsonb(w)) r",
    [[INSERT INTO word SELECT * FROM json_populate_recordset(NULL::word, '[{"word": "p"}, {"word": "q"}]')]],
    [[DELETE FROM word w USING json_populate_recordset(NULL::word, '[{"word": "p"}, {"word": "q"}]') r
      WHERE r.word = w.word]] },
  { "a set in the select list is expanded after ORDER BY and DISTINCT ON",
    "SELECT DISTINCT ON (town) town, generate_series(1, 3) FROM customer ORDER BY town, id",
    "SELECT word, generate_series(9, 1, -1) FROM word ORDER BY word",
    "SELECT unnest(places) FROM word ORDER BY word LIMIT 3" },
  { "a function that is written as a field is still an aggregate, or returns a set",
    "SELECT c.count FROM customer c",
    "SELECT (id).max, (c.id).sum, (c).count FROM customer c",
    "SELECT state FROM sale GROUP BY state HAVING (units).sum > 3",
    "SELECT (places).unnest FROM word ORDER BY word LIMIT 3",
    "SELECT (q).count FROM (SELECT id AS count FROM customer) q" },
  { "a built-in type hides a table of its name", "SELECT '{1,2,3}'::line" },
  { "a gathered row keeps its fields through functions",
    "SELECT (array_agg(c ORDER BY id))[1].name FROM customer c",
    "SELECT (lag(s) OVER (ORDER BY sale_id)).* FROM sale s",
    "SELECT u.* FROM unnest((SELECT array_agg(customer) FROM customer)) u",
    "SELECT (coalesce(c, c)).name, to_json(c)::text FROM word LEFT JOIN customer c ON uses = id + 3" },
  { "a sequence is used on its own data source",
    "SELECT count(DISTINCT nextval('ticket')) FROM customer",
    "SELECT id, nextval('public.ticket') FROM customer ORDER BY id LIMIT 3",
    "SELECT nextval('ticket') FROM customer WHERE id = 1",
    "SELECT nextval('ticket') FROM customer WHERE id = 2",
    "SELECT nextval('ticket') FROM town ORDER BY 1",
    "INSERT INTO visit SELECT '2024-01-05', nextval('ticket') FROM customer RETURNING customer_id" },
  { "a set-returning key of GROUP BY that is written twice is expanded once",
    "SELECT generate_series(1, 3) AS n, generate_series(1, 3) * 2, count(*) FROM sale GROUP BY n" },
  { "a key of DISTINCT ON that ORDER BY spells otherwise",
    "SELECT DISTINCT ON (units % 3) sale_id FROM sale ORDER BY (units) % 3, sale_id" },
  { "a column that is named as",
    "SELECT max(units) AS as FROM sale" },
  { "avg calls a volatile function once for each row",
    "SELECT round(avg(CASE WHEN random() < 0.5 THEN 7 END)) FROM sale",
    "SELECT round(avg(700) FILTER (WHERE random() < 0.5)) FROM sale" },
  { "EXISTS over gathered rows stops at the first",
    "SELECT EXISTS (SELECT FROM sale a, sale b, sale c, sale d, sale e)",
    "SELECT EXISTS (WITH RECURSIVE r (n) AS (SELECT id FROM customer UNION ALL SELECT n + 1 FROM r) TABLE r)" },
  { "the conditions on a WITH query that is read once",
    "WITH q (a, b) AS (SELECT customer_id, units, total FROM sale) SELECT total FROM q, word WHERE b = uses AND a > 9",
    "WITH q AS (SELECT units, total FROM sale) SELECT * FROM word LEFT JOIN q ON units = uses AND total > 200" },
  { "a column that is named after a table's row type",
    "SELECT (word).uses FROM (SELECT (('(a,1,)'::word)), 2) q",
    "SELECT to_json(q) FROM (SELECT NULL::word, count(*) FROM sale) q",
    "SELECT to_json(q) FROM (SELECT CAST(NULL AS word) FROM sale ORDER BY sale_id LIMIT 2) q" },
  { "a key of grouping sets that is written in two ways is one key",
    "SELECT s.sale_id, sale_id, s.sale_id FROM sale s JOIN line USING (sale_id, customer_id) GROUP BY ROLLUP (3, 2)",
    "SELECT sale_id FROM sale a NATURAL JOIN sale b GROUP BY CUBE (sale_id, a.sale_id)",
    "SELECT units FROM sale GROUP BY CUBE (1, units::int)",
    "SELECT units FROM sale s GROUP BY CUBE (1, (s).units)",
    "SELECT units FROM sale s GROUP BY CUBE (1, units(s))",
    "SELECT units + 1 FROM sale GROUP BY CUBE (1, (units) + 01)",
    "SELECT units + 1 FROM sale GROUP BY CUBE (1, units + '1')",
    "SELECT lower(state) FROM sale GROUP BY CUBE (1, pg_catalog.lower(state))",
    "SELECT state || 'a' FROM sale GROUP BY CUBE (1, state || $$a$$)",
    "SELECT made > '2024-2-1' FROM sale GROUP BY CUBE (1, made > '2024-02-01')",
    "SELECT date_trunc('day', made) FROM sale GROUP BY CUBE (1, date_trunc('day'::text, made))",
    "SELECT units BETWEEN 2 AND 4 FROM sale GROUP BY CUBE (1, units >= 2 AND units <= 4)" },
  { "a key of grouping sets that is selected in another spelling is not computed from other keys",
    "SELECT (units) + 1, count(*) FROM sale GROUP BY ROLLUP (units, units + 1)",
    "SELECT pg_catalog.abs(units - total) FROM sale GROUP BY units, total, ROLLUP (abs(units - total))",
    "SELECT sale_id, (units) + 1 FROM sale GROUP BY sale_id, ROLLUP (units + 1)",
    "SELECT line_id, l.sale_id FROM line l JOIN sale USING (sale_id, customer_id) GROUP BY 1, ROLLUP (sale_id)",
    "SELECT sale_id, units, made FROM sale GROUP BY sale_id, CUBE (made::date, units::numeric, units + 1)",
    "SELECT sale_id, units::int, mode() WITHIN GROUP (ORDER BY units) FROM sale GROUP BY sale_id, ROLLUP (2)" },
  { "a key of grouping sets that is no column is NULL where a set lacks it",
    "SELECT 1 + 1, current_user, count(*) FROM sale GROUP BY ROLLUP (1 + 1, current_user)",
    "SELECT (SELECT max(id) FROM customer), count(*) FROM sale GROUP BY ROLLUP ((SELECT max(id) FROM customer))",
    "SELECT sale_id, s::text FROM sale s GROUP BY sale_id, ROLLUP (s)" },
  { "a set-returning or volatile key in another spelling is not evaluated again",
    "SELECT unnest(places), count(*) FROM word GROUP BY places, unnest((places))",
    "SELECT generate_series(1, 2), count(*) FROM sale GROUP BY pg_catalog.generate_series(1, 2)",
    "SELECT random() < 2, count(*) FROM sale GROUP BY ROLLUP ((random()) < 2)" },
}

local REFUSED = {
  "SELECT * FROM json_populate_record(NULL::town, '{}')",
  "CREATE TABLE archive (old customer[])",
  "CREATE FUNCTION label(customer) RETURNS text LANGUAGE sql AS 'SELECT $1.name'",
  "SELECT c.xmin FROM customer c JOIN word ON uses = id",
  "SELECT array_agg(ctid) FROM customer",
  "SELECT sale_id, units FROM sale GROUP BY sale_id, ROLLUP (units::int)",
  "SELECT sale_id, units FROM sale s GROUP BY sale_id, ROLLUP (int4((s).units))",
  'SELECT sale_id, state FROM sale s GROUP BY sale_id, ROLLUP (state(s) COLLATE "default")',
  "SELECT a, c FROM (sale JOIN line USING (sale_id, customer_id)) j (a, b, c) GROUP BY a, CUBE ((j).c)",
  "SELECT word, places FROM word GROUP BY word, ROLLUP (places::int[])",
  "SELECT line_id, n FROM line l LEFT JOIN customer c (n) USING (n) GROUP BY line_id, ROLLUP (l.n::bigint)",
  "SELECT total FROM sale GROUP BY CUBE (total, total::numeric)",
  "SELECT count(*) FROM sale GROUP BY ROLLUP (current_date) HAVING current_date IS NULL",
  "SELECT (SELECT max(id) FROM customer) FROM sale GROUP BY ROLLUP ((SELECT max(customer.id) FROM customer))",
}

describe("a fault that a comparison found stays fixed:", function()
  local w
  lazy_setup(function()
    w = world.new { setup = require "spec.fixtures.rows" }
    assert(w:same "CREATE SEQUENCE ticket")
    assert(w:same [[ALTER TABLE customer ADD doc json DEFAULT '{"a":  1}', ADD spots point[] DEFAULT '{"(1,2)"}']])
  end)
  lazy_teardown(function() w:close() end)

  for _, case in ipairs(CASES) do
    it(case[1], function()
      for i = 2, #case do
        local query = type(case[i]) == "table" and case[i] or { case[i] }
        assert.is_truthy(w:same(query[1], { unpack(query, 2) }))
      end
    end)
  end

  for _, sql in ipairs(REFUSED) do
    it("refuses " .. sql, function()
      assert.same("0A000", select(3, w.session:raw(sql)))
    end)
  end
end)
