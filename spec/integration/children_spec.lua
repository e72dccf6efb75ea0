local world = require "spec.support.world"

local RULES = "spec/fixtures/family/rules.yaml"
local TABLES = { "sale", "shipment", "parcel", "invoice", "address", "account", "login", "token" }

-- Sales 1 and 2 are on ds_1, 3 and 4 on ds_0. Sales 5 and 6 have no children.
local ROWS = {
  "INSERT INTO sale VALUES (1, 1), (2, 3), (3, 2), (4, 4), (5, 1), (6, 2)",
  [[INSERT INTO shipment VALUES (1, 1, 'a'), (2, 2, 'it''s'), (3, 3, 'c,"\'), (4, 4, 'NULL'), (5, 4, 'bare')]],
  [[INSERT INTO parcel VALUES (1, 'a', 10), (2, 'it''s', 20), (3, 'c,"\', 30), (4, 'NULL', 40), (5, 'a', 50)]],
  "INSERT INTO invoice VALUES (1, 1.5), (3, 2.5), (3, 4)",
  "INSERT INTO address VALUES (1, 1, 'x'), (2, 2, 'y')",
  "INSERT INTO account SELECT g, 'n' FROM generate_series(-6, 6) g",
  "INSERT INTO login SELECT g, 'd' FROM generate_series(-6, 6) g",
  "INSERT INTO token SELECT g, 's' FROM generate_series(-6, 6) g",
}

local ORPHANS = [[
  SELECT 'shipment' FROM shipment WHERE sale_id NOT IN (SELECT id FROM sale_0 UNION SELECT id FROM sale_1) UNION ALL
  SELECT 'invoice' FROM invoice WHERE sale_id NOT IN (SELECT id FROM sale_0 UNION SELECT id FROM sale_1) UNION ALL
  SELECT 'parcel' FROM parcel p WHERE NOT EXISTS (SELECT FROM shipment WHERE code = p.code) UNION ALL
  SELECT 'address' FROM address WHERE owner %% 2 <> %d UNION ALL
  SELECT 'login' FROM login WHERE account_id NOT IN (SELECT id FROM account_%d UNION SELECT id FROM account_%d)
  UNION ALL SELECT 'token' FROM token WHERE holder NOT IN (SELECT account_id FROM login)]]

local COLOCATED = {
  "SELECT * FROM sale s JOIN shipment h ON h.sale_id = s.id JOIN parcel p USING (code)",
  "SELECT s.id, h.code FROM sale s LEFT JOIN shipment h ON h.sale_id = s.id",
  "SELECT * FROM shipment JOIN invoice USING (sale_id)",
  "SELECT sale_id, sum(total) FROM invoice GROUP BY sale_id",
  "SELECT id FROM sale s WHERE NOT EXISTS (SELECT FROM invoice WHERE sale_id = s.id)",
  "SELECT * FROM sale JOIN address ON owner = buyer",
  "SELECT * FROM account a JOIN login l ON l.account_id = a.id JOIN token t ON t.holder = a.id",
}

local LIKE_POSTGRES = {
  "SELECT * FROM sale s JOIN shipment h ON h.id = s.id",
  "SELECT h.id, s.id FROM shipment h LEFT JOIN sale s ON s.id = h.sale_id AND s.buyer > 2",
  "SELECT * FROM parcel p JOIN invoice i ON i.sale_id = p.id",
  "SELECT * FROM token WHERE holder IN (-5, -2, 3)",
  "SELECT * FROM login WHERE account_id = -3",
  "INSERT INTO shipment VALUES (10, 3, 'p'), (11, '1', 'q'), (12, 3, NULL) RETURNING id, code",
  "INSERT INTO shipment VALUES (10, 1 + 2, 'p'), (11, (SELECT min(id) FROM sale), 'q'), (12, 1.6, 'r')",
  { "INSERT INTO parcel VALUES (10, $1, 1), (11, $2, 1), (12, $1, 2)", { "it's", "NULL" } },
  "INSERT INTO parcel VALUES (10, 'a', 1), (11, 'NULL', 0)",
  "INSERT INTO parcel VALUES (10, 'much too long', 1)",
  "INSERT INTO invoice VALUES ('x', 1)",
  "INSERT INTO invoice SELECT id, buyer FROM sale",
  "INSERT INTO sale VALUES (7, 1), (8, 2), (9, 2) RETURNING note, id",
  "INSERT INTO sale VALUES (1, 1), (8, 2) ON CONFLICT DO NOTHING RETURNING id",
  "INSERT INTO sale VALUES (1, 1, 'n') ON CONFLICT (id) DO UPDATE SET id = excluded.id, note = excluded.note",
  "INSERT INTO shipment VALUES (1, 2, 'a') ON CONFLICT (id) DO UPDATE SET sale_id = excluded.sale_id, code = 'a'",
  "INSERT INTO shipment AS h VALUES (5, 4, 'z') ON CONFLICT (id) DO UPDATE SET code = h.code || excluded.code",
  "UPDATE shipment SET sale_id = 2 WHERE id = 1 RETURNING *",
  "UPDATE shipment SET code = 'other' WHERE code = 'bare'",
  { "UPDATE shipment SET sale_id = $1, code = $2, carrier = $3 WHERE id = $4", { "1", "a", "van", "1" } },
  { "UPDATE sale SET id = $1, buyer = $2 WHERE id = $1", { "3", "2" } },
  "UPDATE sale SET id = id + 10 WHERE id > 4 RETURNING sale.id",
  "UPDATE ONLY shipment h SET code = upper(code) FROM sale s WHERE s.id = h.sale_id AND h.id = 5 RETURNING s.id",
  "WITH n AS (SELECT 5 AS id) UPDATE shipment SET code = 'z' WHERE id IN (SELECT id FROM n)",
  "UPDATE shipment SET code = 'z' FROM account a WHERE a.id = shipment.id AND a.id > 4",
  "UPDATE shipment SET code = code || ''",
  "UPDATE sale SET buyer = buyer + 2",
  "UPDATE shipment SET sale_id = 3 WHERE id = 1",
  "UPDATE address SET owner = 2",
  "UPDATE sale SET buyer = 2 WHERE id = 1",
  "INSERT INTO shipment VALUES (1, 1) ON CONFLICT (id) DO UPDATE SET sale_id = 3",
  "WITH u AS (UPDATE shipment SET sale_id = 3 RETURNING 1) SELECT * FROM u",
  "UPDATE address SET owner = owner + 2",
  "UPDATE shipment h SET carrier = s.buyer FROM sale s WHERE s.id = h.sale_id",
  "DELETE FROM parcel p USING shipment h WHERE h.code = p.code AND h.sale_id = 1",
  "DELETE FROM sale WHERE id > 4",
}

local FAILING = {
  { "INSERT INTO shipment VALUES (10, 1, 'p'), (11, 99, 'q')", "23503", "shipment.sale_id = 99 has no parent" },
  { "INSERT INTO parcel VALUES (10, 'A', 1)", "23503", "parcel.code = A" },
  { "INSERT INTO invoice SELECT 99, 1", "23503", "invoice.sale_id = 99" },
  { "INSERT INTO shipment (id) VALUES (10)", "23502", "shipment.sale_id" },
  { "INSERT INTO invoice DEFAULT VALUES", "23502", "invoice.sale_id" },
  { "INSERT INTO invoice VALUES (1, 1), (NULL, 1)", "23502", "invoice.sale_id" },
  { "INSERT INTO address (id) VALUES (10)", "23502", "address.owner" },
  { "UPDATE invoice SET sale_id = NULL", "23502", "invoice.sale_id" },
  { "UPDATE invoice SET sale_id = 99", "23503", "invoice.sale_id = 99" },
  { "UPDATE sale SET id = 11 WHERE id = 1", "0A000", "changing sale.id from 1" },
  { "UPDATE shipment SET code = NULL WHERE id = 2", "0A000", "children in parcel behind" },
  { "UPDATE shipment SET (carrier, code) = (SELECT 'x', 'y') WHERE id = 2", "0A000", "children in parcel behind" },
  { "UPDATE shipment SET code = 'a' WHERE id = 5", "23505", "shipment_code_key" },
  { "UPDATE shipment SET code = id WHERE random() < 2", "0A000", "volatile" },
  { "INSERT INTO sale VALUES (7, 2), (1, 2)", "23505", "sale_pkey" },
  { "INSERT INTO sale SELECT 3, 1", "23505", "sale_pkey" },
  { "INSERT INTO shipment VALUES (10, 3, 'a')", "23505", "shipment_code_key" },
  { "INSERT INTO shipment VALUES (1, 1, 'z') ON CONFLICT (id) DO UPDATE SET code = excluded.code", "0A000", "behind" },
  { "INSERT INTO shipment VALUES (9, 1, 'a') ON CONFLICT (code) DO UPDATE SET code = 'z'", "0A000", "conflict col" },
  { "WITH u AS (UPDATE shipment SET code = id RETURNING 1) SELECT * FROM u", "0A000", "children in parcel" },
  { "WITH i AS (INSERT INTO invoice VALUES (99, 1) RETURNING 1) SELECT * FROM i", "23503", "invoice.sale_id = 99" },
  { "WITH i AS (INSERT INTO invoice VALUES (99, 1)) INSERT INTO sale VALUES (99, 1)", "0A000", "its parents in sale" },
  { "MERGE INTO invoice USING sale ON false WHEN NOT MATCHED THEN INSERT VALUES (99, 1)", "23503", "sale_id = 99" },
  { "ALTER TABLE shipment DROP code", "0A000", "parent key" },
  { "ALTER TABLE invoice RENAME sale_id TO sale", "0A000", "sharding column" },
  { "ALTER TABLE shipment ADD FOREIGN KEY (sale_id) REFERENCES sale", "0A000", "several tables on one data source" },
  { "ALTER TABLE parcel ADD FOREIGN KEY (id) REFERENCES shipment", "0A000", "another node" },
  { "ALTER TABLE parcel ADD FOREIGN KEY (code) REFERENCES shipment (code) ON DELETE SET NULL", "0A000", "action" },
}

local TYPED_RULES = [[
dataSources: {ds_0: {url: 'postgresql://h/a'}, ds_1: {url: 'postgresql://h/b'}}
rules:
- !SHARDING
  tables: {Head: {databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: two}}}}
  childTables:
    Tail: {parent: Head, joinKey: Ref, parentKey: '"Order"'}
    tag: {parent: Head, joinKey: head_id, parentKey: id}
  shardingAlgorithms: {two: {type: MOD, props: {sharding-count: 2}}}
]]

-- The parent's type, the child's, then two keys as the parent and as the child writes them.
local KEY_TYPES = {
  { "uuid", "uuid", "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'", "'{A0EEBC999C0B4EF8BB6D6BB9BD380A11}'",
    "md5('x')::uuid", "md5('x')::uuid" },
  { "numeric", "numeric(6,1)", "1.500", "1.54", "2", "'2'" },
  { "numeric", "int", "1.0", "1", "2", "2" },
  { "bigint", "bigint", "9007199254740993", "'9007199254740993'", "9007199254740992", "9007199254740992" },
  { "char(4)", "char(6)", "'ab'", "'ab '", "''", "' '" },
  { "timestamptz", "timestamptz", "'2024-01-01 10:00+02'", "'2024-01-01 08:00Z'", "'2024-02-02'", "'Feb 2, 2024'" },
  { "float8", "float8", "0.1", "'1e-1'", "'NaN'", "'nan'" },
  { "bytea", "bytea", "'a'", "'\\x61'", "''", "''" },
}

describe("a child's key", function()
  local w

  lazy_setup(function()
    w = world.new({ rules = TYPED_RULES })
  end)

  lazy_teardown(function()
    w:close()
  end)

  for _, case in ipairs(KEY_TYPES) do
    it(("of type %s finds a parent of type %s"):format(case[2], case[1]), function()
      assert(w:same('DROP TABLE IF EXISTS "Head", "Tail"'))
      assert(w:same(('CREATE TABLE "Head" (id int, "Order" %s)'):format(case[1])))
      assert(w:same(('CREATE TABLE "Tail" ("Ref" %s, n int)'):format(case[2])))
      assert(w:same(('INSERT INTO "Head" VALUES (0, %s), (1, %s)'):format(case[3], case[5])))
      assert(w:same(('INSERT INTO "Tail" VALUES (%s, 0), (%s, 1)'):format(case[4], case[6])))
      assert(w:same(('UPDATE "Tail" SET "Ref" = %s WHERE n = 1'):format(case[6])))
      assert.same(2, w:same('SELECT * FROM "Head" JOIN "Tail" ON "Ref" = "Order"').count)
      assert.same({ { "1" } }, w:on("ds_1", 'SELECT n FROM "Tail"').rows)
      assert.same("0A000", select(3, w.session:raw(('INSERT INTO "Head" VALUES (3, %s)'):format(case[3]))))
    end)
  end

  it("finds its parent under whichever spelling exists", function()
    assert(w:same('DROP TABLE IF EXISTS "Head", "Tail"'))
    assert(w:same('CREATE TABLE "Head" (id int, "Order" int)'))
    assert(w:same("CREATE TABLE tail (ref int)"))
    assert(w:same('INSERT INTO "Head" VALUES (1, 10)'))
    assert(w:same("INSERT INTO tail VALUES (10)"))
    assert.same({ { "10" } }, w:on("ds_1", "SELECT ref FROM tail").rows)
    assert.same("0A000", select(3, w.session:raw('INSERT INTO "Head" VALUES (2, 10)')))
  end)

  it("is refused when its source would be computed from another kind of value than its parent's", function()
    assert(w:same("CREATE TABLE head (id int, \"Order\" int)"))
    assert(w:same("CREATE TABLE tag (head_id text)"))
    local _, message, sqlstate = w.session:raw("INSERT INTO tag VALUES ('1')")
    assert.same("0A000", sqlstate)
    assert.matches("give them one type", message)
  end)
end)

describe("child tables", function()
  local w

  local function check_tables()
    for _, name in ipairs(TABLES) do
      w:same("SELECT * FROM " .. name)
    end
    for n = 0, 1 do
      assert.same({}, w:on("ds_" .. n, ORPHANS:format(n, n, n + 2)).rows)
    end
  end

  local function fails(sql, sqlstate, words)
    local _, message, state = w.session:raw(sql)
    assert.same(sqlstate, state, message)
    assert.matches(words, message, 1, true)
  end

  -- The SQL of each batch of units that a statement sends, apart from its own INSERTs.
  local function side_queries(sql)
    local dispatcher, batches = w.session.dispatcher, {}
    local run = dispatcher.run
    dispatcher.run = function(self, units, ...)
      if units[1].sql:find("ANY (CAST($1", 1, true) then batches[#batches + 1] = units end
      return run(self, units, ...)
    end
    local answer, message = w.session:query(sql)
    dispatcher.run = nil
    return batches, assert(answer, message)
  end

  lazy_setup(function()
    w = world.new({ rules = RULES })
  end)

  lazy_teardown(function()
    w:close()
  end)

  before_each(function()
    assert(w:same("TRUNCATE " .. table.concat(TABLES, ", ")))
    for _, sql in ipairs(ROWS) do
      assert(w:same(sql))
    end
  end)

  for _, sql in ipairs(COLOCATED) do
    it("are joined on the shards: " .. sql, function()
      assert.same("concat", w.engine:plan(sql).tier)
      assert.is_true(w:same(sql).count > 0)
    end)
  end

  for _, case in ipairs(LIKE_POSTGRES) do
    it("do as PostgreSQL: " .. (case[1] or case), function()
      w:same(case[1] or case, case[2])
      check_tables()
    end)
  end

  for _, case in ipairs(FAILING) do
    it("fail and change nothing: " .. case[1], function()
      fails(unpack(case))
      check_tables()
    end)
  end

  it("ask each parent node once, for the keys that it may hold", function()
    local batches = side_queries("INSERT INTO invoice VALUES (1, 0), (2, 0), (3, 0), (1, 0), (4, 0)")
    local asked = {}
    for i, unit in ipairs(batches[1]) do
      asked[i] = unit.source .. " " .. unit.sql:match("sale_%d") .. " " .. unit.params[1]
    end
    assert.same({ "ds_0 sale_0 {2,4}", "ds_0 sale_1 {1,3}", "ds_1 sale_0 {2,4}", "ds_1 sale_1 {1,3}" }, asked)
    assert.same(1, #batches)
  end)

  it("ask nothing for a computed source, or for a parent whose key is generated", function()
    assert.same({}, (side_queries("INSERT INTO address VALUES (10, 7), (11, 8)")))
    assert.same({}, (side_queries("INSERT INTO sale (buyer) VALUES (1), (2)")))
  end)

  it("take generated keys", function()
    local _, answer = side_queries("INSERT INTO parcel (code, grams) VALUES ('a', 7), ('NULL', 7)")
    local found = w.session:query("SELECT id FROM parcel WHERE grams = 7 ORDER BY id")
    assert.same({ found[1].id, found[2].id }, answer.generated_keys)
  end)

  it("name a parent key that is on two sources", function()
    w:on("ds_0", "INSERT INTO sale_1 VALUES (5, 2)")
    fails("INSERT INTO invoice VALUES (1, 0), (5, 0)", "21000", "invoice.sale_id = 5 has parents in sale.id on two")
    w:on("ds_0", "DELETE FROM sale_1 WHERE id = 5")
    check_tables()
  end)

  it("let a deleted parent come back only where its children are", function()
    w:same("DELETE FROM sale WHERE id = 1")
    fails("INSERT INTO invoice VALUES (1, 0)", "23503", "no parent")
    fails("INSERT INTO sale VALUES (1, 2)", "0A000", "apart from its children")
    w:same("INSERT INTO sale VALUES (1, 5)")
    check_tables()
  end)

  it("are not parted under REPEATABLE READ by a write that cannot see them", function()
    for _, case in ipairs {
      { parent = 5, write = "UPDATE sale SET id = 15 WHERE id = 5" },
      { parent = 6, write = "INSERT INTO sale VALUES (6, 1)", first = "DELETE FROM sale WHERE id = 6" },
    } do
      assert(w.session:raw "BEGIN ISOLATION LEVEL REPEATABLE READ")
      assert(w.session:raw "SELECT count(*) FROM invoice")
      assert(w.engine:query("INSERT INTO invoice VALUES ($1, 0)", case.parent))
      assert(w.session:raw(case.first or "SELECT"))
      fails(case.write, "40001", "child row")
      assert(w.session:raw "ROLLBACK")
    end
    assert(w.session:raw "BEGIN ISOLATION LEVEL REPEATABLE READ")
    assert(w.session:raw "INSERT INTO sale VALUES (20, 1)")
    assert(w.session:raw "UPDATE sale SET id = 22 WHERE id = 20")
    assert(w.session:raw "COMMIT")
  end)

  it("forget where a parent was", function()
    for _, sql in ipairs({
      "INSERT INTO invoice VALUES (5, 0)", "DELETE FROM invoice WHERE sale_id = 5", "DELETE FROM sale WHERE id = 5",
      "INSERT INTO sale VALUES (5, 2)", "INSERT INTO invoice VALUES (5, 0)",
    }) do
      assert(w:same(sql))
    end
    check_tables()
  end)

  it("find an uncommitted parent, and hold a parent until they commit", function()
    assert(w.session:raw("BEGIN"))
    assert(w:same("INSERT INTO sale VALUES (7, 1)"))
    assert(w:same("INSERT INTO invoice VALUES (7, 0), (5, 0)"))
    assert.same(0, w:on("ds_1", "SELECT FROM sale_1 WHERE id = 5 FOR UPDATE SKIP LOCKED").count)
    assert(w.session:raw("COMMIT"))
    check_tables()
  end)

  it("take a whole family in one string, or none of it", function()
    local parts = {
      "INSERT INTO sale VALUES (7, 1), (8, 2)", "INSERT INTO shipment VALUES (7, 7, 'p'), (8, 8, 'q')",
      "INSERT INTO parcel VALUES (7, 'p', 1), (8, 'q', 1)",
    }
    fails(table.concat(parts, "; ") .. "; INSERT INTO invoice VALUES (9, 0)", "23503", "no parent")
    check_tables()
    assert(w.session:raw(table.concat(parts, "; ")))
    for _, sql in ipairs(parts) do
      assert(w:reference(sql))
    end
    check_tables()
  end)

  it("cannot have a refused write committed", function()
    assert(w.session:raw("BEGIN"))
    fails("UPDATE sale SET id = 11 WHERE id = 1", "0A000", "behind")
    w.session:raw("COMMIT")
    check_tables()
  end)

  it("take a foreign key along the link, whose actions carry the children along", function()
    assert(w:same("ALTER TABLE parcel ADD CONSTRAINT along FOREIGN KEY (code) REFERENCES shipment (code)"
      .. " ON UPDATE CASCADE ON DELETE CASCADE"))
    assert(w:same("UPDATE shipment SET code = 'z' || id"))
    assert(w:same("DELETE FROM shipment WHERE id = 1"))
    check_tables()
    assert(w:same("ALTER TABLE parcel DROP CONSTRAINT along"))
  end)

  it("take rows by position after another process has moved their join key", function()
    local function move_last(name, type_name)
      for n = 0, 1 do
        w:on("ds_" .. n, ("ALTER TABLE address DROP %s, ADD %s %s"):format(name, name, type_name))
      end
    end
    move_last("owner", "int")
    assert(w.session:raw("INSERT INTO address VALUES (10, 'x', 1)"))
    move_last("street", "text")
    assert(w.session:raw("INSERT INTO address VALUES (11, 3, 'y')"))
    assert.same(2, w:on("ds_1", "SELECT FROM address WHERE id >= 10").count)
  end)

  it("are guarded from the moment they exist, even if another engine creates them", function()
    assert(w.session:raw("DROP TABLE invoice"))
    assert(w.session:raw("INSERT INTO sale VALUES (7, 1)"))
    for n = 0, 1 do
      w:on("ds_" .. n, "CREATE TABLE invoice (sale_id int, total numeric)")
    end
    assert(w.session:raw("INSERT INTO invoice VALUES (7, 0)"))
    assert(w.session:raw("DELETE FROM sale WHERE id = 7"))
    fails("INSERT INTO sale VALUES (7, 2)", "0A000", "children in invoice")
  end)
end)
