local sessions = require "spec.support.sessions"

describe("a time written as 'now' or 'today'", function()
  local w

  setup(function()
    w = sessions.world()
    w.steps [[
      CREATE TYPE due AS ENUM ('today', 'later')
      CREATE DOMAIN day AS date
      ALTER TABLE customer ADD made timestamptz, ADD due due, ADD days day[]
      INSERT INTO customer (id, name) VALUES (9001, 'a'), (9002, 'b'), (9003, 'c')]]
  end)

  teardown(function() w.close() end)

  for _, form in ipairs {
    "SELECT '%s'::timestamptz FROM customer",
    "SELECT count(*) FROM customer WHERE made < timestamp '%s'",
    "SELECT CAST('%s' AS date) FROM customer a JOIN customer b ON a.name = b.name WHERE a.made < '%s'::date",
    "SELECT id FROM customer WHERE made IN ('2024-01-01'::date, '%s'::date)",
    "SELECT made < date '%s', count(*) FROM customer GROUP BY made < date '%s' ORDER BY 1",
    "SELECT rank() OVER (ORDER BY made < '%s'::date) FROM customer ORDER BY '%s'::date - made::date LIMIT 2",
    "UPDATE customer SET made = '%s'::timestamptz",
    "WITH x AS (UPDATE customer SET made = '%s'::timestamptz WHERE id = 9001 RETURNING id) SELECT 1 FROM x, sale",
    "INSERT INTO customer (id, name, made) VALUES (9004, 'd', '2024-01-01'::date), (9005, 'e', '%s'::date)",
    "SELECT count(*) FROM customer WHERE made < '%s'",
    "SELECT id, age('%s', made) FROM customer ORDER BY id",
    "SELECT a.id FROM customer a JOIN customer b ON a.name = b.name WHERE a.made <@ '[%s,)'::tstzrange",
    "UPDATE customer SET due = 'today', name = 'now', days = '{%s}' WHERE due = 'today'",
    "INSERT INTO customer (id, name, made) VALUES (9006, 'today', NULL), (9007, 'e', '%s')",
  } do
    it("is refused across nodes, also under a cached plan: " .. form, function()
      assert(w.session:query(form:format("2024-03-01", "2024-03-01")))
      for _, word in ipairs { "now", " Today ", "tomorrow 08:00", "yesterday" } do
        local _, message, sqlstate = w.session:query(form:format(word, word))
        assert.equal("0A000", sqlstate, message)
        assert.matches("by its own clock", message, 1, true)
      end
    end)
  end

  it("is refused across nodes as a parameter", function()
    local sql = "SELECT count(*) FROM customer WHERE name = $1 AND (made < $2 OR made = ANY ($3))"
    assert.equal("0", sessions.column(w.session, sql, { "tomorrow", "2024-03-01", { "2024-03-01" } }))
    assert.equal("0A000", sessions.column(w.session, sql, { "a", "now()", { "2024-03-01" } }))
    assert.equal("0A000", sessions.column(w.session, sql, { "a", "2024-03-01", { "2024-03-01", "Today" } }))
  end)

  it("leaves texts and labels alone, also in a transaction", function()
    w.steps [[
      BEGIN
      UPDATE customer SET due = 'today', name = 'now' WHERE name <> 'tomorrow'
      UPDATE customer SET due = 'today' WHERE id = 1
      UPDATE customer SET due = 'today' WHERE id = 2
      SELECT json_build_object('today', min(id))::text, min(CASE due WHEN 'today' THEN 'now' END) FROM customer
      COMMIT
      SELECT id, name, due FROM customer WHERE id < 9004 ORDER BY id]]
  end)

  it("is refused on a transaction's second data source, whose clock is not the transaction's", function()
    assert(w.session:query "BEGIN")
    finally(function() w.session:query "ROLLBACK" end)
    local sql = "UPDATE customer SET made = $1 WHERE id = $2 RETURNING made = now()"
    -- ds_0 goes first, since reading an expired definition would have it join first anyway.
    assert.equal("t", sessions.column(w.session, sql, { "now", 9002 }))
    assert.equal("0A000", sessions.column(w.session, sql, { "now", 9001 }))
  end)

  it("works on one node, and as text", function()
    assert.equal("t", sessions.column(w.session, "SELECT 'now'::timestamptz = now() FROM customer WHERE id = 9001"))
    assert(w.engine:plan "SELECT 'now'::timestamptz FROM customer WHERE id = 9001")
    assert.equal("now", sessions.column(w.session, "SELECT DISTINCT 'now'::text FROM customer"))
  end)
end)
