local Engine = require "moonshard.engine"
local host = require "moonshard.standalone.host"
local sessions = require "spec.support.sessions"
local trust = require "moonshard.exec.trust"

local column = sessions.column
local GATHER = "SELECT * FROM customer a JOIN customer b ON a.town = b.town ORDER BY a.id, b.id"

describe("a table that another process changes", function()
  local w, other

  local function change(...)
    for _, sql in ipairs { ... } do
      assert(other:query(sql))
      assert(w:reference(sql))
    end
  end

  -- The check of stored code, which is due once a second, would refuse a node's own trigger in other words.
  local holds = trust.holds
  local function keep_trusting()
    trust.holds = function(verified_at) return verified_at ~= nil end
  end

  before_each(function()
    w = sessions.world()
    other = Engine.new(w.engine.rules, host, {})
  end)

  after_each(function()
    trust.holds = holds
    other:close()
    w.close()
  end)

  it("is gathered with its new columns by the very next statement", function()
    for _, sql in ipairs {
      "ALTER TABLE customer ADD age int DEFAULT 1", "ALTER TABLE customer DROP name",
      "ALTER TABLE customer RENAME age TO n", "ALTER TABLE customer ALTER n TYPE numeric(5, 2)",
      "ALTER TABLE customer ALTER town TYPE int USING id % 2",
    } do
      -- Often enough for the check to be a prepared statement.
      for _ = 1, 8 do w:same(GATHER) end
      change(sql)
    end
    w:same(GATHER)
    change "ALTER TABLE customer ADD later int"
    for row in w.session:rows(GATHER) do assert.truthy(row.later) end
  end)

  it("is read while a change has reached only some nodes, if the others follow at once", function()
    w:same(GATHER)
    w:on("ds_1", "ALTER TABLE customer_1 DROP name")
    assert.equal("40001", column(w.session, GATHER .. ", 1"))
    local sleep = host.sleep
    finally(function() host.sleep = sleep end)
    function host.sleep()
      host.sleep = sleep
      w:on("ds_1", "ALTER TABLE customer_1 ADD name text")
      change "ALTER TABLE customer DROP name"
    end
    assert.equal("1 1 2 3 3", column(w.session, GATHER))
    w:same(GATHER)
  end)

  it("gets each row on its node when its columns move", function()
    w.steps "INSERT INTO customer VALUES (4, '5')"
    change("DROP TABLE customer", "CREATE TABLE customer (name text, id bigint)")
    w.steps "INSERT INTO customer VALUES (4, '5')\n SELECT name FROM customer WHERE id = 5"
  end)

  it("gets each row on its node when its key has another type", function()
    change("DROP TABLE word", "CREATE TABLE word (word int)")
    w.steps "INSERT INTO word (word) VALUES ('007')"
    change("DROP TABLE word", "CREATE TABLE word (word text)")
    w.steps "INSERT INTO word (word) VALUES ('007')\n INSERT INTO word (word) VALUES ('01')"
    assert.equal("007 01", column(other:session(), "SELECT * FROM word WHERE word IN ('007', '01') ORDER BY 1"))
  end)

  it("fails a prepared check every time, for as long as one node differs", function()
    keep_trusting()
    local update = "UPDATE customer SET name = 'a' WHERE id = 1"
    for _ = 1, 8 do assert.equal("", column(w.session, update)) end
    w:on("ds_1", "CREATE TRIGGER own BEFORE UPDATE ON customer_1 FOR EACH ROW "
      .. "EXECUTE FUNCTION suppress_redundant_updates_trigger()")
    for _ = 1, 8 do assert.equal("40001", column(w.session, update)) end
  end)

  it("takes a new column in an INSERT", function()
    w.steps "INSERT INTO customer (id, age) VALUES (4, 1)"
    change "ALTER TABLE customer ADD age int"
    w.steps "INSERT INTO customer (id, age) VALUES (4, 1)"
  end)

  it("does not abort a transaction that has begun", function()
    w.steps(GATHER .. "\n BEGIN\n INSERT INTO word VALUES ('kept')")
    change "ALTER TABLE customer DROP name"
    w.steps(GATHER .. "\n COMMIT\n SELECT word FROM word")
  end)

  it("fails a transaction whose snapshot is older than the change", function()
    w.steps(GATHER .. "\n BEGIN ISOLATION LEVEL REPEATABLE READ\n SELECT count(*) FROM word")
    change "ALTER TABLE customer ADD age int"
    assert.equal("40001", column(w.session, GATHER))
    w.steps("ROLLBACK\n" .. GATHER)
  end)

  it("is told from one with unusual columns", function()
    w.steps [[
      CREATE DOMAIN code AS text COLLATE "C" NOT NULL DEFAULT 'x'
      CREATE TYPE mood AS ENUM ('a')
      ALTER TABLE customer ADD "a""b\/é" code, ADD t mood[], ADD c char(3) COLLATE "POSIX", ADD n name, ADD b bit(2)
      INSERT INTO customer VALUES (4, 'd', 'x')]]
    w.steps(GATHER)
  end)

  local function on_nodes(name, sql)
    for _, node in ipairs(w.engine.rules:table(nil, name).nodes) do w:on(node.source, sql:format(node.table)) end
  end

  it("is read by its key's new type at once, however the read is sent", function()
    local function recreate(type_name)
      change("DROP TABLE word", ("CREATE TABLE word (word %s)"):format(type_name),
        "INSERT INTO word SELECT generate_series(-12, -5)")
    end
    local function by_query(sql, ...) return #assert(w.engine:query(sql, ...)) end
    for _, read in ipairs {
      function(key) return by_query("SELECT word FROM word WHERE word = $1", key) end,
      function(key) return by_query("/* a */ SELECT 1 FROM word WHERE word = $1 AND 1 = $2", key, 1) end,
      function(key) return by_query(("SELECT 1 FROM word WHERE word = '%s'"):format(key)) end,
      function(key) return #assert(w.session:query("SELECT 1 FROM word WHERE word IN ($1, $1)", key)) end,
      function(key) return assert(w.engine:query("UPDATE word SET word = word WHERE word = $1", key)).affected_rows end,
      function(key)
        local count = 0
        for _ in w.session:rows("SELECT 1 FROM word WHERE word = $1", key) do count = count + 1 end
        return count
      end,
    } do
      for _, warmings in ipairs { 1, 8 } do
        recreate "int"
        w.engine.schema_cache:forget()
        for _ = 1, warmings do assert.equal(1, read "-5") end
        recreate "text"
        -- As if no time had passed.
        w.engine.schema_cache.catalog:get(nil, "word").checked_at = math.huge
        for key = -5, -12, -1 do assert.equal(1, read(tostring(key))) end
      end
    end
  end)

  it("fails a transaction's read whose key has another type, and runs the next", function()
    local sql = "SELECT word FROM word WHERE word = '7'"
    w.steps(sql)
    change("DROP TABLE word", "CREATE TABLE word (word int)", "INSERT INTO word VALUES (7)")
    w.engine.schema_cache.catalog:get(nil, "word").checked_at = math.huge
    w.steps "BEGIN"
    assert.equal("40001", column(w.session, sql))
    w.steps("ROLLBACK\n BEGIN\n" .. sql .. "\n COMMIT")
  end)

  it("is written with its new defaults by the very next statement", function()
    change("DROP TABLE word", "CREATE TABLE word (word text DEFAULT 'a', n int, due date DEFAULT CURRENT_DATE + 1)")
    local writes = "INSERT INTO word (n) VALUES (1)\n INSERT INTO word (word) VALUES ('a'), ('b'), ('c'), ('d')\n"
    for _, sql in ipairs {
      "ALTER TABLE word ALTER due SET DEFAULT CURRENT_DATE + 2", "ALTER TABLE word ALTER word SET DEFAULT 'b'",
      "ALTER TABLE word ALTER due SET DEFAULT '2020-01-01'",
    } do
      w.steps(writes:rep(6))
      change(sql)
    end
    w.steps("BEGIN\n" .. writes .. "COMMIT\n SELECT * FROM word ORDER BY 1, 2, 3")
  end)

  it("is not written with a default that only an old snapshot shows", function()
    local insert = "INSERT INTO word (n) VALUES (1) RETURNING word"
    change("DROP TABLE word", "CREATE TABLE word (word text DEFAULT 'a', n int)")
    w.steps(insert .. "\n BEGIN ISOLATION LEVEL REPEATABLE READ\n SELECT count(*) FROM customer")
    change "ALTER TABLE word ALTER word SET DEFAULT 'b'"
    assert.equal("40001", column(w.session, insert))
    w.steps("ROLLBACK\n" .. insert)
  end)

  it("is written to the copies with its new default, or its domain's", function()
    change("DROP TABLE state CASCADE", "CREATE DOMAIN code AS text DEFAULT lower('A')",
      "CREATE TABLE state (n int, own text DEFAULT lower('A'), shared code)")
    for _, sql in ipairs {
      "ALTER TABLE state ALTER own SET DEFAULT lower('B')", "ALTER DOMAIN code SET DEFAULT 'c'",
    } do
      w.steps "INSERT INTO state (n) VALUES (1) RETURNING *"
      change(sql)
    end
    w.steps "INSERT INTO state (n) VALUES (1) RETURNING *"
  end)

  it("takes writes while its nodes' defaults differ, and the new default once all have it", function()
    local insert = "INSERT INTO word (n) VALUES (%d) RETURNING word"
    change("DROP TABLE word", "CREATE TABLE word (word text DEFAULT 'b', n int)")
    local nodes = w.engine.rules:table(nil, "word").nodes
    assert.equal("b", column(w.session, insert:format(1)))
    for i = #nodes, 1, -1 do
      w:on(nodes[i].source, ("ALTER TABLE %s ALTER word SET DEFAULT 'c'"):format(nodes[i].table))
      assert.equal(i == 1 and "c" or "b", column(w.session, insert:format(i)))
    end
  end)

  it("is planned for again by the first write after it gets a trigger, or the trigger another body", function()
    local update = "UPDATE customer SET name = 'z' WHERE id = 2"
    local body = "CREATE OR REPLACE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS "
      .. "'BEGIN NEW.town := %d; RETURN NEW; END'"
    local function replans()
      local epoch = w.engine.schema_cache.epoch
      assert(w.engine:query(update))
      return w.engine.schema_cache.epoch ~= epoch
    end
    change(body:format(1))
    for _ = 1, 8 do assert.is_false(replans()) end
    on_nodes("customer", "CREATE TRIGGER stamp BEFORE UPDATE ON %s FOR EACH ROW EXECUTE FUNCTION stamp()")
    assert.same({ true, false }, { replans(), replans() })
    change(body:format(2))
    assert.same({ true, false }, { replans(), replans() })
  end)

  it("is checked on each source that a transaction comes to use", function()
    keep_trusting()
    local update = "UPDATE customer SET name = 'z' WHERE id = "
    change "CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'"
    w.steps("BEGIN\n" .. update .. 2)
    w:on("ds_1", "CREATE TRIGGER pass BEFORE UPDATE ON customer_1 FOR EACH ROW EXECUTE FUNCTION pass()")
    assert.equal("40001", column(w.session, update .. 1))
    w.steps "ROLLBACK"
  end)

  it("is not written past a trigger that an old snapshot hides", function()
    local begin = "BEGIN ISOLATION LEVEL REPEATABLE READ\n SELECT count(*) FROM word\n"
    local update = "UPDATE customer SET name = 'z' WHERE id = 2"
    change "CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'"
    w.steps(begin .. update .. "\n COMMIT\n" .. begin)
    on_nodes("customer", "CREATE TRIGGER pass BEFORE UPDATE ON %s FOR EACH ROW EXECUTE FUNCTION pass()")
    assert.equal("40001", column(w.session, update))
    assert.equal("25P02", column(w.session, "SELECT 1"))
    w.steps("ROLLBACK\n" .. begin .. update .. "\n COMMIT")
    -- The block's own DDL is not taken for someone else's, and does not hide that.
    w.steps(begin)
    assert(w.session:raw "DROP TRIGGER pass ON customer")
    w.steps(update .. "\n ROLLBACK\n" .. begin .. "CREATE TABLE own ()")
    on_nodes("customer", "CREATE TRIGGER pass_2 BEFORE INSERT ON %s FOR EACH ROW EXECUTE FUNCTION pass()")
    assert.equal("40001", column(w.session, update))
    w.steps "ROLLBACK"
  end)

  it("is written in a block that has run DDL, though its nodes' defaults differ", function()
    change "ALTER TABLE customer ADD n int DEFAULT abs(1)"
    w:on("ds_1", "ALTER TABLE customer_1 ALTER n SET DEFAULT abs(-1)")
    w.steps "BEGIN\n CREATE TABLE extra (n int)\n INSERT INTO customer (id) VALUES (5) RETURNING n\n COMMIT"
  end)

  it("is checked again on a server that has lost the prepared checks", function()
    local function lose()
      for _, source in ipairs(w.engine.rules.source_names) do
        w.engine:session().dispatcher:run { { source = source, sql = "DEALLOCATE ALL" } }
      end
    end
    for _, steps in ipairs {
      "BEGIN\n UPDATE customer SET name = 'z' WHERE id = 1\n COMMIT", "SELECT name FROM customer WHERE id = %d",
    } do
      for i = 1, 20 do w.steps(steps:format(i)) end
      lose()
      w.steps(steps:format(21))
    end
  end)

  it("is missed once it is dropped", function()
    w.steps(GATHER)
    change "DROP TABLE customer"
    w.steps(GATHER)
  end)

  it("is read again, like everything else, at the catalog's maximum age", function()
    w.steps(GATHER)
    w.engine.schema_cache:expire(host.now() + 30)
    assert.truthy(w.engine.schema_cache.catalog:get(nil, "customer"))
    w.engine.schema_cache:expire(host.now() + 61)
    assert.is_nil(w.engine.schema_cache.catalog:get(nil, "customer"))
  end)
end)
