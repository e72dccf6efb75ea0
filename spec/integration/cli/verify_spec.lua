local moonshard = require "moonshard"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local RULES = [[
dataSources: {ds_0: {url: "%s", maxPoolSize: 1}, ds_1: {url: "%s", maxPoolSize: 1}}
rules:
- !SHARDING
  tables:
    sale:
      actualDataNodes: ds_${0..1}.sale_${0..1}
      databaseStrategy: {standard: {shardingColumn: buyer, shardingAlgorithmName: two}}
      tableStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: two}}
    pair:
      actualDataNodes: ds_${0..1}.pair
      databaseStrategy: {complex: {shardingColumns: "a, b", shardingAlgorithmName: sum}}
    card:
      actualDataNodes: ds_${0..1}.card
      databaseStrategy: {standard: {shardingColumn: number, shardingAlgorithmName: hashed}}
    memo:
      actualDataNodes: ds_${0..1}.memo
      databaseStrategy: {hint: {shardingAlgorithmName: given}}
  childTables:
    shipment: {parent: sale, joinKey: sale_id, parentKey: id}
    address: {parent: sale, joinKey: owner, parentKey: buyer}
  shardingAlgorithms:
    two: {type: MOD, props: {sharding-count: 2}}
    hashed: {type: HASH_MOD, props: {sharding-count: 2}}
    sum: {type: COMPLEX_INLINE, props: {algorithm-expression: "ds_${(a + b) %% 2}"}}
    given: {type: HINT_INLINE}
- !BROADCAST
  tables: [state, tag]
- !ENCRYPT
  tables: {card: {columns: {number: {cipher: {name: sealed, encryptorName: aes}}}}}
  encryptors: {aes: {type: AES, props: {aes-key-value: secret}}}
]]

local SETUP = {
  "CREATE TABLE sale (id bigint PRIMARY KEY, buyer int, code numeric UNIQUE)",
  "CREATE TABLE pair (a int, b int)", "CREATE TABLE card (number text)", "CREATE TABLE memo (id int PRIMARY KEY)",
  "CREATE TABLE shipment (sale_id int)", "CREATE TABLE address (owner int)",
  "CREATE TABLE state (code text PRIMARY KEY, since timestamptz)", "CREATE TABLE tag (name text)",
  "INSERT INTO sale SELECT n, n / 2, NULL FROM generate_series(1, 5000) n",
  "INSERT INTO pair VALUES (1, 1), (1, 2)", "INSERT INTO card VALUES ('a'), ('b')",
  "INSERT INTO shipment VALUES (1), (2), (2)", "INSERT INTO address VALUES (1), (2)",
  "INSERT INTO state VALUES ('é', '2024-01-01 00:00Z'), ('Z', NULL), ('a', NULL)", "INSERT INTO tag VALUES ('x')",
}

describe("moonshard verify", function()
  local server, folder, rules, databases
  local function on(source, sql) return server:query(databases[source + 1], sql) end
  local function verify(...) return process.run { "build/moonshard", "verify", rules, ... } end
  local function assert_finds(name, lines)
    local outcome = verify("--table", name)
    local expected = ("%s: %s\n1 table, %d finding%s\n"):format(name, table.concat(lines, "\n" .. name .. ": "),
      #lines, lines[2] and "s" or "")
    assert.same({ expected, "", 1 }, { outcome.stdout, outcome.stderr, outcome.status })
  end

  before_each(function()
    server, folder = postgres.shared(), process.make_folder()
    databases = { server:fresh_database(), server:fresh_database() }
    rules = process.write_file(folder .. "/r.yaml", RULES:format(server:url(databases[1]), server:url(databases[2])))
    local engine = assert(moonshard.load(rules))
    for _, sql in ipairs(SETUP) do assert(engine:query(sql)) end
    engine:close()
  end)
  after_each(function() process.remove_folder(folder) end)

  it("passes what the engine wrote, whatever the servers' settings, and says what it cannot check", function()
    on(1, ("ALTER DATABASE %s SET timezone = 'Asia/Tokyo'"):format(databases[2]))
    local outcome = verify()
    assert.same({ 0, "" }, { outcome.status, outcome.stderr }, outcome.stdout)
    assert.matches("memo: note: a hint chooses its database", outcome.stdout)
    assert.matches("\n8 tables, 0 findings\n$", outcome.stdout)
  end)

  it("finds misplaced rows and duplicate keys", function()
    on(0, "INSERT INTO sale_0 VALUES (6001, 7, 1.0), (6002, NULL, NULL)")
    on(1, "INSERT INTO sale_0 VALUES (4, 1, 1.00)")
    assert_finds("sale", {
      "misplaced: (id, buyer)=(6001,7) is in ds_0.sale_0, but it belongs in ds_1.sale_1",
      "misplaced: (id, buyer)=(6002,) is in ds_0.sale_0, but its key is NULL",
      "duplicate: (id)=(4) has 2 rows, in ds_0.sale_0, ds_1.sale_0",
      "duplicate: (code)=(1) has 2 rows, in ds_0.sale_0, ds_1.sale_0",
    })
    assert.matches("sale: misplaced: and 1 more\n.*4 findings", verify("--limit", "1").stdout)
    on(0, "INSERT INTO pair VALUES (2, 3)")
    assert_finds("pair", { "misplaced: (a, b)=(2,3) is in ds_0.pair, but it belongs on ds_1" })
    local sealed = on(0, "SELECT sealed FROM card").rows[1][1]
    on(1, ("INSERT INTO card VALUES ('%s')"):format(sealed))
    assert_finds("card", { ("misplaced: (sealed)=(%s) is in ds_1.card, but it belongs on ds_0"):format(sealed) })
  end)

  it("finds children without a parent, or apart from it", function()
    on(0, "INSERT INTO shipment VALUES (2), (9999), (9999)")
    assert_finds("shipment", {
      "parted: (sale_id)=(2) has 1 row on ds_0, but its parent is on ds_1",
      "orphaned: (sale_id)=(9999) has 2 rows on ds_0, and no parent in sale",
    })
    on(0, "INSERT INTO address VALUES (3)")
    assert_finds("address", {
      "misplaced: (owner)=(3) is in ds_0.address, but it belongs on ds_1",
      "parted: (owner)=(3) has 1 row on ds_0, but its parent is on ds_1",
    })
  end)

  it("finds broadcast copies that differ", function()
    on(0, "DELETE FROM state WHERE code = 'Z'")
    on(1, "UPDATE state SET since = now() WHERE code = 'é'")
    assert_finds("state", {
      "diverged: (code)=(Z) is missing on ds_0", "diverged: (code)=(é) differs between ds_0 and ds_1",
    })
    on(0, "INSERT INTO tag VALUES ('x')")
    assert_finds("tag", { "diverged: (name)=(x) differs between ds_0 and ds_1" })
  end)

  it("reports what it cannot read, and goes on", function()
    on(1, "DROP TABLE sale_1")
    on(1, "ALTER TABLE pair DROP COLUMN b")
    local outcome = verify()
    assert.matches("sale: missing: there is no ds_1.sale_1\npair: unreadable: .*tag: ok\n", outcome.stdout)
    assert.matches('named "sael".*sale', verify("--table", "sael").stderr)
    assert.equal(2, verify("--limit", "few").status)
  end)

  it("draws a progress bar on a terminal", function()
    local line = "build/moonshard verify " .. rules
    local outcome = process.run { "env", "TERM=xterm", "script", "-qec", line, "/dev/null" }
    assert.matches("%[ +%]  0%% 0 rows  sale", outcome.stdout)
  end)
end)
