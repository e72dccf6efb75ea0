-- `moonshard reshard` to rules with another default data source.
local fixture = require "spec.support.resharding"
local moonshard = require "moonshard"
local process = require "spec.support.process"
local reshard = require "moonshard.admin.reshard"

local by_mod, contents, direct, open = fixture.by_mod, fixture.contents, fixture.direct, fixture.open
local options, value, verifies = fixture.options, fixture.value, fixture.verifies

local RELATIONS = [[
SELECT string_agg(concat_ws(' ', oid::regclass, relkind, obj_description(oid, 'pg_class'),
  ARRAY(SELECT privilege_type FROM aclexplode(relacl) WHERE grantee = 0)), ';'
  ORDER BY oid::regclass::text) FROM pg_class WHERE oid > 16383 AND relkind <> 't' AND relname !~ '^pg_toast']]

local function sqlstate(client, sql)
  return (select(3, client:query(sql)))
end

describe("a resharding to another default source", function()
  lazy_setup(fixture.setup)
  lazy_teardown(fixture.teardown)
  before_each(fixture.before_each)
  after_each(fixture.after_each)

  it("shards one database onto new servers, after which it can be shut down", function()
    local old = open("old.yaml", 1)
    assert(old:query [[
      CREATE SCHEMA app; CREATE TYPE mood AS ENUM ('good'); CREATE SEQUENCE ids START 10 INCREMENT 10;
      CREATE TABLE author (id serial PRIMARY KEY, mood mood, ticket int DEFAULT nextval('ids'));
      CREATE TABLE app.topic (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY);
      CREATE TABLE note (id int DEFAULT nextval('ids'), topic int REFERENCES app.topic) PARTITION BY LIST (topic);
      CREATE TABLE notes PARTITION OF note DEFAULT;
      CREATE VIEW glad AS SELECT id, ticket FROM author WHERE mood = 'good';
      CREATE VIEW app.busy WITH (security_barrier) AS SELECT count(*) FROM glad, note;
      GRANT SELECT ON glad, ids TO PUBLIC; COMMENT ON VIEW glad IS 'a view';
      ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC;
      ALTER DEFAULT PRIVILEGES GRANT USAGE ON SEQUENCES TO PUBLIC;
      INSERT INTO author (mood) VALUES ('good'), ('good'), (NULL);
      INSERT INTO app.topic DEFAULT VALUES; INSERT INTO note (topic) VALUES (1)]])
    local rules = by_mod(2, "author.id"):gsub("autoTables:\n    author: {", "%0actualDataSources: 'ds_1, ds_2', ")
    local new, idle = open("new.yaml", { 2, 3 }, rules, "old.yaml"), open("new.yaml", { 2, 3 }, rules, "old.yaml")
    assert.has_error(function() reshard.run(new, options { progress = function() error("stopped", 0) end }) end)
    reshard.run(new, options { no_switch = true })
    fixture.let_notice()
    assert.equal("0A000", sqlstate(old, "CREATE TABLE late (n int)"))
    assert(idle:query "INSERT INTO author (mood) VALUES ('good'); INSERT INTO note (topic) VALUES (1)")
    local listed
    reshard.run(new, options { say = function(line)
      if listed or not line:find "^author" then return end
      direct(1, "CREATE TABLE late AS SELECT 7 AS n")
      direct(1, "ALTER TABLE late OWNER TO reshard_owner")
      listed = value(old, RELATIONS)
    end })
    reshard.drop_old(new, options())
    assert.equal("0", direct(1, "SELECT count(*) FROM pg_class WHERE relnamespace::regnamespace::text ~ 'pub|app'"))
    assert.equal("0", fixture.leftovers(1))
    direct(2, ("DROP DATABASE %s WITH (FORCE)"):format(fixture.databases[1]))

    fixture.let_notice()
    assert.equal("(1,10);(2,20);(4,50)", contents(idle, "glad"))
    local final = open("final.yaml", { 2, 3 }, rules)
    assert.equal(listed, value(final, RELATIONS))
    assert.same({ "(6)", "(7)" }, { contents(final, "app.busy"), contents(final, "late") })
    assert.same({ id = 5, ticket = 70 }, final:query "INSERT INTO author DEFAULT VALUES RETURNING id, ticket"[1])
    assert.equal(2, value(final, "INSERT INTO app.topic DEFAULT VALUES RETURNING id"))
    assert.equal(80, value(final, "INSERT INTO note (topic) VALUES (2) RETURNING id"))
    assert.equal("23503", sqlstate(final, "INSERT INTO note (topic) VALUES (3)"))
    assert.equal("2BP01", sqlstate(final, "DROP SEQUENCE ids"))
    verifies "final.yaml"
  end)

  it("moves only shells, sequences and locks if the nodes stay, and stops a host with the old rules", function()
    local rules = by_mod(2, "t.id", "- !BROADCAST\n  tables: [kind]\n- !SINGLE\n  tables: [ds_0.kept, ds_1.there]")
    local old = open("old.yaml", 2, rules)
    assert(old:query [[
      CREATE TABLE kind (id serial PRIMARY KEY); ALTER SEQUENCE kind_id_seq INCREMENT 5;
      CREATE TABLE t (id serial PRIMARY KEY, kind int REFERENCES kind);
      CREATE TABLE kept (id serial); CREATE TABLE there (id serial);
      CREATE VIEW every AS SELECT count(*) FROM t, kind, kept, there;
      INSERT INTO kind DEFAULT VALUES; INSERT INTO t (kind) VALUES (1), (1);
      INSERT INTO kept DEFAULT VALUES; INSERT INTO there DEFAULT VALUES]])
    local node = direct(1, "SELECT 't_0'::regclass::oid")
    rules = rules .. "\n  defaultDataSource: ds_1"
    local new, said = open("new.yaml", 2, rules, "old.yaml"), {}
    assert.same({}, reshard.dry_run(new, options()))
    local session = open("new.yaml", 2, rules, "old.yaml"):session()
    local in_block = open("new.yaml", 2, rules, "old.yaml"):session()
    assert(session:query "SELECT pg_advisory_lock(7)")
    reshard.run(new, options { say = function(line)
      said[#said + 1] = line
      if not line:find "^waiting" then return end
      -- From now on they pass the fence, and so notice the switch at once.
      fixture.let_notice()
      assert(session:query "SELECT pg_advisory_unlock(7)")
      assert(in_block:query "SELECT pg_advisory_xact_lock(8)")
      assert(in_block:query "BEGIN")
      assert.equal(6, value(old, "SELECT nextval('kind_id_seq')"))
    end })
    assert.matches('waiting, since the session with pid %d+ holds an advisory lock on data source "ds_0"', said[2])

    assert.is_true(value(session, "SELECT pg_try_advisory_lock(7)"))
    assert(in_block:query "SELECT pg_advisory_lock(8)")
    assert(in_block:query "COMMIT")
    for _, sql in ipairs { "SELECT nextval('kind_id_seq')", "SELECT pg_advisory_xact_lock(7)", "CREATE TABLE x ()",
      "INSERT INTO kind DEFAULT VALUES" } do
      assert.matches("moved the default data source", select(2, old:query(sql)))
      assert.matches("moved the default data source", select(2, open("old.yaml", 2, (rules:gsub("\n  def.*", "")))
        :query(sql)))
    end
    local final = open("final.yaml", 2, rules)
    assert.is_false(value(final, "SELECT pg_try_advisory_xact_lock(7) OR pg_try_advisory_xact_lock(8)"))
    assert.same({ node, "(2)" }, { direct(1, "SELECT 't_0'::regclass::oid"), contents(final, "every") })
    for name, id in pairs { kind = 11, t = 3, kept = 2, there = 2 } do
      assert.equal(id, value(final, ("INSERT INTO %s DEFAULT VALUES RETURNING id"):format(name)))
    end
    assert.equal("2BP01", sqlstate(final, "DROP VIEW every; DROP TABLE kind"))
    session:close()
    in_block:close()
    reshard.drop_old(final, options())
    verifies "final.yaml"
  end)

  it("brings all that DDL has made or changed, keeps out an early host, and lets the old name be used again", function()
    local old, new = open("old.yaml", 1), open("new.yaml", { 2 }, nil, "old.yaml")
    local session, early = old:session(), open("early.yaml", { 2 })
    assert(old:query [[
      CREATE TYPE pair AS (a int, b text); CREATE DOMAIN letter AS varchar CHECK (VALUE IN ('a', 'b'));
      CREATE TABLE typed OF pair (PRIMARY KEY (a)) WITH (toast.autovacuum_enabled = false);
      CREATE INDEX next ON typed ((a + 1)); ALTER INDEX next ALTER 1 SET STATISTICS 50;
      COMMENT ON INDEX typed_pkey IS 'a key'; CREATE TABLE bare (); INSERT INTO bare SELECT FROM generate_series(1, 2);
      CREATE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT 1']])
    local details = [[SELECT concat_ws(' ', reloftype::regtype, obj_description('typed_pkey'::regclass),
      (SELECT reloptions FROM pg_class WHERE oid = c.reltoastrelid),
      (SELECT attstattarget FROM pg_attribute WHERE attrelid = 'next'::regclass))
      FROM pg_class c WHERE relname = 'typed']]
    reshard.run(new, options { no_switch = true })
    assert.matches("has not switched yet", select(2, early:query "SELECT pg_advisory_xact_lock(1)"))
    reshard.abandon(new, options())
    assert(old:query "CREATE OR REPLACE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT 2'")
    assert.matches('function f() is not the same on "ds_1"', fixture.refusal(new), 1, true)
    direct(2, "DROP FUNCTION f")
    assert(session:query [[BEGIN; CREATE FUNCTION g() RETURNS int LANGUAGE sql AS 'SELECT 3']])
    reshard.run(new, options { say = function(line)
      if line:find "^waiting" then assert(session:query "COMMIT; INSERT INTO bare DEFAULT VALUES") end
    end })
    session:close()
    assert.equal("2 3 3", value(early, "SELECT concat_ws(' ', f(), g(), count(*)) FROM bare"))
    assert.equal("pair a key {autovacuum_enabled=false} 50", direct(2, details))

    local function adopt(path) assert.equal(0, process.run { "build/moonshard", "adopt", path }.status) end
    adopt(fixture.folder .. "/old.yaml")
    assert.equal("0A000", sqlstate(open("old.yaml", 1), "SELECT pg_advisory_xact_lock(1)"))
    local url = ("postgresql://reshard_owner:secret@%s:%d/%s"):format(early.rules.sources[1].host,
      early.rules.sources[1].port, fixture.databases[2])
    local path = process.write_file(fixture.folder .. "/renamed.yaml", ("dataSources: {ds_0: {url: '%s'}}"):format(url))
    local renamed = assert(moonshard.load(path))
    finally(function() renamed:close() end)
    assert.matches("run `moonshard adopt`", select(2, renamed:query "TABLE bare"))
    adopt(path)
    assert.equal(3, value(renamed, "SELECT count(*) FROM bare"))
  end)

  it("lists what could not follow, and changes nothing", function()
    assert(open("old.yaml", 1):query [[
      CREATE SEQUENCE ids; CREATE TABLE kept (id int DEFAULT nextval('ids')); CREATE TABLE t (id int);
      CREATE VIEW v AS TABLE t; CREATE VIEW stays AS TABLE v; CREATE VIEW follows AS TABLE stays;
      CREATE MATERIALIZED VIEW m AS SELECT 1; CREATE TABLE a (); CREATE TABLE b () INHERITS (a);
      CREATE TABLE t_0 (id serial); CREATE DOMAIN number AS int DEFAULT nextval('t_0_id_seq')]])
    direct(1, "SELECT lo_create(0)")
    direct(2, "CREATE SEQUENCE ids")
    direct(2, ("ALTER DATABASE %s SET TimeZone = 'Asia/Tokyo'"):format(fixture.databases[2]))
    local rules = by_mod(2, "t.id", "- !SINGLE\n  tables: [ds_0.kept, ds_0.stays]")
    local refusal = fixture.refusal(open("new.yaml", { 2, 1 }, rules, "old.yaml"))
    for _, reason in ipairs {
      "but Asia/Tokyo on", "large objects would stay behind", "m: a materialized view cannot", "ds_0.b cannot be moved",
      "ds_1.ids exists already", "kept: it and the sequence ids", "view public.stays depends on ds_0.v",
      "follows: it reads stays", "t_0: it would count as a node of t", "number depends on ds_0.t_0_id_seq",
    } do
      assert.matches(reason, refusal, 1, true)
    end
    assert.same({ "0", "0" }, { fixture.leftovers(1), fixture.leftovers(2) })
  end)
end)
