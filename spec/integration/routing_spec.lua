local world = require "spec.support.world"

describe("routing and rewriting, beside one database", function()
  local w

  lazy_setup(function()
    w = world.new { setup = require "spec.fixtures.rows" }
  end)

  lazy_teardown(function()
    w:close()
  end)

  local function answers(sql, params)
    assert.is_true(assert(w:same(sql, params)).count > 0, sql)
  end

  local function answers_or_refuses(sql)
    local answer, message, sqlstate = w.session:raw(sql)
    if sqlstate ~= "0A000" then assert.same(w:reference(sql), assert(answer, message)) end
  end

  local function refuses(sql, reason)
    local _, message, sqlstate = w.session:raw(sql)
    assert.same("0A000", sqlstate, sql)
    assert.matches(reason, message, 1, true)
  end

  it("keeps physical names apart from the statement's own", function()
    answers "WITH customer_1 AS (SELECT 3 AS id, 'x' AS name) SELECT id, name FROM customer WHERE id = 3"
    answers "WITH sale_0 AS (SELECT 1 AS x) SELECT sale_id, x FROM sale, sale_0"
    answers "WITH visit_202401 AS (SELECT * FROM visit WHERE at < '2024-02-01') SELECT * FROM visit_202401"
    answers 'SELECT name, x FROM customer, (SELECT 1 AS x) "customer_1" WHERE id = 3'
    assert.same("42P01", select(3, w:same "SELECT customer_1.name FROM customer WHERE id = 3"))
  end)

  it("keeps a schema that alone tells two items apart", function()
    answers "SELECT (SELECT public.customer.id FROM (SELECT 0 AS id) customer) FROM customer WHERE id = 3"
    answers_or_refuses [[SELECT (SELECT public.customer.id FROM (SELECT 0 AS id) customer), count(*) OVER ()
      FROM customer ORDER BY 1]]
    assert(w:same "CREATE SCHEMA past")
    assert(w:same "CREATE TABLE past.customer (id bigint, name text)")
    answers "INSERT INTO past.customer VALUES (3, 'was'), (4, 'once')"
    answers [[SELECT public.customer.name, past.customer.* FROM public.customer
      JOIN past.customer ON public.customer.id = past.customer.id]]
  end)

  it("assigns several columns from one source", function()
    answers "UPDATE sale s SET (state, units) = (SELECT name, 1 FROM customer WHERE id = s.customer_id) RETURNING *"
    answers("UPDATE sale SET (units, state) = ($1, public.sale.state) WHERE sale_id IN ($2, $3)", { "4", "1", "2" })
    answers "UPDATE customer SET (id, name) = (id, 'same') WHERE id IN (1, 2)"
  end)

  it("lets ON CONFLICT assign the proposed key", function()
    local upsert = "INSERT INTO customer VALUES (3, 'a'), (4, 'b'), (77, 'c') ON CONFLICT (id) DO UPDATE SET "
    answers(upsert .. "id = excluded.id, name = excluded.name RETURNING *")
    answers(upsert .. "(name, id) = (excluded.name, excluded.id) RETURNING *")
  end)

  it("keeps the items that give a repeated parameter its type", function()
    answers("SELECT id FROM customer WHERE (id, 1) IN ((2, $1 + 0), (3, 1)) AND $1 IS NOT NULL", { "1" })
  end)

  it("gives a repeated parameter of a split INSERT one type on every node", function()
    local sql = "INSERT INTO customer (since, id) VALUES ($1, $2), (NULL, $3) RETURNING id, $1"
    answers(sql, { "2024-01-01", "301", "302" })
  end)

  it("does not count a star as one cell", function()
    answers "INSERT INTO state VALUES ((ROW('a'::text, 'b'::text)).*)"
    answers "INSERT INTO town (town, country) VALUES ((ROW('a'::text, 'b'::text)).*)"
    answers_or_refuses "INSERT INTO line VALUES ((ROW(9001, 1)).*, 2, '3')"
    answers "SELECT * FROM line WHERE sale_id = 1 OR customer_id = 2 OR line_id = 1"
  end)

  it("routes a subquery in RETURNING by the new row", function()
    assert(w:same "CREATE TABLE pointer (target bigint)")
    answers "INSERT INTO pointer VALUES (2)"
    answers_or_refuses [[UPDATE pointer SET target = 3 WHERE target = 2
      RETURNING (SELECT id FROM customer WHERE id = target)]]
    answers [[UPDATE sale s SET units = 1 WHERE customer_id = 5
      RETURNING (SELECT name FROM customer WHERE id = s.customer_id)]]
  end)

  it("keeps its own key in an identity column", function()
    assert(w.session:raw "CREATE SCHEMA counted")
    assert(w.session:raw "CREATE TABLE counted.sale (customer_id int, sale_id bigint GENERATED ALWAYS AS IDENTITY)")
    for _, rest in ipairs({ "(customer_id) VALUES (1), (2)", "VALUES (1), (2)" }) do
      for _, key in ipairs(assert(w.session:query("INSERT INTO counted.sale " .. rest)).generated_keys) do
        assert.same({ { sale_id = key } }, w.session:query("SELECT sale_id FROM counted.sale WHERE sale_id = $1", key))
      end
    end
    refuses("INSERT INTO counted.sale OVERRIDING USER VALUE VALUES (1, 2)", "sale.sale_id")
  end)

  it("does not apply one ctid to several nodes", function()
    refuses("DELETE FROM visit WHERE ctid = '(0,1)'", "ctid")
    refuses("UPDATE visit SET score = 0 WHERE ctid IN ('(0,1)', '(0,2)')", "ctid")
    w:same "DELETE FROM visit a USING visit b WHERE a.at = b.at AND a.ctid < b.ctid"
    w:same "SELECT * FROM visit"
  end)
end)
