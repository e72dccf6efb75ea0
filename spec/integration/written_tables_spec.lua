-- Writes whose outcome depends on a table's types, defaults and foreign keys.
local sessions = require "spec.support.sessions"

describe("a write", function()
  local w

  local function refused(sql, reason)
    local _, message, sqlstate = w.session:raw(sql)
    assert.same("0A000", sqlstate, message)
    assert.matches(reason, message, 1, true)
  end

  setup(function() w = sessions.world() end)
  teardown(function() w.close() end)
  before_each(function() w.steps "BEGIN" end)
  after_each(function() w.steps "ROLLBACK" end)

  it("reads a bare string of INSERT ... SELECT as its column's type", function()
    w.steps [[
      ALTER TABLE customer ADD wait interval minute
      INSERT INTO customer (id, wait) SELECT 7, '5' RETURNING wait
      CREATE TYPE mood AS ENUM ('calm')
      ALTER TABLE customer ADD mood mood
    ]]
    local sql = "INSERT INTO customer (id, mood, name) SELECT 8, $1, $1::mood::text RETURNING name"
    assert.same("calm", sessions.column(w.session, sql, { "calm" }))
  end)

  it("does not cut the text in an array of a domain", function()
    w.steps [[
      CREATE DOMAIN code AS varchar(3)
      ALTER TABLE customer ADD codes code[]
      INSERT INTO customer (id, codes) SELECT 7, ARRAY['abc'] RETURNING codes
      INSERT INTO customer (id, codes) SELECT 8, ARRAY['abcd']
    ]]
  end)

  it("takes DEFAULT VALUES where a default places the row or must be shared", function()
    w.steps [[
      ALTER TABLE customer ALTER id SET DEFAULT 6 + 1
      INSERT INTO customer AS c DEFAULT VALUES RETURNING c.id
      SELECT id FROM customer WHERE id = 7
      ALTER TABLE state ALTER state SET DEFAULT gen_random_uuid()
      INSERT INTO state DEFAULT VALUES
    ]]
    local function copy_on(source)
      return sessions.column(w.session, ("/* SHARDINGSPHERE_HINT: DATA_SOURCE_NAME=%s */ SELECT state FROM state")
        :format(source))
    end
    assert.same(36, #copy_on "ds_0")
    assert.same(copy_on "ds_0", copy_on "ds_1")
  end)

  it("is refused when a volatile call fills part of a broadcast column", function()
    w.steps "ALTER TABLE state ADD numbers int[]"
    refused("INSERT INTO state (state, numbers[1]) VALUES ('x', random())", "random()")
  end)

  it("is refused when a generated column would decide a new row's node", function()
    w.steps "DROP TABLE customer\n CREATE TABLE customer (n int, id int GENERATED ALWAYS AS (n + 1) STORED)"
    refused("INSERT INTO customer VALUES (1)", "generated column")
  end)

  it("moves a row whose generated column decides its node", function()
    w.steps "ROLLBACK\n DROP TABLE visit\n CREATE TABLE visit (day date, at timestamp GENERATED ALWAYS AS (day) STORED)"
    w:on("ds_0", "INSERT INTO visit_202401 VALUES ('2024-01-01')")
    assert.same(1, w.session:raw("UPDATE visit SET day = day + 1").count)
    assert.same(1, w.session:raw("UPDATE visit SET day = day + 31").count)
    assert.same({ { "2024-02-02" } }, w.session:raw("SELECT day FROM visit WHERE at = '2024-02-02'").rows)
  end)

  it("of no rows still needs a transaction that may write", function()
    w.steps [[
      INSERT INTO state SELECT name FROM customer WHERE false RETURNING *
      SET TRANSACTION READ ONLY
      INSERT INTO customer SELECT * FROM customer WHERE false
    ]]
  end)

  it("gives every node the same rows of a volatile WITH query", function()
    for _, sql in ipairs {
      "UPDATE customer SET name = (SELECT x FROM r WHERE id > 0) RETURNING name",
      "INSERT INTO customer VALUES (1), (2), (3) ON CONFLICT (id) DO UPDATE SET name = (TABLE r) RETURNING name",
      "SELECT (SELECT x FROM r WHERE id > 0) FROM customer",
    } do
      local rows = assert(w.session:raw("WITH r AS (SELECT gen_random_uuid() AS x) " .. sql)).rows
      assert.same({ rows[1], rows[1], rows[1] }, rows, sql)
    end
  end)

  it("inside WITH and the rest see the same rows of a query that both read", function()
    w.steps "CREATE FUNCTION unnest(bool) RETURNS bool LANGUAGE sql VOLATILE RETURN $1"
    local sql = "WITH r AS (SELECT id, gen_random_uuid()::text AS x FROM customer), "
      .. "s AS (INSERT INTO sale SELECT id, id, x FROM r RETURNING state) SELECT count(*) FROM r JOIN s ON state = x"
    w.steps(sql)
  end)

  it("has one time on all nodes, from FROM and from a list of defaults", function()
    w.steps [[
      INSERT INTO sale VALUES (1, 1), (2, 2)
      UPDATE sale SET made = now FROM now() RETURNING made = now()
      UPDATE sale SET made = t FROM CURRENT_TIMESTAMP WITH ORDINALITY AS clock (t) RETURNING made = now()
      ALTER TABLE sale ALTER made SET DEFAULT now()
      UPDATE sale SET (units, made) = (1, DEFAULT) RETURNING made = now()
    ]]
  end)

  it("is refused when the copies of a broadcast table would choose different rows", function()
    w.steps "ROLLBACK\n INSERT INTO state VALUES ('a'), ('b')"
    finally(function() w.steps "DELETE FROM state" end)
    w:on("ds_1", "WITH gone AS (DELETE FROM state WHERE state = 'a' RETURNING *) INSERT INTO state TABLE gone")
    local first = "UPDATE state s SET label = (SELECT state FROM state WHERE s.state > '' %s LIMIT 1)"
    refused(first:format(""), "different values")
    w.steps "SELECT count(label) FROM state"
    w.steps(first:format("ORDER BY state") .. " RETURNING label")
  end)

  it("is refused when the copies of a broadcast table would each read 'now' from their own clock", function()
    w.steps "ROLLBACK\n ALTER TABLE state ADD at timestamptz, ADD span tstzrange\n INSERT INTO state VALUES ('a')"
    finally(function() w.steps "DELETE FROM state\n ALTER TABLE state DROP at, DROP span" end)
    for _, sql in ipairs {
      "UPDATE state SET at = 'now'", "UPDATE state SET label = (timestamp ' NOW ')::text RETURNING state",
      "INSERT INTO state (state, span) VALUES ('b', NULL), ('c', '[now,)')",
      "INSERT INTO state VALUES ('a') ON CONFLICT (state) DO UPDATE SET at = coalesce(state.at, 'now')",
    } do
      refused(sql, "a time written as 'now'")
    end
    assert.equal("0A000", select(3, w.session:query("UPDATE state SET at = $1", "now")))
    w.steps [[
      INSERT INTO state (state, at) VALUES ('now', '2024-03-01') RETURNING state
      UPDATE state SET label = 'now'
      UPDATE state SET label = 'later' WHERE state = 'a' RETURNING label
      SELECT * FROM state
    ]]
  end)

  for _, definition in ipairs { "VIEW other AS TABLE base", "TABLE other () INHERITS (base)" } do
    it("inside WITH is refused when the rest would see it through CREATE " .. definition, function()
      w.steps("CREATE TABLE base (id int)\n CREATE " .. definition)
      refused("WITH d AS (DELETE FROM other) SELECT FROM base, customer", "a view or inheritance")
    end)
  end

  it("inside WITH returns stored columns with their collations", function()
    w.steps [[
      ALTER TABLE customer ALTER name TYPE text COLLATE "C"
      INSERT INTO customer VALUES (4, 'B', 'Y')
      WITH u AS (UPDATE customer SET since = NULL RETURNING *) SELECT min(name), min(town) FROM u
    ]]
    refused("WITH u AS (DELETE FROM customer RETURNING name || '' AS name) SELECT min(name) FROM u", "collation")
  end)

  describe("inside WITH", function()
    before_each(function()
      w.steps [[
        INSERT INTO state VALUES ('open'), ('paid')
        ALTER TABLE sale ADD FOREIGN KEY (state) REFERENCES state ON DELETE RESTRICT
        INSERT INTO sale VALUES (1, 1, 'open'), (2, 2, 'open')
      ]]
    end)

    it("runs where no foreign key acts", function()
      w.steps [[
        WITH s AS (UPDATE state SET label = 'x' RETURNING state) SELECT count(*) FROM s JOIN sale USING (state)
        WITH s AS (INSERT INTO state VALUES ('new') RETURNING state) INSERT INTO sale SELECT 3, 3, state FROM s
        WITH s AS (INSERT INTO sale VALUES (4, 4, 'paid'), (5, 5, 'paid')) INSERT INTO customer VALUES (4)
        WITH s AS (UPDATE sale SET units = 1) INSERT INTO state VALUES ('newer')
      ]]
    end)

    for _, sql in ipairs {
      "WITH s AS (DELETE FROM state RETURNING state) DELETE FROM sale USING s WHERE s.state = sale.state",
      "WITH s AS (UPDATE state SET state = state || '2') UPDATE sale SET state = state || '2'",
      "WITH s AS (UPDATE sale SET state = 'new') INSERT INTO state VALUES ('new')",
      "WITH s AS (INSERT INTO sale VALUES (3, 3, 'new')) INSERT INTO state VALUES ('new')",
    } do
      it("is refused where a foreign key would be checked too soon: " .. sql, function()
        refused(sql, "foreign keys")
      end)
    end
  end)
end)

describe("a write that runs as several statements", function()
  it("has one time in all of them", function()
    local w = sessions.world()
    finally(w.close)
    w.steps [[
      INSERT INTO sale (sale_id, customer_id, made) SELECT 1, 1, now() RETURNING made = now()
      BEGIN
      INSERT INTO sale SELECT 3, 1, NULL, 0, 0, statement_timestamp() RETURNING made - statement_timestamp()
      COMMIT
    ]]
  end)
end)
