local Engine = require "moonshard.engine"
local host = require "moonshard.standalone.host"
local sessions = require "spec.support.sessions"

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

  before_each(function()
    w = sessions.world()
    other = Engine.new(w.engine.rules, host, {})
  end)

  after_each(function()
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

  it("is missed once it is dropped", function()
    w.steps(GATHER)
    change "DROP TABLE customer"
    w.steps(GATHER)
  end)

  it("is read again, like everything else, at the catalog's maximum age", function()
    w.steps(GATHER)
    w.engine.knowledge:expire(host.now() + 30)
    assert.truthy(w.engine.knowledge.catalog:get(nil, "customer"))
    w.engine.knowledge:expire(host.now() + 61)
    assert.is_nil(w.engine.knowledge.catalog:get(nil, "customer"))
  end)
end)
