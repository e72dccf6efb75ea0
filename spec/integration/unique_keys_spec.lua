-- Unique keys hold across nodes. `customer` has its even ids on ds_0 and its odd ones on ds_1.
local blocked = require("spec.support.contention").blocked
local sessions = require "spec.support.sessions"
local world = require "spec.support.world"

local column = sessions.column

describe("a unique key without the sharding column", function()
  local w, a, b

  setup(function()
    w = sessions.world()
    w.steps "CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
  end)
  teardown(function() w.close() end)
  before_each(function() a, b = w.engine:session(), w.engine:session() end)
  after_each(function()
    a:close()
    b:close()
  end)

  local function create(columns)
    w.steps("DROP TABLE customer\nCREATE TABLE customer (id int PRIMARY KEY, " .. columns .. ")")
  end

  local function count(source, sql)
    return tonumber(w:on(source, "SELECT count(*) FROM " .. sql).rows[1][1])
  end

  it("draws each id once, though its collation has another oid on each data source", function()
    create "email text COLLATE caseless UNIQUE, n serial"
    w.steps "INSERT INTO customer (id, email) SELECT g, 'a' || g FROM generate_series(1, 4) g RETURNING id, n"
  end)

  it("stops an INSERT or an UPDATE, under its logical name", function()
    create "email text UNIQUE"
    w.steps [[
      INSERT INTO customer VALUES (1, 'a'), (2, NULL), (3, NULL), (5, 'b')
      INSERT INTO customer VALUES (4, 'a')
      INSERT INTO customer VALUES (6, 'c'), (7, 'c')
      INSERT INTO customer SELECT id + 11, email FROM customer
      WITH made AS (INSERT INTO customer VALUES (4, 'a') RETURNING id) SELECT * FROM made
      UPDATE customer SET email = 'a' WHERE id = 2
      UPDATE customer SET email = 'z' WHERE email IS NULL
      UPDATE customer SET email = email || '' WHERE id = 1 RETURNING *
      DELETE FROM customer WHERE id = 1
      INSERT INTO customer VALUES (4, 'a')
      SELECT * FROM customer ORDER BY id
    ]]
    local _, message = a:query "INSERT INTO customer VALUES (8, 'b')"
    assert.matches('unique constraint "customer_email_key"', message, 1, true)
  end)

  -- `sale` has its source chosen by customer_id, and its table by sale_id, the primary key.
  it("asks only the tables that can hold the value, and none if the row stays where it is", function()
    w.steps [[
      INSERT INTO sale (sale_id, customer_id) VALUES (9000, 0), (9002, 1), (9004, 0), (9001, 0)
      INSERT INTO sale (sale_id, customer_id) VALUES (9000, 1)
      UPDATE sale SET sale_id = 9001 WHERE sale_id = 9002
      UPDATE sale SET sale_id = 9003 WHERE sale_id IN (9002, 9004)
      SELECT sale_id, customer_id FROM sale WHERE sale_id >= 9000 ORDER BY 1
    ]]
    assert(b:query "BEGIN")
    local probed, run = {}, b.dispatcher.run
    function b.dispatcher.run(dispatcher, units, ...)
      for _, unit in ipairs(units) do
        if unit.batch then probed[#probed + 1] = unit.source .. "." .. unit.node.table end
      end
      return run(dispatcher, units, ...)
    end
    assert(b:query "UPDATE sale SET customer_id = 2 WHERE customer_id = 0 AND sale_id = 9000")
    assert(b:query "INSERT INTO sale (sale_id, customer_id) VALUES (9006, 0)")
    assert.same({ "ds_1.sale_0" }, probed)
  end)

  it("goes by the index's own equality, expressions and predicate", function()
    create [[n numeric UNIQUE, name text COLLATE caseless UNIQUE, doc jsonb UNIQUE, tags int[] UNIQUE, code text]]
    w.steps [[
      CREATE UNIQUE INDEX by_code ON customer ((code::int)) WHERE code ~ '^[0-9]+$'
      INSERT INTO customer VALUES (1, 1.0, 'Ann', '"x"', '{1,2}', '07')
      INSERT INTO customer (id, n) VALUES (2, 1.00)
      INSERT INTO customer (id, name) VALUES (2, 'ANN')
      INSERT INTO customer (id, doc) VALUES (2, '"x"')
      INSERT INTO customer (id, tags) VALUES (2, '{1, 2}')
      INSERT INTO customer (id, code) VALUES (2, '7')
      INSERT INTO customer (id, code) VALUES (2, 'x'), (3, 'x')
    ]]
    create "x int, y date, UNIQUE NULLS NOT DISTINCT (x, y)"
    w.steps [[
      INSERT INTO customer VALUES (1, NULL, '2024-02-01'), (2, NULL, NULL)
      INSERT INTO customer VALUES (4, NULL, '2024-02-01')
      INSERT INTO customer VALUES (3)
      INSERT INTO customer VALUES (3, 1)
    ]]
  end)

  it("can be deferred", function()
    create "rank int UNIQUE DEFERRABLE INITIALLY DEFERRED"
    w.steps [[
      INSERT INTO customer VALUES (1, 1), (2, 2)
      INSERT INTO customer VALUES (4, 1)
      BEGIN
      UPDATE customer SET rank = 2 WHERE id = 1
      UPDATE customer SET rank = 1 WHERE id = 2
      COMMIT
      BEGIN
      UPDATE customer SET rank = 1 WHERE id = 1
      COMMIT
      BEGIN
      UPDATE customer SET rank = 1 WHERE id = 1
      SET CONSTRAINTS ALL IMMEDIATE
      ROLLBACK
      BEGIN
      SET CONSTRAINTS customer_rank_key IMMEDIATE
      UPDATE customer SET rank = 1 WHERE id = 1
      ROLLBACK
      SELECT * FROM customer ORDER BY id
    ]]
  end)

  it("lets ON CONFLICT find the row on any node", function()
    create "email text UNIQUE, n int DEFAULT 0"
    local update = " ON CONFLICT (email) DO UPDATE SET n = customer.n + 1 RETURNING *\n"
    w.steps("INSERT INTO customer VALUES (1, 'a'), (2, 'b')\n"
      .. "INSERT INTO customer VALUES (4, 'a'), (6, 'c'), (3, lower('B'))" .. update
      .. "INSERT INTO customer VALUES (8, 'd'), (9, 'd')" .. update .. [[
      INSERT INTO customer VALUES (8, 'a') ON CONFLICT DO NOTHING RETURNING id
      INSERT INTO customer VALUES (8, 'a') ON CONFLICT DO NOTHING
      INSERT INTO customer VALUES (1, 'e'), (10, 'e'), (11, 'e'), (13, 'f') ON CONFLICT DO NOTHING RETURNING id
      INSERT INTO customer VALUES (20, 'f') ON CONFLICT (email) DO UPDATE SET id = excluded.id RETURNING *
      SELECT * FROM customer WHERE id = 20
      INSERT INTO customer VALUES (8, 'a') ON CONFLICT (id) DO NOTHING
      INSERT INTO customer VALUES (8, 'a') ON CONFLICT ON CONSTRAINT customer_email_key DO UPDATE SET email = 'b'
      SELECT * FROM customer ORDER BY id
    ]])
    assert.same("0A000", column(a, "INSERT INTO customer VALUES (8, left('a' || random(), 1)) ON CONFLICT DO NOTHING"))
  end)

  it("is added only if the existing rows allow it", function()
    create "email text"
    w.steps [[
      INSERT INTO customer VALUES (1, 'a'), (2, 'a'), (3, NULL), (4, NULL)
      ALTER TABLE customer ADD UNIQUE (email)
      CREATE UNIQUE INDEX one ON customer (upper(email))
    ]]
    assert.same("23505", column(a, "CREATE UNIQUE INDEX CONCURRENTLY two ON customer (email)"))
    assert.same(1, count("ds_1", "pg_indexes WHERE tablename = 'customer_1'"))
    w.steps [[
      UPDATE customer SET email = 'A' WHERE id = 2
      ALTER TABLE customer ADD UNIQUE (email)
      ALTER TABLE customer ALTER email TYPE text USING lower(email)
    ]]
  end)

  it("is noticed when another host adds it", function()
    create "email text"
    -- Often enough for the checks to be prepared.
    for id = 10, 30 do assert.same("", column(a, ("INSERT INTO customer VALUES (%d)"):format(id))) end
    assert.same("", column(a, "INSERT INTO customer VALUES (1, 'a')"))
    for i = 0, 1 do w:on("ds_" .. i, ("CREATE UNIQUE INDEX ON customer_%d (email)"):format(i)) end
    assert.same("23505", column(a, "INSERT INTO customer VALUES (2, 'a')"))
  end)

  it("makes a rival wait for the outcome", function()
    create "email text UNIQUE, n int DEFAULT 0"
    for ending, outcome in pairs { COMMIT = "23505", ROLLBACK = "" } do
      assert(a:query(("BEGIN; INSERT INTO customer VALUES (%d, '%s')"):format(#ending + 1, ending)))
      assert.same("", column(b, ("INSERT INTO customer VALUES (%d)"):format(#ending + 10)))
      local rival = blocked(w, b, ("INSERT INTO customer VALUES (%d, '%s')"):format(#ending, ending))
      assert(a:query(ending))
      assert.same(outcome, rival())
    end
    assert(a:query "BEGIN; INSERT INTO customer VALUES (1, 'a')")
    local upsert = blocked(w, b, "INSERT INTO customer VALUES (2, 'a') ON CONFLICT (email) DO UPDATE SET n = 1 "
      .. "RETURNING id")
    assert(a:query "COMMIT")
    assert.same("1", upsert())
  end)

  -- Calls `fn` when a's INSERT has run and locked its value, and has yet to ask the other source.
  local function halfway(fn)
    local run, trips = a.dispatcher.run, {}
    function a.dispatcher.run(dispatcher, units, ...)
      if units[1].is_stable and not dispatcher.transaction then fn() end
      if units[#units].is_stable then trips[#trips + 1] = units[1].source end
      return run(dispatcher, units, ...)
    end
    return trips
  end

  it("asks each source once for a lone row, and stores just one of two that meet halfway", function()
    create "email text UNIQUE"
    assert(a:query "INSERT INTO customer VALUES (10, 'first')")
    local meanwhile = function() end
    local trips = halfway(function() meanwhile() end)
    assert(a:query "INSERT INTO customer VALUES (12, 'second')")
    assert.same({ "ds_0", "ds_1" }, trips)
    -- The rival takes its locks in a fixed order, so one of these finds it holding the other source's.
    for id = 1, 2 do
      local rival
      meanwhile = function() rival = blocked(w, b, ("INSERT INTO customer VALUES (%d, 'v%d')"):format(id + 3, id)) end
      local first = column(a, ("INSERT INTO customer VALUES (%d, 'v%d')"):format(id, id))
      assert.same("23505", first .. rival())
      assert.same("1", column(b, ("SELECT count(*) FROM customer WHERE email = 'v%d'"):format(id)))
    end
  end)

  it("waits for whoever is deleting or changing the row that has the value", function()
    create "email text UNIQUE"
    assert(a:query "INSERT INTO sale (sale_id, customer_id) VALUES (9100, 4)")
    local delete, insert = "DELETE FROM customer WHERE id = 1", "INSERT INTO customer VALUES (2, 'a')"
    for _, case in ipairs {
      { delete, insert, "COMMIT", "2" },
      { delete, insert, "ROLLBACK", "23505" },
      { "UPDATE customer SET email = 'b' WHERE id = 1", insert, "COMMIT", "2" },
      { delete, "UPDATE customer SET email = 'a' WHERE id = 4", "COMMIT", "4" },
      { delete, "UPDATE customer SET email = 'a' FROM sale WHERE customer_id = id AND sale_id = 9100", "COMMIT", "4" },
      { delete, insert, "INSERT INTO customer VALUES (6, 'a'); COMMIT", "23505" },
      { delete, insert .. " ON CONFLICT DO NOTHING", "COMMIT", "2" },
      { delete, insert .. " ON CONFLICT DO NOTHING", "ROLLBACK", "" },
    } do
      local first, second, ending, outcome = unpack(case)
      assert(a:query "DELETE FROM customer; INSERT INTO customer VALUES (1, 'a'), (4, NULL)")
      assert(a:query("BEGIN; " .. first))
      local rival = blocked(w, b, second .. " RETURNING id")
      assert(a:query(ending))
      assert.same(outcome, rival())
    end
  end)

  it("waits for a deleter at COMMIT, if it is deferred", function()
    create "email text UNIQUE DEFERRABLE INITIALLY DEFERRED"
    assert(a:query "INSERT INTO customer VALUES (1, 'a')")
    assert(a:query "BEGIN; DELETE FROM customer WHERE id = 1")
    assert(b:query "BEGIN; INSERT INTO customer VALUES (2, 'a')")
    local rival = blocked(w, b, "COMMIT")
    assert(a:query "COMMIT")
    rival()
    assert.same("2", column(a, "SELECT id FROM customer"))
  end)

  it("tests the rows that DO NOTHING skips against NOT NULL and CHECK", function()
    create "email text UNIQUE, n int NOT NULL CHECK (n > 0)"
    w.steps [[
      INSERT INTO customer VALUES (1, 'a', 1)
      INSERT INTO customer VALUES (2, 'a', NULL) ON CONFLICT DO NOTHING
      INSERT INTO customer VALUES (3, 'a', 0) ON CONFLICT DO NOTHING
      INSERT INTO customer VALUES (4, 'b', 1), (2, 'a', 0) ON CONFLICT (email) DO NOTHING
      INSERT INTO customer VALUES (4, 'b', 1), (5, 'b', 0) ON CONFLICT DO NOTHING
      INSERT INTO customer VALUES (4, 'b', 1), (6, 'b', NULL) ON CONFLICT DO NOTHING
      INSERT INTO customer VALUES (4, 'b', 1), (5, 'b', 1), (6, 'a', 1) ON CONFLICT DO NOTHING RETURNING id
      SELECT * FROM customer ORDER BY id
    ]]
  end)

  it("waits for a branch that a crashed client left prepared", function()
    create "email text UNIQUE"
    assert(a:query "BEGIN; INSERT INTO customer VALUES (1, 'a')")
    local connection = a.dispatcher.transaction.branch_on.ds_1.connection
    connection:queue "PREPARE TRANSACTION 'left behind'"
    connection:flush()
    assert(connection:read())
    connection:finish()
    a:close()
    local rival = blocked(w, b, "INSERT INTO customer VALUES (2, 'a')")
    w:on("ds_1", "COMMIT PREPARED 'left behind'")
    assert.same("23505", rival())
  end)

  it("sees past a REPEATABLE READ snapshot", function()
    create "email text UNIQUE"
    local begin = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM customer"
    for clause, outcome in pairs { [""] = "23505", ["ON CONFLICT DO NOTHING"] = "40001" } do
      assert(b:query "DELETE FROM customer")
      assert(a:query(begin))
      assert(b:query "INSERT INTO customer VALUES (1, 'a')")
      assert.same(outcome, column(a, "INSERT INTO customer VALUES (2, 'a') " .. clause))
      assert(a:query "ROLLBACK")
    end
  end)

  it("takes a few locks for many rows, and still meets its rivals", function()
    create "n int UNIQUE"
    local many = "INSERT INTO customer SELECT g, g FROM generate_series(1, 1000) g"
    assert(a:query "BEGIN; INSERT INTO customer VALUES (2001, 2)")
    local rival = blocked(w, b, many)
    assert(a:query "COMMIT")
    assert.same("23505", rival())
    assert(a:query("DELETE FROM customer; BEGIN; " .. many))
    assert.same(1, count("ds_0", "pg_locks l JOIN pg_database d ON d.oid = database WHERE datname = current_database() "
      .. "AND classid = 1836281973"))
    rival = blocked(w, b, "INSERT INTO customer VALUES (2001, 2)")
    assert(a:query "COMMIT")
    assert.same("23505", rival())
  end)

  it("is not checked when the engine made the value", function()
    create "name text"
    local function is_checked(sql) return column(a, "EXPLAIN " .. sql):find "Unique Check" ~= nil end
    assert.is_true(is_checked "INSERT INTO sale (sale_id, customer_id) VALUES (1, 1), (2, 2)")
    assert.is_false(is_checked "INSERT INTO sale (customer_id) VALUES (1), (2)")
    assert.is_false(is_checked "INSERT INTO customer (id) VALUES (1), (2)")
  end)

  it("holds only within each node after `uniqueKeys: PER_NODE`", function()
    local file = assert(io.open "spec/fixtures/rules.yaml")
    local other = world.new { rules = file:read "*a":gsub("    line:\n", "%0      uniqueKeys: PER_NODE\n") }
    file:close()
    finally(function() other:close() end)
    assert.same("1 1", column(other.session, "INSERT INTO line VALUES (1, 1, 1), (1, 2, 2) RETURNING line_id"))
  end)
end)
