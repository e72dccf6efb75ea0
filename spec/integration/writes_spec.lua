local world = require "spec.support.world"

local TABLES = { "customer", "sale", "line", "visit", "word", "state", "town" }

local function copies_agree(w, name)
  local sql = "SELECT t::text FROM " .. name .. " t ORDER BY 1"
  assert.same(w:on("ds_0", sql).rows, w:on("ds_1", sql).rows)
end

-- Rows are found by their keys only if they lie where the keys say.
local function check_tables(w)
  for _, name in ipairs(TABLES) do
    w:same("SELECT * FROM " .. name)
  end
  copies_agree(w, "state")
  for source, parity in pairs({ ds_0 = 0, ds_1 = 1 }) do
    for n = 0, 1 do
      local misplaced = "SELECT FROM sale_%d WHERE customer_id %% 2 <> %d OR sale_id %% 2 <> %d"
      assert.same(0, w:on(source, misplaced:format(n, parity, n)).count)
    end
  end
end

local GET_OR_CREATE = "WITH n AS (INSERT INTO customer (id) VALUES ($1) ON CONFLICT DO NOTHING RETURNING id) "
  .. "SELECT id, 'made' FROM n UNION ALL SELECT id, 'found' FROM customer WHERE id = $1"

local LIKE_POSTGRES = {
  "INSERT INTO sale (sale_id, customer_id) VALUES (9000 + 1, length('abc')), (9002.6, 1.5), ('9004', 2)",
  { "INSERT INTO sale (sale_id, customer_id) VALUES ($1::int + 1, abs($2::int)), (9011, $3)", { "9009", "-3", "4" } },
  "INSERT INTO sale (sale_id, customer_id) VALUES ((SELECT max(sale_id) + 1 FROM sale), 5) RETURNING sale_id",
  "INSERT INTO sale (sale_id, customer_id, units) VALUES (9100, 5, (SELECT count(*) FROM line)), (9101, 6, 0)",
  "INSERT INTO sale (sale_id, customer_id) VALUES ('1'::text || '', 2)",
  "INSERT INTO visit VALUES ('January 31, 2024 24:00', 1), (date '2024-03-01' + 1, 2)",
  "INSERT INTO word VALUES (007, 1), (upper('x'), 2)",
  "INSERT INTO customer SELECT sale_id + 20000, state, NULL, '2024-01-01' FROM sale WHERE sale_id < 20 RETURNING *",
  "INSERT INTO customer (id) SELECT 1 FROM sale WHERE false RETURNING id",
  "INSERT INTO customer (id) SELECT state FROM sale WHERE false",
  { "INSERT INTO customer SELECT * FROM unnest($1::int[], $2::text[])", { "{30001,30002}", [[{"it's",NULL}]] } },
  "WITH n AS (SELECT count(*) FROM sale) INSERT INTO word SELECT g, count, '{1}' FROM n, generate_series(1, 5) g",
  "INSERT INTO customer SELECT id, 'again' FROM customer ON CONFLICT (id) DO UPDATE SET name = excluded.name",
  "INSERT INTO state SELECT 'n' || id, name FROM customer WHERE id < 6",
  "INSERT INTO town SELECT 't' || id, 'XX' FROM customer WHERE id < 6",
  "INSERT INTO town VALUES ((SELECT 'c' || count(*) FROM sale))",
  "UPDATE sale SET units = 0 WHERE total > (SELECT avg(total) FROM sale)",
  "UPDATE sale s SET state = c.town FROM customer c WHERE c.id = s.units RETURNING s.sale_id, c.id",
  "UPDATE sale SET units = (SELECT count(*) FROM line l WHERE l.n = sale.units)",
  "UPDATE customer c SET name = (SELECT max(state) FROM sale WHERE customer_id = c.id)",
  "UPDATE state SET label = (SELECT count(*) FROM sale WHERE sale.state = state.state)",
  "UPDATE town SET country = 'YY' WHERE town IN (SELECT town FROM customer)",
  "UPDATE sale SET customer_id = customer_id + 2, units = 1 WHERE sale_id < 10 RETURNING units",
  { "UPDATE sale SET sale_id = $1, customer_id = $2 WHERE sale_id = $1", { "9100", "5" } },
  "INSERT INTO sale VALUES (9100, 7) ON CONFLICT (sale_id) DO UPDATE SET customer_id = 9",
  "DELETE FROM line WHERE line_id IN (SELECT line_id FROM line ORDER BY line_id LIMIT 3)",
  "DELETE FROM customer c USING sale s WHERE s.customer_id = c.id AND s.sale_id < 5",
  "DELETE FROM word w WHERE NOT EXISTS (SELECT FROM customer WHERE id = w.uses)",
  "WITH n AS (INSERT INTO sale (sale_id, customer_id) VALUES (9200, 1), (9201, 2) RETURNING *) SELECT * FROM n",
  { "WITH n AS (INSERT INTO sale (sale_id, customer_id) VALUES ($1, $2) RETURNING sale_id) "
    .. "INSERT INTO line SELECT $1, sale_id, $2 FROM n RETURNING *", { "9202", "3" } },
  { "WITH n AS (INSERT INTO customer (id) VALUES ($1)) SELECT $1", { "9203" } },
  "WITH j AS (SELECT sale_id FROM sale ORDER BY 1 LIMIT 3), u AS (UPDATE sale SET units = 8 FROM j "
    .. "WHERE j.sale_id = sale.sale_id RETURNING customer_id) SELECT name FROM u JOIN customer ON id = customer_id",
  "WITH d (id) AS (DELETE FROM sale WHERE sale_id > 9199 RETURNING sale_id), "
    .. "s AS (INSERT INTO state SELECT id FROM d RETURNING state) SELECT count(*), max(state) FROM s",
  "WITH n AS (INSERT INTO customer (id) VALUES (9204), (9205) RETURNING id) SELECT 1 / (id - 9205) FROM n",
  "WITH m AS (SELECT max(sale_id) + 1 AS id FROM sale) INSERT INTO sale VALUES ((SELECT id FROM m), 1) RETURNING *",
  { "UPDATE sale SET units = 2 WHERE sale_id > $1 AND EXISTS (SELECT FROM customer WHERE $1 IS NULL OR id > 1)",
    { "3" } },
  { "INSERT INTO customer (id, name) SELECT $1, $1 / 2 WHERE NOT EXISTS (SELECT FROM sale WHERE sale_id = $1)",
    { "9301" } },
  { GET_OR_CREATE, { "9401" } },
  { GET_OR_CREATE, { "9401" } },
  { GET_OR_CREATE, { "9402" } },
  "WITH n AS (INSERT INTO customer VALUES (9402) ON CONFLICT ON CONSTRAINT customer_pkey DO NOTHING) SELECT 1",
  { "INSERT INTO sale (sale_id, customer_id, units, state) VALUES (9600, 1, $1 + 1, 'x'), (9601, 2, 1, $1)",
    { "007" } },
  { "INSERT INTO customer (id, name) VALUES ($1::int + 9600, $1)", { "02" } },
  { "INSERT INTO sale (total, sale_id, customer_id) VALUES ($1::numeric, $1 / 2 * 2, 1)", { "9603" } },
  { "INSERT INTO customer (id, name) VALUES ($1, $1), (9605, 'x')", { "9604" } },
  { "INSERT INTO customer (id) SELECT $1 + 0 ON CONFLICT ON CONSTRAINT customer_pkey DO UPDATE SET name = $1",
    { "09602" } },
  { "WITH n AS (INSERT INTO customer SELECT (json_populate_record(NULL::customer, $2)).id + $1 "
    .. "ON CONFLICT ON CONSTRAINT customer_pkey DO NOTHING) SELECT $1", { "1", '{"id": 9605}' } },
  "INSERT INTO customer (id) VALUES (9), (10), (9) ON CONFLICT (id) DO UPDATE SET name = 'x' WHERE true RETURNING id",
  "INSERT INTO customer (id) VALUES (9), (10), (9 + 0) ON CONFLICT (id) DO UPDATE SET name = 'x' "
    .. "WHERE customer.name IS DISTINCT FROM 'x' RETURNING id",
  "INSERT INTO customer (id) VALUES (9610), (generate_series(9611, 9611))",
  "INSERT INTO customer (id) VALUES (now())",
  "INSERT INTO customer (since, id) SELECT '2024-01-01', date FROM generate_series(9620, 9629) date "
    .. "ORDER BY date DESC LIMIT 1",
  "INSERT INTO sale (sale_id, customer_id) SELECT 9630, 1 WHERE now() IS NOT NULL",
  "WITH a AS (DELETE FROM sale WHERE sale_id = 9630 AND customer_id = 1 RETURNING now()), "
    .. "b AS (INSERT INTO customer (id) VALUES (9630) RETURNING now()) SELECT a.now = b.now FROM a, b",
  "WITH n AS (INSERT INTO customer (id) VALUES (9701) RETURNING id) "
    .. "UPDATE sale SET units = 3 FROM customer c WHERE sale.customer_id = c.id AND c.id = 15 RETURNING sale_id",
  "WITH unread AS (SELECT missing FROM sale), d AS (DELETE FROM customer WHERE id = 9701) SELECT 1",
  "WITH a AS (SELECT 1 / 0 FROM sale), unread AS (TABLE a), d AS (DELETE FROM customer WHERE id = 9701) SELECT 1",
  "WITH old AS (SELECT * FROM word), u AS (UPDATE word SET uses = 9) SELECT * FROM old",
  { "WITH p AS (SELECT $1::int AS top), other AS (TABLE town), "
    .. "old (k) AS (SELECT sale_id FROM sale, p WHERE sale_id < top), "
    .. "d AS (DELETE FROM sale USING old, other WHERE sale_id = k RETURNING sale_id) "
    .. "SELECT count(*), $1 FROM old, d", { "12" } },
  "WITH job AS (SELECT line_id FROM line ORDER BY 1 LIMIT 2 FOR UPDATE SKIP LOCKED), "
    .. "kept AS (INSERT INTO word SELECT 'line ' || line_id FROM job) "
    .. "DELETE FROM line WHERE line_id IN (TABLE job) RETURNING line_id",
  "DELETE FROM state WHERE state IN (SELECT state FROM state ORDER BY 1 LIMIT 1)",
  "UPDATE sale SET customer_id = customer_id + 1",
  "UPDATE sale SET (units, customer_id) = (SELECT 1, 2)",
  "INSERT INTO sale SELECT * FROM sale ON CONFLICT (sale_id) DO UPDATE SET customer_id = 2",
}

local REFUSED = {
  { "UPDATE state SET label = random()", "random()" },
  { "INSERT INTO customer SELECT FROM sale", "needs a column" },
  { "DELETE FROM sale WHERE ctid IN (SELECT ctid FROM sale LIMIT 1)", "ctid" },
  { "WITH gone AS (DELETE FROM sale RETURNING 1) UPDATE sale SET units = 1", "must not show the change" },
}

describe("a write", function()
  local w

  lazy_setup(function()
    w = world.new({ setup = require "spec.fixtures.rows" })
  end)

  lazy_teardown(function()
    w:close()
  end)

  for _, case in ipairs(LIKE_POSTGRES) do
    it("does as PostgreSQL: " .. (case[1] or case), function()
      w:same(case[1] or case, case[2])
      check_tables(w)
    end)
  end

  for _, case in ipairs(REFUSED) do
    it("is refused and changes nothing: " .. case[1], function()
      local _, message, sqlstate = w.session:raw(case[1])
      assert.same("0A000", sqlstate, message)
      assert.matches(case[2], message, 1, true)
      check_tables(w)
    end)
  end

  it("returns rows in the order of VALUES, also when some are skipped", function()
    local insert = "INSERT INTO customer (id) VALUES (504), (501), (%d), (503), (502) %s RETURNING id"
    assert.same({ { "504" }, { "501" }, { "505" }, { "503" }, { "502" } }, w.session:raw(insert:format(505, "")).rows)
    assert(w.session:raw("DELETE FROM customer WHERE id IN (501, 502, 504)"))
    local skipping = insert:format(506, "ON CONFLICT DO NOTHING")
    assert.same({ { "504" }, { "501" }, { "506" }, { "502" } }, w.session:raw(skipping).rows)
  end)

  it("returns the rows of a conditional upsert in the order of VALUES", function()
    local upsert = "INSERT INTO customer (id) VALUES (503), (502), (501), (504), (505) "
      .. "ON CONFLICT (id) DO UPDATE SET name = 'x' WHERE customer.id <> 503 RETURNING id"
    assert.same({ { "502" }, { "501" }, { "504" }, { "505" } }, w.session:raw(upsert).rows)
  end)

  it("gives the defaults that read the clock one time on all nodes", function()
    local function value(sql) return assert(w.session:raw(sql)).rows[1][1] end
    assert(w.session:raw("ALTER TABLE sale ALTER made SET DEFAULT now()"))
    assert(w.session:raw("INSERT INTO sale VALUES (8001, 1), (8002, 2)"))
    assert.same("1", value("SELECT count(DISTINCT made) FROM sale WHERE sale_id IN (8001, 8002)"))
    for first = 1, 2 do
      assert(w.session:raw("BEGIN; SELECT FROM customer WHERE id = " .. first))
      assert(w.session:raw("INSERT INTO sale VALUES (8003, 1); INSERT INTO sale VALUES (8004, 2)"))
      assert(w.session:raw("INSERT INTO sale (customer_id) VALUES (1), (2)"))
      assert(w.session:raw("INSERT INTO sale (sale_id, customer_id, made) VALUES (8005, 1, DEFAULT), (8006, 2, now())"))
      assert(w.session:raw("INSERT INTO sale SELECT g, g FROM generate_series(8007, 8008) g"))
      assert(w.session:raw("UPDATE sale SET made = DEFAULT WHERE sale_id IN (8001, 8002)"))
      assert.same("10", value("SELECT count(*) FROM sale WHERE made = now()"))
      assert(w.session:raw("ROLLBACK"))
    end
  end)

  it("places a row by the default of its sharding column", function()
    assert(w.session:raw("ALTER TABLE visit ALTER at SET DEFAULT date '2024-02-01' + 1"))
    assert(w.session:raw("INSERT INTO visit (customer_id) VALUES (77); INSERT INTO visit VALUES (DEFAULT, 77)"))
    assert.same(2, w.session:raw("SELECT FROM visit WHERE at = '2024-02-02' AND customer_id = 77").count)
  end)

  it("writes nothing when the nodes return different columns", function()
    w:on("ds_1", "ALTER TABLE sale_1 ALTER units TYPE bigint")
    local rows = w.session:raw("INSERT INTO sale (sale_id, customer_id) VALUES (8100, 2), (8101, 1) RETURNING units")
    w:on("ds_1", "ALTER TABLE sale_1 ALTER units TYPE int")
    assert.is_nil(rows)
    assert.same(0, w.session:raw("SELECT FROM sale WHERE sale_id IN (8100, 8101)").count)
  end)

  it("gives every copy of a broadcast table the same volatile values and defaults", function()
    assert(w.session:raw("ALTER TABLE state ADD token uuid, ADD seen timestamptz"))
    assert(w.session:raw("ALTER TABLE state ALTER token SET DEFAULT gen_random_uuid(), ALTER seen SET DEFAULT now()"))
    assert(w.session:raw("INSERT INTO state VALUES ('v1', random()), ('v2', 'plain')"))
    assert(w.session:raw("INSERT INTO state (state, token) VALUES ('v3', DEFAULT), ('v4', NULL)"))
    assert(w.session:raw("INSERT INTO state (state, label) SELECT 'v5', random()"))
    assert(w.session:raw("UPDATE state SET label = now() WHERE state = 'v2'"))
    assert.same("4", w.session:raw("SELECT count(DISTINCT token) FROM state").rows[1][1])
    copies_agree(w, "state")
  end)

  it("draws a serial column that no generator covers from its sequence", function()
    assert(w.session:raw("DROP TABLE line, sale"))
    assert(w.session:raw("CREATE TABLE line (line_id serial, sale_id bigint, customer_id bigint)"))
    assert(w.session:raw("CREATE TABLE sale (sale_id bigint GENERATED ALWAYS AS IDENTITY, customer_id bigint)"))
    for i, sql in ipairs({ "(sale_id, customer_id) VALUES (1, 1)", "VALUES (DEFAULT, 2, 2)" }) do
      assert.same(i, w.session:query("INSERT INTO line " .. sql .. " RETURNING line_id")[1].line_id)
    end
    assert.same(1, w.session:raw("INSERT INTO line VALUES (9, 1, 1)").count)
    assert.same(2, #w.session:query("INSERT INTO sale (customer_id) SELECT generate_series(1, 2)").generated_keys)
  end)
end)
