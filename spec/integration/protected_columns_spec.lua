local config = require "moonshard.config"
local errors = require "moonshard.util.errors"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local pty = require "spec.support.pty"
local registry = require "moonshard.registry"

local RULES = [[
dataSources:
  ds_0: {url: "@ds_0@"}
  ds_1: {url: "@ds_1@"}
plugins: [shift.lua]
rules:
- !SHARDING
  autoTables:
    acct: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: halves}}}
    sale: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: halves}}}
    member: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: halves}}}
    team: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: halves}}}
    seat: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: halves}}}
    badge: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: halves}}}
    person: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: halves}}}
  bindingTables: ['team, member, seat']
  shardingAlgorithms:
    halves: {type: MOD, props: {sharding-count: 2}}
- !ENCRYPT
  tables:
    acct:
      columns:
        @card@: {cipher: {name: card_c, encryptorName: sealed}, assistedQuery: {name: card_a, encryptorName: keyed}}
    @vault@:
      columns:
        short: {cipher: {name: short_c, encryptorName: sealed}}
        long: {cipher: {name: long_c, encryptorName: sealed}}
    own: {columns: {word: {cipher: {name: word_c, encryptorName: shifted}}}}
    login: {columns: {secret: {cipher: {name: secret_c, encryptorName: keyed}}}}
  encryptors:
    sealed: {type: AES_GCM, props: {key: "@key@"}}
    keyed: {type: HMAC, props: {key: "@lookup@"}}
    shifted: {type: shift, props: {by: @by@}}
- !MASK
  tables:
    person: {columns: {@mail@: {maskAlgorithm: local}, pin: {maskAlgorithm: local}}}
    member: {columns: {mail: {maskAlgorithm: local}}}
    badge: {columns: {id: {maskAlgorithm: local}}}
  maskAlgorithms:
    local: {type: MASK_BEFORE_SPECIAL_CHARS, props: {special-chars: "@", replace-char: "*"}}
]]

-- It decrypts any text without complaint, whatever its key.
local SHIFT = [[
local function shifter(by)
  return function(text) return (text:gsub("%d", function(digit) return (digit + by) % 10 end)) end
end
return { kind = "encryptor", name = "shift", new = function(props)
  return { encrypt = shifter(props.by), decrypt = shifter(-props.by) }
end }
]]

local OTHER_KEY = ("77"):rep(32)

describe("masked and encrypted columns", function()
  local server, folder, databases, usual, right, opened

  local function rules_file(changes)
    local text = RULES:gsub("@([%w_]+)@", setmetatable(changes or {}, { __index = usual }))
    return process.write_file(folder .. "/rules.yaml", text)
  end

  local function session_with(changes, user)
    local rules = config.load(rules_file(changes))
    for _, source in ipairs(user and rules.sources or {}) do source.user, source.password = user, user end
    local engine = require("moonshard.engine").new(rules, require "moonshard.standalone.host", {})
    opened[#opened + 1] = engine
    return engine:session()
  end

  local function run(session, ...)
    for _, sql in ipairs { ... } do assert(session:query(sql)) end
  end

  local function fails(session, sql, expected_state, pattern, ...)
    local _, message, sqlstate = session:query(sql, ...)
    assert.same(expected_state, sqlstate, message or sql)
    assert.matches(pattern, message)
  end

  local function on_each(sql)
    for _, database in ipairs(databases) do server:query(database, sql) end
  end

  local function check(changes)
    return process.run { "build/moonshard", "check", rules_file(changes), "--connect" }
  end

  lazy_setup(function()
    server, folder, opened = postgres.shared(), process.make_folder(), {}
    databases = { server:fresh_database(), server:fresh_database() }
    process.write_file(folder .. "/shift.lua", SHIFT)
    usual = {
      ds_0 = server:url(databases[1]), ds_1 = server:url(databases[2]), card = "card", mail = "mail", vault = "vault",
      key = ("0f"):rep(32), lookup = ("a1"):rep(32), by = "3",
    }
    right = session_with()
    run(right, "CREATE TABLE acct (id int, card text)", "CREATE TABLE sale (id int)", "CREATE TABLE own (word text)",
      "CREATE TABLE vault (id int, short varchar(4), long varchar(8))", "CREATE TABLE login (secret text)",
      "CREATE TABLE person (id int, mail text, pin int, age int NOT NULL, tag text, UNIQUE (id, mail))",
      "INSERT INTO person VALUES (1, 'SECRET@x.org', 98765, 30), (3, 'SECRET@x.org', 98765, 30)",
      "INSERT INTO sale VALUES (0), (1)", "CREATE TABLE badge (id int)",
      "CREATE TABLE team (id int PRIMARY KEY CHECK (id < 9))",
      "CREATE TABLE member (id int REFERENCES team ON DELETE CASCADE, mail text, note text, UNIQUE (id, mail))",
      "CREATE TABLE seat (id int, mail text, FOREIGN KEY (id, mail) REFERENCES member (id, mail))")
  end)

  lazy_teardown(function()
    for _, engine in ipairs(opened) do engine:close() end
    process.remove_folder(folder)
  end)

  describe("with a wrong key", function()
    local WRONG = "another key or encryptor"

    it("are refused from the moment that their table is made, whatever the encryptor", function()
      local wrong = session_with { key = OTHER_KEY, by = "4" }
      fails(wrong, "INSERT INTO acct VALUES (1, '4000')", "0A000", "acct.card .*" .. WRONG)
      fails(wrong, "SELECT id FROM acct", "0A000", WRONG)
      fails(wrong, "INSERT INTO own VALUES ('1')", "0A000", WRONG)
      wrong = session_with { lookup = OTHER_KEY }
      fails(wrong, "SELECT id FROM acct WHERE card = '4000'", "0A000", WRONG .. ".*card_a")
      fails(wrong, "INSERT INTO login VALUES ('x')", "0A000", WRONG)
      run(wrong, "SELECT * FROM sale")
      run(session_with(), "INSERT INTO acct VALUES (0, '4000')", "INSERT INTO own VALUES ('1')",
        "INSERT INTO login VALUES ('x')")
    end)

    it("are refused at once when another process makes their table anew", function()
      local old, new, insert = session_with(), session_with { by = "4" }, "INSERT INTO own VALUES ('1')"
      for _ = 1, 8 do run(old, insert) end
      run(new, "DROP TABLE own", "CREATE TABLE own (word text)")
      fails(old, insert, "0A000", WRONG)
      run(right, "DROP TABLE own", "CREATE TABLE own (word text)")
      run(old, insert)
    end)

    it("fail `check --connect`", function()
      local passed, failed = check(), check { key = OTHER_KEY }
      assert.same(0, passed.status, passed.stderr)
      assert.same(1, failed.status)
      assert.matches("error: acct.card .*" .. WRONG, failed.stderr)
    end)

    it("go by any source's rows where nothing is recorded, and are recorded then", function()
      on_each "DROP TABLE moonshard.key_check_v1"
      fails(session_with { key = OTHER_KEY }, "INSERT INTO acct VALUES (1, '4001')", "0A000", "1 of 1 sampled rows")
      fails(session_with { lookup = OTHER_KEY }, "INSERT INTO acct VALUES (1, '4001')", "0A000", "card_a: 1 of 1")
      run(session_with(), "DELETE FROM acct")
      fails(session_with { key = OTHER_KEY }, "INSERT INTO acct VALUES (1, '4001')", "0A000", "DELETE FROM moonshard")
      run(right, "INSERT INTO acct VALUES (0, '4000')")
    end)

    it("go by the rows for a role that may only read them", function()
      server:query("postgres", "CREATE ROLE card_reader LOGIN PASSWORD 'card_reader'")
      on_each "GRANT SELECT ON ALL TABLES IN SCHEMA public TO card_reader"
      assert.same({ { card = "4000" } }, assert(session_with({}, "card_reader"):query "SELECT card FROM acct"))
      fails(session_with({ key = OTHER_KEY }, "card_reader"), "SELECT id FROM acct", "0A000", WRONG)
    end)

    it("take another key when the table is made anew, even in a transaction", function()
      local other = session_with { by = "5" }
      run(other, "BEGIN", "DROP TABLE own", "CREATE TABLE own (word text)", "INSERT INTO own VALUES ('2')", "COMMIT")
      assert.same("2", assert(other:query "SELECT word FROM own")[1].word)
      fails(session_with(), "INSERT INTO own VALUES ('3')", "0A000", WRONG)
      run(right, "DROP TABLE own", "CREATE TABLE own (word text)")
    end)
  end)

  it("notice that another process has made the table anew with another key", function()
    local old, new = session_with(), session_with { by = "6" }
    run(old, "INSERT INTO own VALUES ('1')")
    run(new, "DROP TABLE own", "CREATE TABLE own (word text)")
    require("moonshard.standalone.host").sleep(1.05)
    fails(old, "INSERT INTO own VALUES ('1')", "0A000", "another key")
    run(right, "DROP TABLE own", "CREATE TABLE own (word text)")
  end)

  describe("that are misspelt in the rules", function()
    it("refuse a write that would be in clear", function()
      local session = session_with { card = "crad", vault = "vualt" }
      run(session, "BEGIN", "DROP TABLE acct", "CREATE TABLE acct (id int, card text)")
      fails(session, "INSERT INTO acct VALUES (0, '4000')", "0A000", '"crad".*did you mean "card"')
      run(session, "ROLLBACK", "BEGIN", "DROP TABLE vault", "CREATE TABLE vault (short text)")
      fails(session, "INSERT INTO vault VALUES ('4000')", "0A000", '"vualt".*did you mean "vault"')
      run(session, "ROLLBACK")
    end)

    it("refuse a read that would be unmasked, and fail `check --connect`", function()
      local session = session_with { mail = "mial" }
      fails(session, "SELECT mail FROM person", "0A000", '"mial".*did you mean "mail"')
      fails(session, "DELETE FROM person RETURNING mail", "0A000", '"mial"')
      local failed = check { mail = "mial", vault = "vualt" }
      assert.same(1, failed.status)
      assert.matches('"vualt", which does not exist.*"mial", which person does not have', failed.stderr)
    end)
  end)

  it("are not shown by statistics, by old and new, or under a physical name", function()
    for _, sql in ipairs {
      "SELECT * FROM pg_stats", "SELECT to_json(s) FROM pg_catalog.pg_stats s",
      "SELECT stavalues1::text FROM pg_statistic", "SELECT most_common_vals FROM pg_stats_ext",
      "CREATE VIEW samples AS SELECT attname FROM pg_stats",
      "UPDATE person SET age = 1 RETURNING old.*", "UPDATE acct SET id = id RETURNING (SELECT to_jsonb(new))",
      "DELETE FROM acct RETURNING old.card_c",
      "/* SHARDINGSPHERE_HINT: DATA_SOURCE_NAME=ds_0 */ SELECT * FROM person_0",
      "/* SHARDINGSPHERE_HINT: DATA_SOURCE_NAME=ds_0 */ SELECT * FROM public.acct_0",
    } do
      fails(right, sql, "0A000", "mask")
    end
    run(right, "SELECT attname, n_distinct FROM pg_stats")
  end)

  it("are not shown through a partition or a parent", function()
    local session = session_with()
    run(session, "BEGIN", "DROP TABLE login", "CREATE TABLE login (n int, secret text) PARTITION BY LIST (n)",
      "CREATE TABLE login_rest PARTITION OF login DEFAULT", "INSERT INTO login VALUES (1, 'x')")
    fails(session, "SELECT * FROM login_rest", "0A000", "shares rows with login")
    run(session, "ROLLBACK")
    server:query(databases[1], "CREATE TABLE contact (mail text)")
    server:query(databases[1], "ALTER TABLE person_0 INHERIT contact")
    fails(session, "SELECT mail FROM contact", "0A000", "shares rows with person")
    server:query(databases[1], "ALTER TABLE person_0 NO INHERIT contact")
  end)

  it("are not shown by errors, which keep their SQLSTATE", function()
    run(right, "CREATE FUNCTION object() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'no %', OLD.mail; END $$",
      "CREATE CONSTRAINT TRIGGER t AFTER DELETE ON person INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION object()")
    local function failure_of(sql, streams)
      local ok, failure = pcall(function() for _ in right:cursor(sql, streams).next do end end)
      assert(not ok and errors.is(failure), sql)
      assert.not_matches("SECRET", ("%s %s %s"):format(failure.message, failure.detail, failure.hint))
      assert.not_matches("98765", ("%s %s"):format(failure.message, failure.detail))
      return failure
    end
    for sql, sqlstate in pairs {
      ["UPDATE person SET age = NULL"] = "23502",
      ["SELECT id FROM person WHERE mail::int = 1"] = "22P02",
      ["SELECT id FROM person WHERE make_date(1, pin, 1) IS NULL"] = "22008",
      ["SELECT id FROM person WHERE ('a ' || mail)::regtype IS NULL"] = "42601",
      ["SELECT id FROM person WHERE ('\"' || mail)::int = 1"] = "22P02",
      ["SELECT id FROM person WHERE ('person\" ' || mail)::int = 1"] = "22P02",
      ["SELECT id FROM person WHERE current_setting('person\" ' || mail) = ''"] = "42704",
      ["SELECT id FROM person WHERE current_setting(mail) = ''"] = "42704",
      ["ALTER TABLE person ALTER mail TYPE int USING mail::int"] = "22P02",
      ["DELETE FROM person"] = "P0001",
    } do
      assert.same(sqlstate, failure_of(sql).sqlstate, sql)
    end
    failure_of("SELECT id FROM person WHERE mail::int = 1", true)
    run(right, "BEGIN", "DELETE FROM person")
    assert.same("P0001", failure_of("COMMIT").sqlstate)
    for _ = 1, 3 do
      fails(right.owner, "SELECT age FROM person WHERE id = 1 AND mail::int = 1", "22P02", "integer: %[hidden[^@]*$")
    end
    fails(right, "UPDATE person SET age = NULL", "23502", '^null value in column "age"')
    fails(right, "ALTER TABLE person DROP nope", "42703", '^column "nope" of relation "person" does not exist$')
    fails(right, "SELECT ('x' || id)::int FROM sale WHERE id = 1", "22P02", '"x1"')
  end)

  it("are not shown or copied when a cascade reaches their table", function()
    local function define(body)
      run(right, ("CREATE OR REPLACE FUNCTION leave() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN %s; END $$")
        :format(body))
    end
    define "RAISE 'no %', OLD.mail"
    run(right, "INSERT INTO team VALUES (0), (1)", "INSERT INTO member VALUES (0, 'SECRET@x.org'), (1, 'SECRET@x.org')",
      "INSERT INTO seat VALUES (0, 'SECRET@x.org')",
      "CREATE TRIGGER leave AFTER DELETE ON member FOR EACH ROW EXECUTE FUNCTION leave()")
    local _, failure = pcall(right.cursor, right, "DELETE FROM team WHERE id = 0")
    assert.same("23503", failure.sqlstate)
    assert.matches("^%[hidden", failure.detail)
    fails(right, "DELETE FROM team WHERE id = 1", "P0001", "^%[hidden")
    _, failure = pcall(right.cursor, right, "INSERT INTO team VALUES (10)")
    assert.same("Failing row contains (10).", failure.detail)
    define "PERFORM OLD.mail::int"
    fails(right.owner, "DELETE FROM team WHERE id = 1", "22P02", "integer: %[hidden[^@]*$")
    define "NEW.note := OLD.mail"
    fails(right, "DELETE FROM team", "0A000", 'trigger "leave" on "member".* may copy the masked column "mail"')
  end)

  it("are not given to a function that catches the errors of a cascade", function()
    local function define(handler)
      run(right, ("CREATE OR REPLACE FUNCTION wipe() RETURNS text LANGUAGE plpgsql AS $$ DECLARE said text; BEGIN "
        .. "DELETE FROM club; RETURN ''; EXCEPTION WHEN others THEN %s; RETURN said; END $$"):format(handler))
    end
    run(right, "CREATE TABLE club (id int PRIMARY KEY)", "INSERT INTO club VALUES (1)", "BEGIN",
      "ALTER TABLE vault ADD club int DEFAULT 1 NOT NULL REFERENCES club ON DELETE SET NULL",
      "INSERT INTO vault (id, short) VALUES (9, 'a')")
    finally(function() run(right, "ROLLBACK") end)
    define "said := SQLSTATE"
    assert.same({ { wipe = "23502" } }, right:query "SELECT wipe()")
    define "GET STACKED DIAGNOSTICS said = PG_EXCEPTION_DETAIL"
    fails(right, "SELECT wipe()", "0A000", 'reads the errors of a write to "club".* values of "vault"')
  end)

  it("are not shown by the engine's own refusals", function()
    run(right, "CREATE FUNCTION odd() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.id := 98765; RETURN NEW; END'",
      "CREATE TRIGGER odd BEFORE INSERT ON badge FOR EACH ROW EXECUTE FUNCTION odd()")
    local _, message = right:query "INSERT INTO badge VALUES (2) ON CONFLICT DO NOTHING"
    assert.matches("badge.id to %[hidden", message)
  end)

  it("stay out of the history file", function()
    local history = folder .. "/history"
    local shell = pty.start { "LC_ALL=C", "MOONSHARD_HISTORY=" .. history, "build/moonshard", "shell", rules_file() }
    finally(function() shell:close() end)
    shell:expect "moonshard=> "
    for _, line in ipairs { "SELECT 6 * 7;", "SELECT id FROM Acct WHERE card = '4111';" } do
      shell:type(line .. "\r"):expect "\nmoonshard=> "
    end
    assert.matches("7;", process.read_file(history))
    assert.not_matches("4111", process.read_file(history))
  end)

  it("are hidden whole by a mask whose marker is absent", function()
    for _, name in ipairs { "MASK_BEFORE_SPECIAL_CHARS", "MASK_AFTER_SPECIAL_CHARS" } do
      local props = { ["special-chars"] = "@", ["replace-char"] = "*" }
      local mask = registry.instantiate(registry.find("mask", name), props)
      assert.same("***", mask.mask "zoë")
    end
  end)

  it("keep the length of varchar(n)", function()
    local session, TOO_LONG = session_with(), "too long for type character varying%(4%)"
    run(session, "INSERT INTO vault VALUES (1, 'éééé', '12345678'), (2, 'ab     ', NULL)")
    fails(session, "INSERT INTO vault VALUES (3, 'ok'), (4, '12345')", "22001", TOO_LONG)
    fails(session, "INSERT INTO vault (short) SELECT 12345", "22001", TOO_LONG)
    fails(session, "UPDATE vault SET long = $1, short = COALESCE($1, short)", "22001", TOO_LONG, "12345")
    fails(session, "UPDATE vault SET short = CASE WHEN id = 9 THEN '12345' END", "0A000", "too long")
    fails(session, "UPDATE vault SET short = long", "0A000", "may be longer")
    fails(session, "INSERT INTO vault SELECT * FROM (SELECT id, long FROM vault) q", "0A000", "may be longer")
    run(session, "UPDATE vault SET long = short", "INSERT INTO vault SELECT * FROM vault WHERE id = 0")
    local stored = assert(session:raw "SELECT short, long FROM vault ORDER BY id")
    assert.same({ { "éééé", "éééé" }, { "ab  ", "ab  " } }, stored.rows)
  end)

  describe("aside, a physical name", function()
    it("is refused without a source hint", function()
      for _, sql in ipairs {
        "SELECT * FROM sale_0", "INSERT INTO sale_0 VALUES (1)", "SELECT * FROM sale JOIN public.sale_1 USING (id)",
        "TRUNCATE sale_0", "DROP TABLE sale_1", "ALTER TABLE sale_0 ADD n int", "CREATE VIEW v AS TABLE sale_0",
      } do
        fails(right, sql, "0A000", "physical table of sale")
      end
    end)

    it("is read and written on the hinted source, and the session's hint wins", function()
      local session, comment = session_with(), "/* SHARDINGSPHERE_HINT: DATA_SOURCE_NAME=ds_0 */ "
      assert.same({ { id = 0 } }, assert(session:query(comment .. "SELECT * FROM sale_0")))
      session:hint { source = "ds_1" }
      run(session, "INSERT INTO sale_1 VALUES (3)", "DELETE FROM sale_1 WHERE id = 1")
      assert.same({ { id = 3 } }, assert(session:query "SELECT * FROM sale_1"))
      assert.same({ { id = 3 } }, assert(session:query(comment .. "SELECT * FROM sale")))
      session:hint(nil)
      fails(session, "SELECT * FROM sale_1", "0A000", "physical table")
    end)
  end)
end)
