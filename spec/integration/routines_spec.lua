-- Triggers, functions, views and policies, which run inside a data source and see only what is there.
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "jdbc:postgresql://localhost/ds_0"}
  ds_1: {url: "jdbc:postgresql://localhost/ds_1"}
localFunctions: [public.log_here]
rules:
- !SHARDING
  autoTables:
    account:
      actualDataSources: ds_0, ds_1
      shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_mod}}
  shardingAlgorithms:
    by_mod: {type: MOD, props: {sharding-count: 2}}
- !BROADCAST
  tables: [tariff]
- !SINGLE
  tables: [ds_1.public.far]
- !MASK
  tables:
    person: {columns: {phone: {maskAlgorithm: md5}}}
  maskAlgorithms:
    md5: {type: MD5}
]]

local SETUP = {
  "CREATE TABLE account (id int PRIMARY KEY, n int, touched timestamptz)",
  "CREATE TABLE tariff (id int PRIMARY KEY, name text, touched timestamptz)",
  "CREATE TABLE near (n int PRIMARY KEY)", "CREATE TABLE far (n int)", "CREATE TABLE person (phone text)",
  "CREATE SEQUENCE counter", "INSERT INTO account VALUES (1, 1), (2, 2)", "INSERT INTO tariff VALUES (1, 'a')",
  "INSERT INTO near VALUES (3)", "INSERT INTO far VALUES (4)",
  "CREATE FUNCTION total() RETURNS bigint LANGUAGE plpgsql STABLE AS "
    .. "'BEGIN RETURN (SELECT count(*) FROM account); END'",
}

describe("code in the database", function()
  local w

  local function same(lines)
    for sql in lines:gmatch "%S[^\n]*" do assert(w:same(sql)) end
  end

  local function refused(sql, reason)
    assert(w.session:raw "SAVEPOINT s")
    local _, message, sqlstate = w.session:raw(sql)
    assert.same("0A000", sqlstate, message or sql)
    assert.matches(reason, message, 1, true)
    assert(w.session:raw "ROLLBACK TO s")
  end

  local function run(sql)
    return assert(w.session:raw(sql))
  end

  local function plpgsql(name, returns, body)
    return ("CREATE OR REPLACE FUNCTION %s() RETURNS %s LANGUAGE plpgsql AS $$ BEGIN %s END $$"):format(name, returns,
      body)
  end

  local function trigger(when, body)
    return plpgsql("fire", "trigger", body) .. "\nCREATE TRIGGER g " .. when .. " FOR EACH ROW EXECUTE FUNCTION fire()"
  end

  local function on_both(sql)
    for i, source in ipairs { "ds_0", "ds_1" } do w:on(source, (sql:gsub("#", i - 1))) end
  end

  setup(function() w = world.new { rules = RULES, setup = SETUP } end)
  teardown(function() w:close() end)

  describe("in a transaction", function()
    local reference

    -- The reference is a pool, on which a transaction would not last.
    setup(function()
      local server = w.server
      reference = require("moonshard.pg.connection").open(server:source("reference", w.reference_database),
        require "moonshard.standalone.host")
      function w.reference(_, sql)
        reference:queue(sql)
        reference:flush()
        local reply, failure = reference:read()
        assert.is_nil(reference:finish() or failure)
        return require("moonshard.pg.result").raw(require("moonshard.pg.cursor").buffered(reply))
      end
    end)
    teardown(function()
      reference:close()
      w.reference = nil
    end)
    before_each(function() same "BEGIN" end)
    after_each(function() same "ROLLBACK" end)

    it("runs plain triggers", function()
      same(trigger("BEFORE INSERT OR UPDATE ON account", "IF NEW.n < 0 THEN RAISE 'no %', NEW.n; END IF; "
        .. "NEW.touched := now(); NEW.n := NEW.n + (SELECT count(*) FROM tariff); RETURN NEW;"))
      same [[
        INSERT INTO account VALUES (3, 1), (4, 1) RETURNING id, n
        INSERT INTO account SELECT id + 10, n FROM account
        UPDATE account SET n = 7 WHERE id = 1
        UPDATE account SET n = n + 1 RETURNING id, n
        INSERT INTO account VALUES (1, 1), (6, 1) ON CONFLICT (id) DO UPDATE SET n = 0
        WITH u AS (UPDATE account SET n = 2 WHERE id = 2 RETURNING n) SELECT * FROM u
        SELECT id, n, touched IS NULL FROM account
      ]]
    end)

    it("refuses a trigger that copies a masked value, and runs one that only tests or tidies it", function()
      same "ALTER TABLE person ADD tag text\nCREATE TABLE audit (entry text)"
      same(trigger("BEFORE INSERT ON person", "IF NEW.phone = '' THEN RAISE 'empty'; END IF; "
        .. "NEW.phone := trim(NEW.phone); INSERT INTO audit VALUES (NEW.tag); RETURN NEW;"))
      run "INSERT INTO person VALUES ('123', 'a')"
      assert.same({ { "a" } }, run("TABLE audit").rows)
      for _, body in ipairs {
        "INSERT INTO audit VALUES (to_jsonb(NEW));", 'NEW.tag := lower(NEW."phone");',
        "DECLARE p text := NEW.phone; BEGIN INSERT INTO audit VALUES (p); END;",
      } do
        run(plpgsql("fire", "trigger", body .. " RETURN NEW;"))
        refused("INSERT INTO person VALUES ('123')", 'may copy the masked column "phone"')
      end
    end)

    it("refuses an operator or a cast whose function uses a sharded table", function()
      run "CREATE FUNCTION one(date) RETURNS bigint LANGUAGE plpgsql AS 'BEGIN RETURN 1; END'"
      run "CREATE OPERATOR + (rightarg = date, function = one)"
      run "CREATE FUNCTION tally(date) RETURNS bigint LANGUAGE plpgsql AS 'BEGIN RETURN total(); END'"
      refused("CREATE OPERATOR - (rightarg = date, function = tally)", 'uses the sharded table "account"')
      refused("CREATE CAST (date AS bigint) WITH FUNCTION tally(date) AS IMPLICIT", 'uses the sharded table "account"')
    end)

    it("lifts no mask for a local function", function()
      run(plpgsql("log_here", "text", "RETURN (SELECT max(phone) FROM person);"))
      refused("SELECT log_here()", "without their encryption or masks")
      run(plpgsql("log_here", "text", "RETURN (SELECT max(histogram_bounds::text) FROM pg_stats);"))
      refused("SELECT log_here()", "uses pg_stats")
    end)

    it("shows no other statement's text, which may hold a masked value", function()
      for _, sql in ipairs {
        "SELECT query FROM pg_stat_activity", "SELECT to_json(a) FROM pg_stat_activity a", "TABLE pg_cursors",
        "SELECT statement FROM pg_prepared_statements", "SELECT * FROM pg_stat_get_activity(NULL)",
        "SELECT pg_stat_get_backend_activity(1)",
      } do
        refused(sql, "masked")
      end
      run "SELECT pid, state, wait_event FROM pg_stat_activity"
    end)

    it("checks the key that a BEFORE trigger stores", function()
      same(trigger("BEFORE INSERT OR UPDATE ON account", "NEW.id := NEW.id + NEW.n; RETURN NEW;"))
      same "INSERT INTO account VALUES (10, 2)\nSELECT n FROM account WHERE id = 12"
      same "INSERT INTO account VALUES (20, 1)\nSELECT n FROM account WHERE id = 21"
      same "INSERT INTO account VALUES (30, 1), (40, 2), (51, 3), (61, 2) RETURNING *"
      same "INSERT INTO account SELECT 70 + 10 * g, g FROM generate_series(1, 3) g"
      same "SELECT n FROM account WHERE id IN (31, 42, 54, 63, 81, 92, 103)"
      refused("INSERT INTO account VALUES (22, 1) ON CONFLICT DO NOTHING", "to 23 would leave a row on the wrong node")
      refused("UPDATE account SET n = 3 WHERE id = 2", "would fire the INSERT trigger")
      same "WITH i AS (INSERT INTO account VALUES (24, 1) RETURNING id) SELECT * FROM i"
      same "SELECT id FROM account"
    end)

    it("keeps the order of RETURNING when a trigger skips a row", function()
      same(trigger("BEFORE INSERT ON account", "IF NEW.n < 0 THEN RETURN NULL; END IF; RETURN NEW;"))
      local answer = run "INSERT INTO account VALUES (3, -1), (4, 1), (5, 2), (6, 3), (7, -1) RETURNING id"
      assert.same({ { "4" }, { "5" }, { "6" } }, answer.rows)
    end)

    it("keeps the copies of a broadcast table equal", function()
      same(trigger("BEFORE UPDATE ON tariff", "NEW.name := upper(NEW.name); RETURN NEW;"))
      same "UPDATE tariff SET name = 'b' RETURNING name"
      run(plpgsql("fire", "trigger", "NEW.touched := clock_timestamp(); RETURN NEW;"))
      run "UPDATE tariff SET name = 'c'"
      assert.same({ { "1" } }, run("SELECT count(DISTINCT tariff.touched) FROM account, tariff").rows)
      -- Two servers can read their clocks in the same microsecond, but their process ids differ.
      run "CREATE FUNCTION moment() RETURNS timestamptz LANGUAGE sql STABLE AS 'SELECT to_timestamp(pg_backend_pid())'"
      run "DROP TRIGGER g ON tariff"
      refused("UPDATE tariff SET touched = moment()", "would get different values")
    end)

    it("runs a function or a block where its single tables are", function()
      same [[
        CREATE FUNCTION near_n() RETURNS int LANGUAGE sql STABLE AS 'WITH account AS (TABLE near) TABLE account'
        CREATE FUNCTION far_n() RETURNS int LANGUAGE sql STABLE AS 'SELECT max(n) FROM far, tariff'
        CREATE PROCEDURE add_far(v int) LANGUAGE sql AS 'INSERT INTO far VALUES (v)'
        CREATE FUNCTION far_rows(least_n far.n%TYPE) RETURNS SETOF far LANGUAGE sql AS 'TABLE far'
        CREATE FUNCTION far_sum() RETURNS bigint RETURN (SELECT sum(n) FROM far)
        ALTER FUNCTION far_sum STABLE
        SELECT *, far_sum() FROM far_rows(1)
        DROP FUNCTION far_rows, far_sum
        SELECT near_n()
        SELECT far_n(), name FROM tariff
        CALL add_far(5)
        DO $$ BEGIN INSERT INTO far VALUES (far_n() + 1); END $$
        SELECT n, far_n() FROM far
      ]]
      refused("SELECT near_n(), far_n()", 'may run on data source "ds_0", but uses "far", which is on "ds_1"')
      refused("SELECT near_n() FROM account", 'function "near_n" may run on data source "ds_1"')
      refused("DO $$ BEGIN DELETE FROM account; END $$", 'the DO block uses the sharded table "account"')
    end)

    it("runs the functions of extensions", function()
      same "CREATE EXTENSION pgcrypto\nCREATE EXTENSION citext\nCREATE EXTENSION moddatetime"
      same [[
        CREATE TRIGGER g BEFORE UPDATE ON account FOR EACH ROW EXECUTE FUNCTION moddatetime(touched)
        UPDATE account SET n = length(digest('a', 'sha1')) RETURNING n, replace('Ab'::citext, 'a', 'c')
      ]]
    end)

    for body, reason in pairs {
      ["PERFORM total();"] = 'function "f", through function "total", uses the sharded table "account"',
      ["PERFORM FROM account_0;"] = 'one node of the sharded table "account"',
      ["UPDATE tariff SET name = 'x';"] = "only one copy",
      ["TRUNCATE tariff;"] = "only one copy",
      ["PERFORM phone FROM person;"] = "encryption or masks",
      ["EXECUTE 'SELECT 1';"] = "dynamic SQL",
      ["PERFORM query_to_xml('SELECT 1', true, true, '');"] = "takes its query or table as a value",
      ["CREATE TYPE t AS (a int);"] = "has DDL",
    } do
      it("refuses a function with " .. body, function()
        run(plpgsql("f", "int", body .. " RETURN 1;"))
        refused("SELECT f()", reason)
      end)
    end

    it("follows every way to a function", function()
      run [[CREATE VIEW inner_view AS SELECT total(); CREATE VIEW outer_view AS TABLE inner_view;
        CREATE FUNCTION plus(a bigint, b int) RETURNS bigint RETURN a;
        CREATE OPERATOR ### (FUNCTION = plus, LEFTARG = bigint, RIGHTARG = int);
        CREATE OR REPLACE FUNCTION plus(a bigint, b int) RETURNS bigint RETURN a + total();
        CREATE AGGREGATE summed(int) (SFUNC = plus, STYPE = bigint);
        CREATE FUNCTION given(a bigint DEFAULT total()) RETURNS bigint RETURN a;
        CREATE FUNCTION field(near) RETURNS bigint RETURN total();
        CREATE DOMAIN small AS int CHECK (VALUE < total());
        CREATE TABLE defaulted (a bigint DEFAULT total()); CREATE TABLE checked (a int CHECK (a < total()));
        CREATE TABLE typed (a small); CREATE TABLE ruled (a int);
        CREATE RULE r AS ON DELETE TO ruled DO ALSO SELECT total();
        CREATE TABLE secured (a int); ALTER TABLE secured ENABLE ROW LEVEL SECURITY;
        CREATE POLICY p ON secured USING (a < total());
        CREATE TABLE child (n int REFERENCES near ON DELETE CASCADE); CREATE VIEW child_view AS TABLE child]]
      run(trigger("AFTER DELETE ON child", "RETURN NULL;"):gsub("\n", ";") .. ";"
        .. plpgsql("fire", "trigger", "PERFORM total(); RETURN NULL;"))
      for sql in ([[
        SELECT * FROM outer_view
        SELECT 1 ### 2
        SELECT summed(id) FROM account
        SELECT given()
        SELECT near.field FROM near
        SELECT 1::small
        INSERT INTO defaulted DEFAULT VALUES
        INSERT INTO checked VALUES (1)
        INSERT INTO typed VALUES (1)
        DELETE FROM ruled
        SELECT * FROM secured
        DELETE FROM near
        DELETE FROM child_view
        CREATE TABLE copied AS TABLE outer_view
        ALTER TABLE near ADD m bigint DEFAULT total()
      ]]):gmatch "%S[^\n]*" do
        refused(sql, 'uses the sharded table "account"')
      end
      run "UPDATE defaulted SET a = 1; INSERT INTO ruled VALUES (1); INSERT INTO child VALUES (3)"
    end)

    it("refuses a trigger that needs what some node lacks", function()
      local create = "CREATE TRIGGER g BEFORE INSERT ON account FOR EACH ROW EXECUTE FUNCTION fire()"
      run(plpgsql("fire", "trigger", "INSERT INTO near VALUES (NEW.id); RETURN NEW;"))
      refused(create, 'trigger "g" on "account", through function "fire", may run on data source "ds_1"')
      run(plpgsql("fire", "trigger", "NEW.n := nextval('counter'); RETURN NEW;"))
      refused(create, 'uses "counter"')
    end)

    it("takes a transition table for what it is", function()
      same(plpgsql("fire", "trigger", "INSERT INTO far SELECT n + 1 FROM account WHERE n < 9; RETURN NULL;"))
      same [[
        CREATE TRIGGER g AFTER UPDATE ON far REFERENCING NEW TABLE AS account EXECUTE FUNCTION fire()
        UPDATE far SET n = 7
        SELECT * FROM far
      ]]
    end)
  end)

  it("runs a function that the rules declare local", function()
    on_both "CREATE TABLE node_log (id int)"
    run(plpgsql("log_here", "trigger", "EXECUTE 'INSERT INTO node_log VALUES ($1)' USING OLD.id; RETURN NULL;"))
    run "CREATE TRIGGER g AFTER UPDATE ON account FOR EACH ROW EXECUTE FUNCTION log_here()"
    run "UPDATE account SET n = n; DROP TRIGGER g ON account"
    assert.same({ { "2" } }, w:on("ds_0", "TABLE node_log").rows)
    assert.same({ { "1" } }, w:on("ds_1", "TABLE node_log").rows)
  end)

  it("leaves no setting for the next user of a connection", function()
    local body = "PERFORM set_config('app.user', 'ann', false); RETURN NULL;"
    run(trigger("AFTER UPDATE ON account", body):gsub("\n", ";") .. ";"
      .. plpgsql("peek", "int STABLE", body) .. "; CREATE VIEW peeking AS SELECT peek()")
    for _, sql in ipairs {
      "UPDATE account SET n = n WHERE id = 2", "SELECT peek() FROM account WHERE id = 2", "TABLE peeking",
    } do
      for _ = 1, 3 do
        assert(w.engine:query(sql))
        assert.same("", w.engine:query("SELECT coalesce(current_setting('app.user', true), '') AS u")[1].u, sql)
      end
    end
    run "DROP TRIGGER g ON account"
  end)

  it("notices code that someone else has changed", function()
    run "CREATE VIEW low AS SELECT 1::bigint AS n; CREATE VIEW high AS TABLE low; TABLE high"
    w:on("ds_0", "CREATE OR REPLACE VIEW low AS SELECT count(*) AS n FROM account_0")
    local host = w.engine.current.pools.host
    local now = host.now
    finally(function() host.now = now end)
    function host.now() return now() + 1 end
    assert.matches('view "high", through view "low", uses "account_0"', select(2, w.session:raw "TABLE high"))
  end)

  it("notices at once a function that someone else has replaced, even on one source", function()
    local function replace(source, body)
      w:on(source, plpgsql("shifting", "bigint STABLE", "RETURN " .. body .. ";"))
    end
    local sql = "SELECT shifting() FROM account WHERE id = 1"
    replace("ds_0", "1")
    replace("ds_1", "1")
    assert.same({ { "1" } }, run(sql).rows)
    replace("ds_1", "(SELECT count(*) FROM account_1)")
    assert.matches('uses "account_1"', select(2, w.session:raw(sql)))
  end)

  it("refuses a write to several sources when one of them has a trigger function of its own", function()
    run(trigger("AFTER UPDATE ON account", "RETURN NULL;"):gsub("\n", ";") .. "; UPDATE account SET n = n")
    finally(function() run "DROP TRIGGER g ON account" end)
    w:on("ds_1", plpgsql("fire", "trigger", "UPDATE tariff SET name = 'x'; RETURN NULL;"))
    assert.same("0A000", select(3, w.session:raw "UPDATE account SET n = n"))
    assert.same({ { "a" } }, w:on("ds_1", "SELECT name FROM tariff").rows)
  end)

  it("runs a function that gives each source a value of its own", function()
    on_both "CREATE FUNCTION source_number() RETURNS int LANGUAGE sql STABLE AS 'SELECT #'"
    for _ = 1, 2 do
      assert.same({ { "1" } }, run("SELECT source_number() FROM account WHERE id = 1").rows)
      assert.same({ { "0" }, { "1" } }, run("SELECT source_number() FROM account").rows)
    end
  end)

  it("is listed by check --connect if it would be refused", function()
    w:on("ds_1", "CREATE FUNCTION only_there() RETURNS bigint RETURN (SELECT count(*) FROM account_1)")
    local listed = {}
    for _, finding in ipairs(require "moonshard.admin.check.routines"(w.engine)) do
      listed[finding.message:match '^would be refused: (%a+ "[%w_]+")' or finding.message] = true
    end
    assert.is_true(listed['function "total"'] and listed['function "only_there"'])
    assert.is_nil(listed['function "peek"'])
    assert.equal("1", w:on("ds_0", "SELECT count(*) FROM pg_proc WHERE proname = 'open_cursor_v1'").rows[1][1])
    assert.is_nil(listed['function "open_cursor_v1"'])
  end)
end)
