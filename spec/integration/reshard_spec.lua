-- `moonshard reshard`, step by step. Writes come between its steps, so nothing here depends on timing.
local fixture = require "spec.support.resharding"
local host = require "moonshard.standalone.host"
local process = require "spec.support.process"
local reshard = require "moonshard.admin.reshard"
local sequences = require "moonshard.admin.reshard.sequences"

local by_mod, contents, direct, leftovers = fixture.by_mod, fixture.contents, fixture.direct, fixture.leftovers
local open, options, value, verifies = fixture.open, fixture.options, fixture.value, fixture.verifies

local CONTENTS = fixture.CONTENTS
local LISTING = [[
SELECT nspname::text AS name FROM pg_namespace WHERE nspname !~ '^pg_'
UNION ALL SELECT schema_name FROM information_schema.schemata WHERE schema_name !~ '^pg_'
UNION ALL SELECT table_schema || '.' || table_name FROM information_schema.tables WHERE table_schema ~ '^(moon|pub)'
UNION ALL SELECT oid::regclass::text FROM pg_class WHERE oid > 16383 AND relname !~ '^pg_toast'
UNION ALL SELECT indexrelid::regclass::text FROM pg_index WHERE indisprimary AND indrelid::regclass::text ~ '_(new|old)'
UNION ALL SELECT trigger_schema FROM information_schema.triggers WHERE trigger_schema <> 'public'
UNION ALL SELECT proname FROM pg_proc WHERE oid > 16383
UNION ALL SELECT tgname FROM pg_trigger WHERE tgname ~ '^moonshard' ORDER BY 1]]
local WAITING_RUNS = "SELECT count(*) FROM pg_stat_activity "
  .. "WHERE datname = current_database() AND wait_event = 'advisory'"
local WAITING_FOR_SWITCH = "SELECT pid FROM pg_stat_activity "
  .. "WHERE datname = current_database() AND wait_event_type = 'Lock' AND query !~ 'moonshard reshard'"

local function listing(engine)
  return assert(engine:query(LISTING))
end

local function by_tenant(expression)
  return ([[
- !SHARDING
  tables:
    t: {databaseStrategy: {standard: {shardingColumn: tenant, shardingAlgorithmName: a}}}
  shardingAlgorithms:
    a: {type: INLINE, props: {algorithm-expression: "ds_${%s}"}}
]]):format(expression)
end

describe("moonshard reshard", function()
  lazy_setup(fixture.setup)
  lazy_teardown(fixture.teardown)
  before_each(fixture.before_each)
  after_each(fixture.after_each)

  it("shards one database, with its keys, views, triggers, types and foreign keys", function()
    local old = open("old.yaml", 1)
    assert(old:query [[
      CREATE TYPE mood AS ENUM ('good', 'bad');
      CREATE FUNCTION bump() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.edits := NEW.edits + 1; RETURN NEW; END';
      CREATE TABLE topic (id serial PRIMARY KEY, name text);
      CREATE TABLE author (id serial PRIMARY KEY, email text NOT NULL UNIQUE, mood mood, edits int DEFAULT 0,
        shout text GENERATED ALWAYS AS (upper(email)) STORED, CONSTRAINT sane CHECK (edits >= 0));
      CREATE TABLE post (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, body text,
        author_id int NOT NULL REFERENCES author ON DELETE CASCADE, topic_id int REFERENCES topic);
      CREATE TABLE note (post_id bigint, body text);
      CREATE INDEX by_topic ON post (topic_id);
      CREATE TRIGGER bump BEFORE INSERT OR UPDATE ON author FOR EACH ROW EXECUTE FUNCTION bump();
      CREATE VIEW busy AS SELECT a.email, count(*) FROM author a JOIN post p ON p.author_id = a.id GROUP BY a.id;
      GRANT SELECT ON author TO PUBLIC;
      INSERT INTO topic (name) VALUES ('a'), ('b');
      INSERT INTO author (email, mood) SELECT 'a' || g, 'good' FROM generate_series(1, 20) g;
      INSERT INTO post (author_id, topic_id, body) SELECT g % 20 + 1, 1, E'\t\\N\n' || g FROM generate_series(1, 60) g;
      INSERT INTO note SELECT g % 30 + 1, 'same' FROM generate_series(1, 60) g]])
    local rules = by_mod(4, "author.id post.author_id", "  bindingTables: ['author, post']\n"
      .. "  childTables: {note: {parent: post, joinKey: post_id, parentKey: id}}\n- !BROADCAST\n  tables: [topic]")
    local new, listed = open("new.yaml", 2, rules, "old.yaml"), listing(old)
    reshard.run(new, options { no_switch = true })
    assert.same(listed, listing(new))
    for _, sql in ipairs {
      "UPDATE post SET author_id = author_id + 1 WHERE id < 5", "DELETE FROM note WHERE post_id = 9",
      "INSERT INTO topic (name) VALUES ('c')", "UPDATE author SET email = 'x' WHERE id = 1",
      "UPDATE author SET email = 'a1' WHERE id = 5", "INSERT INTO note VALUES (10, 'same')",
    } do direct(1, sql) end
    local before = {}
    for _, name in ipairs { "topic", "author", "post", "note", "busy" } do
      before[name] = direct(1, CONTENTS:format(name))
    end
    reshard.run(new, options())

    local final = open("final.yaml", 2, rules)
    verifies "final.yaml"
    assert.same(listed, listing(final))
    for name, text in pairs(before) do assert.equal(text, contents(final, name)) end
    assert.same({ id = 21, edits = 1 }, final:query "INSERT INTO author (email) VALUES ('new') RETURNING id, edits"[1])
    assert.equal(61, value(final, "INSERT INTO post (author_id, topic_id) VALUES (21, 3) RETURNING id"))
    assert.equal(4, value(final, "INSERT INTO topic (name) VALUES ('d') RETURNING id"))
    assert.equal("23503", select(3, final:query "INSERT INTO post (author_id) VALUES (99)"))
    assert.equal("23505", select(3, final:query "INSERT INTO author (email) VALUES ('x')"))
    assert.equal("t", direct(2, "SELECT bool_and(convalidated) FROM pg_constraint"))
    assert.equal("t", direct(2, "SELECT has_table_privilege('public', 'author_1', 'SELECT')"))
    assert(final:query "DROP INDEX by_topic; ALTER TABLE author DROP CONSTRAINT sane")
    assert.equal(3, reshard.drop_old(final, options()))
    assert.same({ "0", "0" }, { leftovers(1), leftovers(2) })
  end)

  it("shards a table with capitals in another schema, its child and their comments, for all the commands", function()
    assert(open("old.yaml", 1):query [[
      CREATE SCHEMA "Shop";
      CREATE TABLE "Shop"."Post" (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, "userId" int);
      CREATE TABLE "Shop".note (post_id int CONSTRAINT fk REFERENCES "Shop"."Post");
      CREATE TRIGGER quiet BEFORE UPDATE ON "Shop".note
        FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();
      CREATE POLICY everyone ON "Shop".note USING (true);
      ALTER TABLE "Shop"."Post" CLUSTER ON "Post_pkey", ALTER id SET (n_distinct = 5);
      COMMENT ON CONSTRAINT fk ON "Shop".note IS 'a key'; COMMENT ON TRIGGER quiet ON "Shop".note IS 'a trigger';
      COMMENT ON POLICY everyone ON "Shop".note IS 'a policy'; COMMENT ON SEQUENCE "Shop"."Post_id_seq" IS 'ids';
      INSERT INTO "Shop"."Post" ("userId") SELECT generate_series(1, 4);
      INSERT INTO "Shop".note SELECT generate_series(1, 4)]])
    local rules = [[
- !SHARDING
  tables: {Post: {databaseStrategy: {standard: {shardingColumn: userId, shardingAlgorithmName: m}}}}
  childTables: {note: {parent: Post, joinKey: post_id, parentKey: id}}
  shardingAlgorithms: {m: {type: MOD, props: {sharding-count: 2}}}]]
    reshard.run(open("new.yaml", 2, rules, "old.yaml"), options())
    local final = open("final.yaml", 2, rules)
    local function run(command, ...)
      local outcome = process.run { "build/moonshard", command, fixture.folder .. "/final.yaml", ... }
      assert.equal(0, outcome.status, outcome.stdout .. outcome.stderr)
      return outcome.stdout
    end

    run("check", "--connect")
    direct(1, [[UPDATE "Shop"."Post" SET "userId" = 7 WHERE id = 2]])
    assert.matches("move 1 row of Shop.Post from", run("verify", "--repair", "--yes"), 1, true)
    assert.equal("3", direct(2, 'SELECT count(*) FROM "Shop".note'))
    assert.equal("(1);(2);(3);(4)", contents(final, '"Shop".note'))
    local dump = run "dump"
    for _, kept in ipairs { "'a key';", "'a trigger';", "'a policy';", "'ids';", "CLUSTER ON", "n_distinct" } do
      assert.matches(kept, dump, 1, true)
    end
    assert.is_true(dump:find 'COPY "Shop"."Post"' < dump:find 'COPY "Shop".note')
    assert(final:query 'ALTER TABLE "Shop".note ADD FOREIGN KEY (post_id) REFERENCES "Shop"."Post"')
  end)

  it("shards by an enum in another schema, and builds the lookup index there", function()
    assert(open("old.yaml", 1):query [[
      CREATE SCHEMA app; CREATE TYPE mood AS ENUM ('a', 'b');
      CREATE TABLE app.t (id int PRIMARY KEY, mood mood); INSERT INTO app.t VALUES (1, 'a'), (2, 'b')]])
    local rules = by_mod(2, "t.mood"):gsub("MOD", "HASH_MOD"):gsub("m}}}", "m}}, lookupIndexes: [id]}")
    reshard.run(open("new.yaml", 2, rules, "old.yaml"), options())
    local final = open("final.yaml", 2, rules)
    assert.equal("0A000", select(3, final:query "ALTER TYPE mood RENAME VALUE 'a' TO 'z'"))
    assert(final:query "CREATE TYPE app.size AS ENUM ('s'); ALTER TYPE app.size RENAME VALUE 's' TO 'm'")
    assert.equal("(1,a);(2,b)", contents(final, "app.t"))
    local outcome = process.run { "build/moonshard", "verify", fixture.folder .. "/final.yaml" }
    assert.equal("app.t: ok\n1 table, 0 findings\n", outcome.stdout)
  end)

  it("places a child's int key as its parent's bigint", function()
    assert(open("old.yaml", 1):query [[
      CREATE TABLE t (id bigint PRIMARY KEY); INSERT INTO t VALUES (-1), (-2), (3);
      CREATE TABLE child (t_id int); INSERT INTO child SELECT id FROM t]])
    local rules = by_mod(2, "t.id", "  childTables: {child: {parent: t, joinKey: t_id, parentKey: id}}")
      :gsub("MOD", "HASH_MOD")
    reshard.run(open("new.yaml", 2, rules, "old.yaml"), options())
    assert.equal(1, value(open("final.yaml", 2, rules), "SELECT count(*) FROM child WHERE t_id = -1"))
    verifies "final.yaml"
  end)

  it("refuses a key by which the engine could not place a new row", function()
    assert(open("old.yaml", 1):query [[
      CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
      CREATE TABLE a (k text COLLATE caseless); CREATE TABLE b (n int, k int GENERATED ALWAYS AS (n / 10) STORED)]])
    local ok, failure = pcall(reshard.dry_run, open("new.yaml", 2, by_mod(2, "a.k b.k"), "old.yaml"), options())
    assert.is_false(ok)
    assert.matches("a: its sharding column k has a nondeterministic collation", failure.message, 1, true)
    assert.matches("b: its sharding column k is generated", failure.message, 1, true)
  end)

  it("adds a shard to a table with a long name, whose owner may not delete", function()
    local name = ("t"):rep(60)
    local setup = ([[
      CREATE TABLE @ (id int GENERATED ALWAYS AS IDENTITY); INSERT INTO @ VALUES (DEFAULT), (DEFAULT), (DEFAULT);
      REVOKE DELETE ON @ FROM reshard_owner]]):gsub("@", name)
    assert(open("old.yaml", 1, by_mod(2, name .. ".id")):query(setup))
    local new = open("new.yaml", 1, by_mod(3, name .. ".id"), "old.yaml")
    reshard.run(new, options())
    assert.equal(4, value(new, ("INSERT INTO %s DEFAULT VALUES RETURNING id"):format(name)))
    assert.equal("42501", select(3, new:query("DELETE FROM " .. name)))
    assert.equal(1, value(new, "SELECT count(*) FROM information_schema.columns WHERE is_identity = 'YES' "
      .. "AND table_schema = 'public'"))
  end)

  it("moves the rows of a node that goes, though no row leaves the nodes that stay", function()
    local old = open("old.yaml", 3, by_mod(3, "t.id"))
    assert(old:query "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (0), (1), (2), (5), (6)")
    reshard.run(open("new.yaml", 2, by_mod(2, "t.id"), "old.yaml"), options())
    assert.equal("(0);(1);(2);(5);(6)", contents(open("final.yaml", 2, by_mod(2, "t.id")), "t"))
    verifies "final.yaml"
  end)

  it("goes on after it is stopped in a copy, adds a shard and takes it away again", function()
    local rest = "  bindingTables: ['a, b']\n- !BROADCAST\n  tables: [kind]"
    local old = open("old.yaml", 2, by_mod(2, "a.id b.id", rest))
    assert(old:query [[
      CREATE TABLE kind (id int PRIMARY KEY); INSERT INTO kind VALUES (1);
      CREATE TABLE a (id serial PRIMARY KEY, kind int REFERENCES kind); CREATE TABLE b (id int REFERENCES a);
      INSERT INTO a (kind) SELECT 1 FROM generate_series(1, 300); INSERT INTO b SELECT generate_series(1, 50)]])
    local before, new = contents(old, "a"), open("new.yaml", 3, by_mod(3, "a.id b.id", rest), "old.yaml")
    local moved = 0
    for _, flow in ipairs(reshard.dry_run(new, options())) do moved = moved + flow.rows end
    assert.same({ 351, "0" }, { moved, leftovers(1) })
    local function stop_at(rows)
      return options { max_rate = 400, progress = function(_, done) return done < rows or error("stopped", 0) end }
    end
    assert.has_error(function() reshard.run(new, stop_at(50)) end, "stopped")
    reshard.abandon(new, options())
    assert.same({ "0", "0", "0" }, { leftovers(1), leftovers(2), leftovers(3) })
    assert.has_error(function() reshard.run(new, stop_at(50)) end, "stopped")
    reshard.run(new, options())
    reshard.run(new, options())
    assert.equal(before, contents(open("three.yaml", 3, by_mod(3, "a.id b.id", rest)), "a"))
    verifies "three.yaml"

    reshard.run(open("back.yaml", 2, by_mod(2, "a.id b.id", rest), "three.yaml"), options())
    local final = open("final.yaml", 2, by_mod(2, "a.id b.id", rest))
    assert.equal(before, contents(final, "a"))
    assert.equal(301, value(final, "INSERT INTO a (kind) VALUES (1) RETURNING id"))
    assert.equal("23503", select(3, final:query "DELETE FROM a WHERE id = 7"))
  end)

  it("leaves a node alone until one of its rows has to leave", function()
    local old = open("old.yaml", 2, by_tenant "tenant % 2")
    assert(old:query [[CREATE TABLE t (id serial PRIMARY KEY, tenant int); CREATE VIEW v AS SELECT * FROM t;
      INSERT INTO t (tenant) VALUES (1), (2), (3), (4)]])
    local oid, rules = direct(2, "SELECT 't'::regclass::oid"), by_tenant "tenant == 6 ? 2 : tenant % 2"
    local new = open("new.yaml", 3, rules, "old.yaml")
    reshard.run(new, options { no_switch = true })
    direct(1, "INSERT INTO t (tenant) VALUES (6)")
    reshard.run(new, options())
    assert.same({ oid, "5" }, { direct(2, "SELECT 't'::regclass::oid"), direct(3, "SELECT id FROM t") })
    local final = open("final.yaml", 3, rules)
    assert(final:query "INSERT INTO t (tenant) VALUES (6)")
    assert.equal("(1,1);(2,2);(3,3);(4,4);(5,6);(6,6)", contents(final, "v"))
  end)

  it("moves a single table, and does not switch to a copy that differs", function()
    assert(open("old.yaml", 2):query "CREATE TABLE t (id serial PRIMARY KEY); INSERT INTO t VALUES (DEFAULT)")
    local rules = "- !SINGLE\n  tables: [ds_1.t]"
    local new = open("new.yaml", 2, rules, "old.yaml")
    reshard.run(new, options { no_switch = true })
    direct(2, direct(2, "SELECT 'UPDATE ' || oid::regclass || ' SET id = 9' FROM pg_class WHERE relname = 't'"))
    assert.matches("differs from the table", tostring(select(2, pcall(reshard.run, new, options()))))
    reshard.abandon(new, options())
    reshard.run(new, options())
    assert.equal(2, value(open("final.yaml", 2, rules), "INSERT INTO t VALUES (DEFAULT) RETURNING id"))
    assert.equal("2", direct(2, "SELECT count(*) FROM t"))
  end)

  it("stops at a row that gets a NULL key after the comparison, and loses none", function()
    assert(open("old.yaml", 1):query "CREATE TABLE t (id int PRIMARY KEY, k int); INSERT INTO t VALUES (1, 1), (2, 2)")
    local new, late = open("new.yaml", 2, by_mod(2, "t.k"), "old.yaml"), options()
    function late.say() direct(1, "UPDATE t SET k = NULL WHERE id = 1") end
    assert.matches("give no node: (k)=(NULL)", tostring(select(2, pcall(reshard.run, new, late))), 1, true)
    direct(1, "UPDATE t SET k = 3 WHERE id = 1")
    reshard.run(new, options())
    assert.equal("(1,3);(2,2)", contents(open("final.yaml", 2, by_mod(2, "t.k")), "t"))
  end)

  it("copies values exactly, whatever the databases' settings, and places text keys that need escapes", function()
    assert(open("old.yaml", 1):query [[CREATE TABLE t (k text, x float8, list text[]);
      INSERT INTO t SELECT E'\\N\t\n' || g, 0.1::float8 + 0.2, '{NULL}' FROM generate_series(1, 8) g]])
    for i, name in ipairs(fixture.databases) do
      direct(i, ("ALTER DATABASE %s SET extra_float_digits = 0"):format(name))
      direct(i, ("ALTER DATABASE %s SET array_nulls = off"):format(name))
    end
    local rules = by_mod(2, "t.k"):gsub("MOD", "HASH_MOD")
    reshard.run(open("new.yaml", 2, rules, "old.yaml"), options())
    local final = open("final.yaml", 2, rules)
    for g = 1, 8 do
      assert.equal(1, #final:query("SELECT FROM t WHERE k = $1 AND x > 0.3 AND list[1] IS NULL", "\\N\t\n" .. g))
    end
  end)

  it("has a second run wait for the first, and refuses rules that were edited meanwhile", function()
    assert(open("old.yaml", 1):query [[CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE u (id int PRIMARY KEY);
      INSERT INTO t SELECT generate_series(1, 40)]])
    local before, rules = direct(1, CONTENTS:format "t"), by_mod(2, "t.id")
    local new, edited = open("new.yaml", 2, rules, "old.yaml"), open("more.yaml", 2, by_mod(2, "t.id u.id"), "old.yaml")
    reshard.run(new, options { no_switch = true })
    assert.matches("being resharded to other rules", tostring(select(2, pcall(reshard.run, edited, options()))))
    reshard.abandon(new, options())

    local said, second, tasks = {}, options(), nil
    function second.say(line) said[#said + 1] = line end
    reshard.run(new, options { progress = function()
      tasks = tasks or { host.spawn(reshard.run, open("new.yaml", 2, rules, "old.yaml"), second),
        host.spawn(reshard.abandon, open("new.yaml", 2, rules, "old.yaml"), options()) }
      while direct(1, WAITING_RUNS) ~= "2" do host.sleep(0.01) end
    end })
    assert(host.wait(tasks[1]))
    assert.same({ "waiting for another run to end", "already switched" }, { said[1], said[#said] })
    assert.matches("the switch has happened", tostring(select(2, host.wait(tasks[2]))))
    assert.matches("resharded already", tostring(select(2, pcall(reshard.run, edited, options()))))
    assert.equal(before, contents(open("final.yaml", 2, rules), "t"))
  end)

  it("has a rerun wait for the switch of a run that has lost its lock, and leaves no trigger behind", function()
    assert(open("old.yaml", 1):query "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    local rules, carry, said, second, rerun = by_mod(2, "t.id"), sequences.carry, {}, options(), nil
    function second.say(line) said[#said + 1] = line end
    finally(function() sequences.carry = carry end)
    -- Just before the commit, the connections that hold the run's lock end, as they do when it is killed.
    function sequences.carry(...)
      sequences.carry = carry
      for i = 1, 2 do
        direct(i, "SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid) "
          .. "WHERE locktype = 'advisory' AND state = 'idle' AND datname = current_database()")
      end
      rerun = host.spawn(reshard.run, open("new.yaml", 2, rules, "old.yaml"), second)
      repeat host.sleep(0.01) until direct(1, WAITING_FOR_SWITCH) or direct(2, WAITING_FOR_SWITCH)
      return carry(...)
    end
    pcall(reshard.run, open("new.yaml", 2, rules, "old.yaml"), options())
    assert(host.wait(rerun))
    assert.equal("already switched", said[#said])
    assert.is_nil(direct(1, "SELECT tgname FROM pg_trigger WHERE tgname ~ '^moonshard_reshard_'"))
    assert.equal("(1);(2)", contents(open("final.yaml", 2, rules), "t"))
  end)

  it("shards beside a partitioned table that stays single, and refuses to move one partition", function()
    assert(open("old.yaml", 1):query "CREATE TABLE kind (id int PRIMARY KEY); CREATE TABLE t (id int PRIMARY KEY)")
    for _, sql in ipairs {
      "CREATE TABLE log (id serial PRIMARY KEY, kind int REFERENCES kind) PARTITION BY RANGE (id)",
      "CREATE TABLE logpart PARTITION OF log DEFAULT", "ALTER TABLE log OWNER TO reshard_owner",
      "ALTER TABLE logpart OWNER TO reshard_owner", "INSERT INTO kind VALUES (1)", "INSERT INTO t VALUES (1), (2)",
      "INSERT INTO log (kind) VALUES (1)",
    } do direct(1, sql) end
    local broadcast = "- !BROADCAST\n  tables: [kind]"
    assert.matches("logpart: it is a partition of log, and so must have the same rule",
      fixture.refusal(open("new.yaml", 2, by_mod(2, "logpart.id", broadcast), "old.yaml")))
    assert.equal("0", leftovers(1))
    reshard.run(open("new.yaml", 2, by_mod(2, "t.id", broadcast), "old.yaml"), options())
    local final = open("final.yaml", 2, by_mod(2, "t.id", broadcast))
    assert(final:query "INSERT INTO log (kind) VALUES (1)")
    assert.equal("23503", select(3, final:query "INSERT INTO log (kind) VALUES (2)"))
    assert.same({ "(1,1);(2,1)", "(1);(2)" }, { contents(final, "log"), contents(final, "t") })
    verifies "final.yaml"
  end)

  it("lists all that cannot be kept, and changes nothing", function()
    assert(open("old.yaml", 1):query [[
      CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (a int REFERENCES a); CREATE TABLE a_0 ();
      CREATE FUNCTION tally() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM count(*) FROM a; RETURN NEW; END';
      CREATE TRIGGER tally AFTER INSERT ON b FOR EACH ROW EXECUTE FUNCTION tally();
      CREATE MATERIALIZED VIEW m AS SELECT * FROM a]])
    open("new.yaml", 2, by_mod(2, "a.id"), "old.yaml")
    local outcome = process.run { "build/moonshard", "reshard", fixture.folder .. "/new.yaml" }
    assert.equal(1, outcome.status)
    for _, reason in ipairs {
      "materialized view public.m depends", "a_0 exists already", 'foreign key from "b"', 'trigger "tally"',
    } do
      assert.matches(reason, outcome.stderr, 1, true)
    end
    assert.equal("0", leftovers(1))
  end)
end)
