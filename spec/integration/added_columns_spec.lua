local sessions = require "spec.support.sessions"

local column = sessions.column

describe("ADD COLUMN with a default that is evaluated once", function()
  local w

  setup(function()
    w = sessions.world()
    w.steps [[
      CREATE TABLE IF NOT EXISTS state (code text)
      CREATE FUNCTION stamp() RETURNS text STABLE LANGUAGE sql AS 'SELECT now()::text || current_database()']]
    for _, source in ipairs(w.engine.rules.source_names) do
      w:on(source, "DROP TABLE state")
      w:on(source, "CREATE TABLE state AS SELECT 'a' AS code")
    end
  end)

  teardown(function() w.close() end)

  local function values_on_nodes(name)
    local seen, count = {}, 0
    for _, node in ipairs(w.engine.rules:table(nil, name).nodes) do
      for _, row in ipairs(w:on(node.source, "SELECT made FROM " .. node.table).rows) do
        count, seen[row[1]] = count + (seen[row[1]] and 0 or 1), true
      end
    end
    return count
  end

  it("gives all old rows one value, and keeps the default for new ones", function()
    for _, name in ipairs { "customer", "state" } do
      for definition, kept in pairs {
        ["timestamptz NOT NULL DEFAULT now()"] = "now()",
        ["timestamp DEFAULT (LOCALTIMESTAMP + '1 day') NOT NULL"] = "(LOCALTIMESTAMP + '1 day'::interval)",
        ["text DEFAULT stamp(), ADD other int"] = "stamp()",
        ["char(60) DEFAULT CURRENT_TIMESTAMP::text::char(50)"] = "((CURRENT_TIMESTAMP)::text)::character(50)",
      } do
        assert(w.session:query(("ALTER TABLE %s ADD made %s;"):format(name, definition)))
        assert.equal(1, values_on_nodes(name), definition)
        assert.equal("t", column(w.session, ("SELECT bool_and(length(made::text) > 18) FROM %s"):format(name)))
        assert.equal(kept, w.engine.schema_cache.catalog:get(nil, name).column_named.made.default)
        assert(w.session:query(("ALTER TABLE %s DROP made, DROP IF EXISTS other"):format(name)))
      end
    end
  end)

  it("uses the transaction's time", function()
    w.steps [[
      BEGIN
      SET LOCAL DateStyle = 'SQL, DMY'
      SET LOCAL TimeZone = 'Asia/Kolkata'
      SELECT name FROM customer WHERE id = 1
      ALTER TABLE customer ADD made timestamptz DEFAULT now()
      SELECT made = now() FROM customer ORDER BY id
      ROLLBACK]]
  end)

  it("leaves a column that exists as it is", function()
    w.steps [[
      BEGIN
      ALTER TABLE customer ADD made date DEFAULT '2020-01-01'
      ALTER TABLE customer ADD IF NOT EXISTS made date DEFAULT CURRENT_DATE
      INSERT INTO customer (id) VALUES (9) RETURNING made
      ROLLBACK]]
  end)

  it("is refused where the value cannot be shared", function()
    w.steps "CREATE DOMAIN moment AS timestamptz DEFAULT now()"
    for _, command in ipairs {
      "ADD made moment", "ADD made timestamptz DEFAULT 'now'", "ADD made timestamptz DEFAULT now() + random() * '1s'",
      "ALTER name TYPE timestamptz USING now()",
    } do
      assert.equal("0A000", column(w.session, "ALTER TABLE customer " .. command), command)
    end
  end)
end)
