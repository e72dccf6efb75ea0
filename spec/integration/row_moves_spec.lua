local cqueues = require "cqueues"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: { url: "postgresql://localhost/a" }
  ds_1: { url: "postgresql://localhost/b" }
rules:
- !SHARDING
  tables:
    sale:
      actualDataNodes: ds_${0..1}.sale_${0..1}
      databaseStrategy: { standard: { shardingColumn: buyer, shardingAlgorithmName: by_buyer } }
      tableStrategy: { standard: { shardingColumn: id, shardingAlgorithmName: by_id } }
    account:
      actualDataNodes: ds_${0..1}.account
      databaseStrategy: { standard: { shardingColumn: buyer, shardingAlgorithmName: by_buyer } }
    login:
      actualDataNodes: ds_${0..1}.login
      databaseStrategy: { standard: { shardingColumn: buyer, shardingAlgorithmName: by_buyer } }
  bindingTables: ["account, login"]
  childTables:
    shipment: { parent: sale, joinKey: sale_id, parentKey: id }
    parcel: { parent: shipment, joinKey: code, parentKey: code }
    card: { parent: account, joinKey: account_no, parentKey: no }
  shardingAlgorithms:
    by_buyer: { type: INLINE, props: { algorithm-expression: "ds_${buyer % 2}" } }
    by_id: { type: INLINE, props: { algorithm-expression: "sale_${id % 2}" } }
- !BROADCAST
  tables: [tariff]
- !ENCRYPT
  encryptors:
    aes: { type: AES, props: { aes-key-value: secret, digest-algorithm-name: SHA-1 } }
  tables:
    account:
      columns:
        phone: { cipher: { name: phone_cipher, encryptorName: aes } }
props: { statement-timeout-milliseconds: 30000 }
]]
local SETUP = {
  [[CREATE TABLE sale (id int PRIMARY KEY, buyer int NOT NULL, n int, twice int GENERATED ALWAYS AS (n * 2) STORED,
    ratio float8, at timestamptz, tags text[], doc json, code char(3), raw bytea)]],
  "CREATE TABLE shipment (id int PRIMARY KEY, sale_id int, code text)",
  "CREATE TABLE parcel (id int PRIMARY KEY, code text)",
  "CREATE TABLE account (buyer int PRIMARY KEY, no int UNIQUE, phone text, ticket int GENERATED ALWAYS AS IDENTITY)",
  "CREATE TABLE login (id int, buyer int REFERENCES account (buyer) ON UPDATE CASCADE ON DELETE CASCADE)",
  "CREATE TABLE card (id int, account_no int REFERENCES account (no) ON DELETE CASCADE)",
  "CREATE TABLE tariff (id int PRIMARY KEY, n int, touched timestamptz)",
  "CREATE FUNCTION bump() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.buyer := NEW.buyer + 1; RETURN NEW; END'",
  [[CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS
    'BEGIN NEW.touched := clock_timestamp(); NEW.n := NEW.n + 1; RETURN NEW; END']],
}
local ROWS = {
  "TRUNCATE sale, shipment, parcel, account, login, card",
  [[INSERT INTO sale (id, buyer, n, ratio, at, tags, doc, code, raw) VALUES
    (1, 1, 1, 0.30000000000000004, '2024-03-04 05:06:07.8+00', '{"a,b",NULL,"\\"}', '{"a":  null}', 'x', '\x00ff'),
    (2, 2, 2, NULL, NULL, NULL, 'null', NULL, ''), (3, 1, 3, 'NaN', 'infinity', '{}', NULL, '', NULL)]],
  "INSERT INTO shipment VALUES (1, 1, 'a'), (2, 1, 'b'), (3, 2, 'c'), (4, 3, 'd')",
  "INSERT INTO parcel VALUES (1, 'a'), (2, 'a'), (3, 'c')",
  "INSERT INTO account OVERRIDING SYSTEM VALUE VALUES (1, 10, '555', 7), (2, 20, '556', 8)",
  "INSERT INTO login VALUES (1, 1), (2, 1), (3, 2)", "INSERT INTO card VALUES (1, 10), (2, 20)",
}
-- Each join runs on the nodes, so a row that was left behind is missing from it.
local CONTENTS = {
  "TABLE sale", "TABLE shipment", "TABLE parcel", "TABLE login", "TABLE card", "TABLE account",
  "SELECT id FROM sale WHERE buyer IN (2, 4) AND id IN (1, 3)", "SELECT id FROM sale WHERE buyer = 1 AND id IN (2, 4)",
  "SELECT s.id, h.id FROM sale s JOIN shipment h ON h.sale_id = s.id",
  "SELECT h.id, p.id FROM shipment h JOIN parcel p USING (code)",
  "SELECT l.id FROM account JOIN login l USING (buyer)", "SELECT c.id FROM account JOIN card c ON account_no = no",
}
local WAITING = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
  .. "AND wait_event_type = 'Lock' AND clock_timestamp() - query_start > '10 ms'"

describe("a changed sharding key", function()
  local w, mover, other

  local function same(...)
    for _, sql in ipairs { ... } do assert(w:same(sql)) end
  end

  local function refused(sql, words)
    local _, message, sqlstate = w.session:raw(sql)
    assert.same("0A000", sqlstate, message)
    assert.matches(words, message, 1, true)
  end

  -- Runs `sql` while the moves are uncommitted, and commits them once it waits.
  local function racing(sql, ...)
    local controller, outcome = cqueues.new(), nil
    for _, step in ipairs { "BEGIN", ... } do assert(mover:raw(step)) end
    controller:wrap(function() outcome = { other:raw(sql) } end)
    controller:wrap(function()
      while not outcome and w:on("ds_1", WAITING).rows[1][1] == "0" do cqueues.sleep(0.003) end
      assert(mover:raw "COMMIT")
    end)
    assert(controller:loop())
    return unpack(outcome, 1, 3)
  end

  setup(function()
    w = world.new { rules = RULES, setup = SETUP }
    mover, other = w.engine:session(), w.engine:session()
  end)

  teardown(function()
    mover:close()
    other:close()
    w:close()
  end)

  before_each(function()
    for _, session in ipairs { w.session, mover, other } do assert(session:raw "ROLLBACK") end
    same(unpack(ROWS))
  end)

  for _, sql in ipairs {
    "UPDATE sale SET buyer = buyer + 1, n = n + 1 RETURNING *",
    "UPDATE shipment SET sale_id = 2 WHERE id = 1 RETURNING *",
    "INSERT INTO sale VALUES (1, 1) ON CONFLICT (id) DO UPDATE SET buyer = 4 RETURNING id, buyer",
    "WITH u AS (UPDATE sale s SET buyer = 2 WHERE n = 3 RETURNING s.id) SELECT * FROM u",
    "UPDATE account SET buyer = 4 WHERE buyer = 1 RETURNING *",
  } do
    it("moves rows whole, with those that follow them: " .. sql, function() same(sql, unpack(CONTENTS)) end)
  end

  it("moves between the tables of one source, and finds a duplicate there", function()
    same("INSERT INTO sale VALUES (5, 1), (6, 1)", "UPDATE sale SET id = 4 WHERE id = 5")
    assert.same("23505", select(3, w:same "UPDATE account SET buyer = 2 WHERE buyer = 1"))
    same(unpack(CONTENTS))
  end)

  it("loses nothing under settings that print values inexactly", function()
    for _, sql in ipairs { "BEGIN", "SET LOCAL extra_float_digits = 0", "SET LOCAL DateStyle = German",
      "UPDATE sale SET buyer = 2", "COMMIT" } do
      assert(mover:raw(sql))
    end
    assert(w:reference "UPDATE sale SET buyer = 2")
    same(unpack(CONTENTS))
  end)

  it("follows a trigger that sets the key, but fires no INSERT or DELETE trigger", function()
    same("CREATE TRIGGER g BEFORE UPDATE ON sale FOR EACH ROW EXECUTE FUNCTION bump()", "UPDATE sale SET n = 9",
      "CREATE TRIGGER h AFTER DELETE ON parcel FOR EACH ROW EXECUTE FUNCTION bump()")
    refused("UPDATE sale SET n = 8", 'would fire the DELETE trigger "h"')
    same("DROP TRIGGER g ON sale", "DROP TRIGGER h ON parcel", unpack(CONTENTS))
  end)

  it("takes along children whose foreign key is neither deferred nor cascading", function()
    same("ALTER TABLE card ADD CONSTRAINT plain FOREIGN KEY (account_no) REFERENCES account (no)",
      "UPDATE account SET buyer = 4 WHERE buyer = 1", "ALTER TABLE card DROP CONSTRAINT plain", unpack(CONTENTS))
  end)

  it("sends a new parent row where its trigger's key belongs, and still checks its unique keys", function()
    same("CREATE TRIGGER g BEFORE INSERT ON sale FOR EACH ROW EXECUTE FUNCTION bump()",
      "INSERT INTO sale VALUES (5, 1), (6, 2), (7, 1) RETURNING id, buyer", "INSERT INTO sale VALUES (8, 3)",
      "INSERT INTO shipment VALUES (8, 5, 'e'), (9, 8, 'f')")
    assert.same("23505", select(3, w:same "INSERT INTO sale VALUES (1, 1)"))
    same("DROP TRIGGER g ON sale", "SELECT id FROM sale WHERE buyer = 2", unpack(CONTENTS))
  end)

  it("is refused where children could not be kept", function()
    same "INSERT INTO shipment VALUES (5, 3, 'a')"
    refused("UPDATE sale SET buyer = 2 WHERE id = 1", "parents on two data sources")
    assert(w.session:raw "BEGIN ISOLATION LEVEL REPEATABLE READ")
    refused("UPDATE sale SET buyer = 1 WHERE id = 2", "READ COMMITTED")
    assert(w.session:raw "ROLLBACK")
    same(unpack(CONTENTS))
  end)

  for _, case in ipairs {
    { "UPDATE sale SET n = 0 WHERE id = 1" }, { "DELETE FROM parcel WHERE id = 1" },
    { "SELECT id FROM sale WHERE n = 1 FOR UPDATE" },
    { "SELECT id FROM sale WHERE n = 1 ORDER BY id LIMIT 1 FOR UPDATE" },
    { "INSERT INTO shipment VALUES (9, 1, 'z')" }, { "UPDATE sale SET n = 0 WHERE id = 1 AND buyer = 1", count = 0 },
  } do
    it("is not missed by " .. case[1], function()
      assert.same(case.count or 1, assert(racing(case[1], "UPDATE sale SET buyer = 2 WHERE id = 1")).count)
    end)
  end

  it("is not missed in a transaction block", function()
    same "UPDATE sale SET buyer = 1 WHERE id = 2"
    assert(other:raw "BEGIN")
    assert.same(1, assert(racing("UPDATE sale SET n = 0 WHERE id = 3", "UPDATE sale SET buyer = 2 WHERE id = 3")).count)
    assert(other:raw "COMMIT")
  end)

  it("is not missed by a point write if the row comes back", function()
    assert.same(1, assert(racing("UPDATE sale SET n = 0 WHERE id = 1 AND buyer = 1",
      "UPDATE sale SET buyer = 2 WHERE id = 1", "UPDATE sale SET buyer = 1 WHERE id = 1")).count)
  end)

  it("has a counterpart in broadcast tables, whose copies get the values of one trigger", function()
    same("CREATE TRIGGER g BEFORE INSERT OR UPDATE ON tariff FOR EACH ROW EXECUTE FUNCTION touch()",
      "INSERT INTO tariff VALUES (1, 0), (2, 0) RETURNING n", "UPDATE tariff SET n = n + 10 RETURNING n",
      "INSERT INTO tariff VALUES (2, 0), (3, 0) ON CONFLICT (id) DO UPDATE SET n = 5 RETURNING n")
    local touched = assert(w.session:raw "UPDATE tariff SET n = n WHERE id = 1 RETURNING touched").rows[1][1]
    local copy = w:on("ds_1", "SELECT * FROM tariff ORDER BY id").rows
    assert.same(w:on("ds_0", "SELECT * FROM tariff ORDER BY id").rows, copy)
    assert.same({ "1", "13", touched }, copy[1])
  end)
end)
