-- COPY and INSERT ... SELECT whose rows must reach each node in one statement, though they are too many to hold.
local pg_copy = require "moonshard.pg.copy"
local world = require "spec.support.world"

local RULES = [[
dataSources: {ds_0: {url: "postgresql://localhost/a"}, ds_1: {url: "postgresql://localhost/b"}}
rules:
- !SHARDING
  shardingAlgorithms: {four: {type: MOD, props: {sharding-count: 4}}}
  keyGenerators: {flake: {type: SNOWFLAKE}}
  autoTables:
    total: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: four}}}
    member: {shardingStrategy: {standard: {shardingColumn: team, shardingAlgorithmName: four}}}
    reply: {shardingStrategy: {standard: {shardingColumn: post, shardingAlgorithmName: four}}}
    visit:
      shardingStrategy: {standard: {shardingColumn: page, shardingAlgorithmName: four}}
      keyGenerateStrategy: {column: id, keyGeneratorName: flake}
- !BROADCAST
  tables: [branch, stamped, rate]
- !ENCRYPT
  encryptors: {aes: {type: AES, props: {aes-key-value: a-long-enough-secret, digest-algorithm-name: SHA-1}}}
  tables: {folder: {columns: {note: {cipher: {name: note_cipher, encryptorName: aes}}}}}
]]
local SETUP = {
  "CREATE TABLE total (id int PRIMARY KEY, n int, note varchar(9))",
  "CREATE TABLE member (id int PRIMARY KEY, team int, email text UNIQUE)",
  "CREATE TABLE reply (post int, id int, parent int, day date, serial bigserial, PRIMARY KEY (post, id), "
    .. "FOREIGN KEY (post, parent) REFERENCES reply)",
  "CREATE TABLE visit (id bigint, page int PRIMARY KEY, n int)",
  "CREATE TABLE branch (id int PRIMARY KEY, parent int REFERENCES branch, note text)",
  "CREATE TABLE folder (id int PRIMARY KEY, parent int REFERENCES folder, note text)",
  "CREATE TABLE rate (id int PRIMARY KEY, n int)",
  "CREATE TABLE stamped (id int PRIMARY KEY, at timestamptz)",
  "CREATE FUNCTION note_rows() RETURNS trigger LANGUAGE plpgsql AS "
    .. "$$BEGIN ASSERT (SELECT count(*) FROM added) IN (900, 2000); RAISE NOTICE 'fired'; RETURN NULL; END$$",
  "CREATE TRIGGER counted AFTER INSERT ON branch REFERENCING NEW TABLE AS added EXECUTE FUNCTION note_rows()",
  "CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.at := clock_timestamp(); RETURN NEW; END'",
  "CREATE TRIGGER stamp BEFORE INSERT OR UPDATE ON stamped FOR EACH ROW EXECUTE FUNCTION stamp()",
}
local SERIES = " FROM generate_series(1, 900) n "

describe("staged rows", function()
  local w
  local notices = 0
  lazy_setup(function()
    w = world.new { rules = RULES, setup = SETUP,
      engine = { on_notice = function() notices = notices + 1 end } }
    local limits = w.session.generation.rules.limits
    limits.held_rows, limits.held_bytes = 100, 20000
  end)
  lazy_teardown(function() w:close() end)

  local function state_of(sql, params) return select(3, w:same(sql, params)) end

  local function assert_same_rows(name)
    assert.is_true(w:same("SELECT * FROM " .. name).count > 0)
    for _, source in ipairs { "ds_0", "ds_1" } do
      assert.same({}, w:on(source, "SELECT relname FROM pg_class WHERE relname ~ '^moonshard_rows'").rows)
    end
  end

  local function copy(sql, row, last_row)
    local lines = {}
    for n = 1, 2000 do lines[n] = row(n) .. "\n" end
    local data, pool = table.concat(lines) .. (last_row or ""), w.reference_pools:of "reference"
    local connection = pool:acquire()
    local ok, expected = pcall(function()
      local going = pg_copy.from_stdin(connection, sql)
      going:send(data)
      return going:finish()
    end)
    pool:release(connection)
    local answer, message, sqlstate = w.session:copy_from(sql, data:gmatch ".+")
    assert.same(ok and { affected_rows = expected } or expected.sqlstate, answer or sqlstate, message)
    return message
  end

  it("are upserted, and may hit a row only once", function()
    local upsert = "INSERT INTO total AS t SELECT %s, n" .. SERIES
      .. "ON CONFLICT (id) DO UPDATE SET n = t.n + excluded.n, note = $1 WHERE t.id %% 3 > 0"
    assert.equal(900, w:same(upsert:format "2 * n", { "a" }).count)
    assert.equal(750, w:same(upsert:format "n", { "b" }).count)
    assert.equal("21000", state_of(upsert:format "n % 899 + 2001", { "c" }))
    assert.equal("22001", state_of(upsert:format "n", { "far too long" }))
    w:same "BEGIN"
    w:same "INSERT INTO total VALUES (5000, 1)"
    w:same("INSERT INTO total SELECT n + 4500" .. SERIES
      .. "ON CONFLICT (id) DO UPDATE SET n = (SELECT count(*) FROM total);")
    w:same "COMMIT"
    assert_same_rows "total"
  end)

  it("meet their keys on other nodes, and move there", function()
    local upsert = "INSERT INTO member SELECT %s" .. SERIES .. "ON CONFLICT (id) DO UPDATE SET team = excluded.team"
    assert.equal(900, w:same(upsert:format "2 * n, n, 'a' || n").count)
    assert.equal(900, w:same(upsert:format "n, n + 1, 'b' || n").count)
    assert.equal("21000", state_of(upsert:format "n % 899 + 3000, n, 'c' || n"))
    assert.equal("21000", state_of(upsert:format "n % 899, n, 'c' || n"))
    assert.equal("23505", state_of(upsert:format "n + 3000, n, 'c' || n % 899"))
    assert_same_rows "member"
    assert.equal(1, w:same("SELECT * FROM member WHERE team = 3 AND id = 2").count)
  end)

  it("fail with 40001 if a rival stores a key on another node meanwhile", function()
    local dispatcher = w.session.dispatcher
    finally(function() dispatcher.run = nil end)
    function dispatcher.run(self, units, ...)
      if units[1] and units[1].sql:find "^CREATE UNLOGGED TABLE .*moonshard_rows" then
        dispatcher.run = nil
        assert(w.engine:query "INSERT INTO member VALUES (7001, 2, 'rival')")
      end
      return getmetatable(self).__index.run(self, units, ...)
    end
    assert.equal("40001", select(3, w.session:query("INSERT INTO member SELECT n + 7000, 1, 'd' || n" .. SERIES
      .. "ON CONFLICT (id) DO UPDATE SET email = excluded.email")))
  end)

  it("report the generated keys that were stored", function()
    local upsert = "INSERT INTO visit (page, n) SELECT %s, 1" .. SERIES .. "ON CONFLICT (page) DO UPDATE SET n = 2"
    assert.equal(900, #assert(w.session:query(upsert:format "n")).generated_keys)
    assert.equal(5, #assert(w.session:query(upsert:format "n + 5")).generated_keys)
    assert.equal(905, w.session:query("SELECT count(id) AS n FROM visit")[1].n)
  end)

  it("may refer to later ones", function()
    assert.equal("23503", state_of("INSERT INTO reply (post, id, parent, serial) SELECT n % 9, n, 901, 0" .. SERIES))
    w:same("INSERT INTO reply (post, id, parent) SELECT n % 9, n, 891 + (n - 1) % 9 + 1" .. SERIES)
    local function row(n) return ("%d\t%d\t%d\t\\N\t0"):format(10 + n % 4, n, 1997 + (n - 1) % 4) end
    assert.matches("line 2001, column day", copy("COPY reply FROM STDIN", row, "10\t0\t4\tsoon\t0\n"))
    copy("COPY reply FROM STDIN", row, "10\t0\t-1\t\\N\t0\n")
    assert.is_nil(copy("COPY reply FROM STDIN", row, "+010\t0\t4\t\\N\t0\n"))
    assert.is_nil(copy("COPY reply (post, id, parent) FROM STDIN", function(n) return ("20\t%d\t2000"):format(n) end))
    assert_same_rows "reply"
  end)

  it("move together with the rows that they refer to, which are checked in a later batch", function()
    local upsert = "INSERT INTO reply AS values (post, id, parent, serial) SELECT 40, n, 10001, 0 "
      .. "FROM generate_series(1, 10001) n ON CONFLICT (post, id) DO UPDATE SET post = 41"
    w:same "CREATE INDEX ON reply (post, parent)"
    for _ = 1, 2 do w:same(upsert) end
    assert.equal("10001", w:same("SELECT count(*) FROM reply WHERE post = 41").rows[1][1])
  end)

  it("need no table lock to move both ways between two nodes", function()
    local upsert = "INSERT INTO member SELECT n, %s FROM generate_series(20001, 30002) n "
      .. "ON CONFLICT (id) DO UPDATE SET team = excluded.team"
    assert(w.session:query(upsert:format "n % 2"))
    assert(w.session:query "BEGIN")
    finally(function() w.session:query "ROLLBACK" end)
    assert(w.session:query(upsert:format "CASE WHEN n IN (20001, 30002) THEN 1 - n % 2 ELSE n % 2 END"))
    local locks = "SELECT FROM pg_locks WHERE relation::regclass::text ~ '^member_' AND mode = 'ExclusiveLock'"
    for _, source in ipairs { "ds_0", "ds_1" } do assert.same({}, w:on(source, locks).rows) end
  end)

  it("fire a statement trigger once, and are encrypted", function()
    w:same("INSERT INTO branch SELECT -n, -900" .. SERIES)
    for _, name in ipairs { "branch", "folder" } do
      local sql, row = ("COPY %s FROM STDIN"):format(name), function(n) return ("%d\t2000\t'%d"):format(n, n) end
      assert.matches("line 2001", copy(sql, row, "x\t1\t\n"))
      assert.is_nil(copy(sql, row))
      assert_same_rows(name)
    end
    assert.equal(2, notices)
    assert.not_equal("'1", w:on("ds_0", "SELECT note_cipher FROM folder WHERE id = 1").rows[1][1])
  end)

  it("leave the copies of a broadcast table equal", function()
    w:same("INSERT INTO stamped SELECT n" .. SERIES .. "ON CONFLICT (id) DO UPDATE SET at = NULL")
    local all = "SELECT * FROM stamped ORDER BY id"
    assert.same(w:on("ds_0", all).rows, w:on("ds_1", all).rows)
  end)

  it("lock a broadcast table only once its copies have differed", function()
    local upsert = "INSERT INTO rate SELECT n, 1" .. SERIES .. "ON CONFLICT (id) DO UPDATE SET n = rate.n + 1"
    local rival = w.engine:session()
    finally(function() rival:close() end)
    assert(rival:query "BEGIN; INSERT INTO rate VALUES (0, 0)")
    assert(w.session:query("BEGIN; SET LOCAL lock_timeout = '2s'; " .. upsert .. "; COMMIT"))
    assert(rival:query "ROLLBACK")
    -- A rival's commit has reached one copy, and reaches the other as the table is locked.
    local bump, dispatcher = "UPDATE rate SET n = 5 WHERE id = 700", w.session.dispatcher
    w:on("ds_0", bump)
    function dispatcher.run(self, units, ...)
      if units[1] and units[1].sql:find "has_table_privilege%(%$1, 'UPDATE" then
        dispatcher.run = nil
        w:on("ds_1", bump)
      end
      return getmetatable(self).__index.run(self, units, ...)
    end
    assert.equal(900, assert(w.session:query(upsert)).affected_rows)
    for _, source in ipairs { "ds_0", "ds_1" } do
      assert.same({ { "1804" } }, w:on(source, "SELECT sum(n) FROM rate").rows)
    end
  end)

  it("are held in memory for RETURNING", function()
    local upsert = "INSERT INTO total SELECT n" .. SERIES .. "ON CONFLICT (id) DO UPDATE SET n = 0 RETURNING id"
    assert.equal("54000", select(3, w.session:query(upsert)))
  end)
end)
