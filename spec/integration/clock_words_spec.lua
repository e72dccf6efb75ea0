local sessions = require "spec.support.sessions"

describe("a literal such as 'now', cast to a date or time", function()
  local w

  setup(function()
    w = sessions.world()
    w.steps [[
      ALTER TABLE customer ADD made timestamptz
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

  it("works on one node, and as text", function()
    assert.equal("t", sessions.column(w.session, "SELECT 'now'::timestamptz = now() FROM customer WHERE id = 9001"))
    assert(w.engine:plan "SELECT 'now'::timestamptz FROM customer WHERE id = 9001")
    assert.equal("now", sessions.column(w.session, "SELECT DISTINCT 'now'::text FROM customer"))
  end)
end)
