local world = require "spec.support.world"

local RULES = [[
plugins:
- {file: ../../rules/tenants/tenant.lua}
dataSources:
  ds_0: {url: "postgresql://127.0.0.1:1/ds_0"}
  ds_1: {url: "postgresql://127.0.0.1:1/ds_1"}
rules:
- !SHARDING
  autoTables:
    person: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: halves}}}
  childTables:
    card: {parent: person, joinKey: person_id, parentKey: id}
    charge: {parent: card, joinKey: card_id, parentKey: id, keyGenerateStrategy: {column: id}}
  shardingAlgorithms:
    halves: {type: MOD, props: {sharding-count: 2}}
- !ENCRYPT
  tables:
    person: {columns: {mail: {cipher: {name: mail_c, encryptorName: aes}}}}
    card:
      columns:
        pan: {cipher: {name: pan_c, encryptorName: aes}, assistedQuery: {name: pan_a, encryptorName: md5}}
    charge: {columns: {memo: {cipher: {name: memo_c, encryptorName: aes}}}}
  encryptors:
    aes: {type: AES, props: {aes-key-value: secret}}
    md5: {type: MD5}
- !MASK
  tables:
    card: {columns: {pan: {maskAlgorithm: ends}}}
  maskAlgorithms:
    ends: {type: KEEP_FIRST_N_LAST_M, props: {first-n: 1, last-m: 1, replace-char: "*"}}
]]

describe("a user's decorator over masks, encryption and child tables", function()
  local w, session

  local function as(tenant, sql, ...)
    session.vars.tenant = tenant
    return assert(session:query(sql, ...))
  end

  lazy_setup(function()
    w = world.new({ rules = RULES, setup = {
      "CREATE TABLE person (id int PRIMARY KEY, tenant_id int, mail text)",
      "CREATE TABLE card (id int PRIMARY KEY, tenant_id int, person_id int, pan text)",
      "CREATE TABLE charge (id bigint PRIMARY KEY, tenant_id int, card_id int, memo text)",
    } })
    session = w.session
    as(1, "INSERT INTO person VALUES (1, 1, 'a@x'), (2, 1, $1)", "b@x")
    as(2, "INSERT INTO person VALUES (3, 2, 'a@x')")
    as(1, "INSERT INTO card VALUES (10, 1, 1, '1234'), (20, 1, 2, '5678')")
    as(2, "INSERT INTO card VALUES (30, 2, 3, '1234')")
  end)

  lazy_teardown(function()
    w:close()
  end)

  it("reads one tenant's rows, decrypted and then masked", function()
    local sql = "SELECT mail, pan FROM person p LEFT JOIN card c ON c.person_id = p.id WHERE pan = $1"
    assert.same({ { mail = "a@x", pan = "1**4" } }, as(1, sql, "1234"))
    assert.same({}, as(2, sql, "5678"))
    assert.same({ { id = 30, tenant_id = 2, person_id = 3, pan = "1**4" } }, as(2, "SELECT * FROM card"))
    assert.same({ { count = 1 } }, as(2, "SELECT count(*) FROM person a JOIN person b USING (mail)"))
  end)

  it("places a child by its parent, and returns its key and its clear value", function()
    local rows = as(1, "INSERT INTO charge (tenant_id, card_id, memo) VALUES (1, 10, 'x'), (1, 20, 'y') RETURNING memo")
    table.sort(rows, function(a, b) return a.memo < b.memo end)
    assert.same({ "x", "y", 2 }, { rows[1].memo, rows[2].memo, #rows.generated_keys })
    assert.same({ { "10" } }, w:on("ds_1", "SELECT card_id FROM charge WHERE memo_c <> 'x'").rows)
    as(1, "INSERT INTO charge (tenant_id, card_id, memo) VALUES (1, 20, (SELECT memo FROM charge WHERE card_id = 10))")
    assert.same({ { count = 2 } }, as(1, "SELECT count(*) FROM charge WHERE memo = 'x'"))
  end)

  it("finds a child whose parent's source follows from its table's name", function()
    for _ = 1, 2 do
      assert.same({ { id = 20 } }, as(1, "SELECT id FROM card WHERE person_id = 2"))
      assert.same({ { id = 10 }, { id = 20 } }, as(1, "SELECT id FROM card WHERE person_id IN (1, 2, 3) ORDER BY id"))
    end
  end)

  it("changes only the tenant's rows", function()
    local rows = as(2, "UPDATE card SET pan = $1 WHERE pan = '1234' RETURNING pan", "9999")
    assert.same({ { pan = "9**9" }, affected_rows = 1 }, rows)
    assert.same({ { id = 10 } }, as(1, "SELECT id FROM card WHERE pan = '1234'"))
  end)

  it("keeps hints, scripts and streams", function()
    assert.same({ { pan = "5**8" } }, as(1, "/* SHARDINGSPHERE_HINT: DATA_SOURCE_NAME=ds_0 */ SELECT pan FROM card"))
    local last = as(1, "SELECT pan FROM card WHERE id = 10; SELECT mail FROM person WHERE id = 2")
    assert.same({ { { pan = "1**4" } } }, last.earlier)
    assert.same({ mail = "b@x" }, last[1])
    local streamed = {}
    for row in session:rows("SELECT pan FROM card ORDER BY id") do
      streamed[#streamed + 1] = row.pan
    end
    assert.same({ "1**4", "5**8" }, streamed)
  end)

  it("is not skipped by a cached point read without a session", function()
    as(1, "SELECT pan FROM card WHERE person_id = 1")
    for _ = 1, 3 do
      assert.same("0A000", select(3, w.engine:query("SELECT pan FROM card WHERE person_id = 1")))
    end
  end)
end)
