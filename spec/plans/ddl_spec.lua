-- Golden plans for DDL: what each data source is sent, and what is refused.
local ddl_rules = require "spec.support.ddl_rules"

local URLS = { ds_0 = "postgresql://app@127.0.0.1/ds_0", ds_1 = "postgresql://app@127.0.0.1/ds_1" }
local SCHEMA = [[
CREATE DOMAIN id AS bigint;
CREATE TABLE t_order (order_id id PRIMARY KEY, user_id bigint, note text, CONSTRAINT t_order_note_key UNIQUE (note));
CREATE TABLE t_user (user_id bigint PRIMARY KEY);
CREATE TABLE t_city (city text);
CREATE INDEX by_user ON t_order (user_id);
CREATE INDEX by_city ON t_city (city);
CREATE FUNCTION ticket() RETURNS int LANGUAGE sql AS 'SELECT 1';
]]

-- In the texts below, # stands for the node's suffix.
local function on(source, sql)
  return { source .. ": " .. sql }
end

local function both(first, second)
  return { "ds_0: " .. first, "ds_1: " .. (second or first) }
end

local function two_nodes(sql)
  return both(sql:gsub("#", "0"), (sql:gsub("#", "1")))
end

local function four_nodes(sql)
  local even, odd = sql:gsub("#", "0"), (sql:gsub("#", "1"))
  return { "ds_0: " .. even, "ds_0: " .. odd, "ds_1: " .. even, "ds_1: " .. odd }
end

-- A case with no statement of its own is sent as typed.
local function everywhere(sql)
  return { sql, both(sql) }
end

local function only(source, sql)
  return { sql, on(source, sql) }
end

local PLANS = {
  { "CREATE TABLE IF NOT EXISTS s.t_user (user_id int CONSTRAINT pk PRIMARY KEY, CHECK (t_user.user_id > 0)) -- c",
    two_nodes("CREATE TABLE IF NOT EXISTS s.t_user_# (user_id int CONSTRAINT pk_t_user_# PRIMARY KEY, "
      .. "CHECK (t_user_#.user_id > 0)) -- c") },
  { 'CREATE TABLE "Mixed" (user_id int)', two_nodes 'CREATE TABLE "Mixed_#" (user_id int)' },
  { [[CREATE TABLE U&"t!005fuser" UESCAPE '!' (user_id int)]], two_nodes "CREATE TABLE t_user_# (user_id int)" },
  { "CREATE TABLE t_item (LIKE t_order)", four_nodes "CREATE TABLE t_item_# (LIKE t_order_#)" },
  { "CREATE TABLE copy (LIKE t_order)", on("ds_0", "CREATE TABLE copy (LIKE t_order_0)") },
  everywhere "CREATE TABLE t_status (status text CONSTRAINT pk PRIMARY KEY)",
  only("ds_1", "CREATE TABLE t_city (status text REFERENCES t_status)"),
  only("ds_0", "CREATE TABLE part PARTITION OF whole DEFAULT"),

  { "ALTER TABLE t_item ADD CONSTRAINT fk FOREIGN KEY (order_id) REFERENCES t_order ON UPDATE CASCADE",
    four_nodes("ALTER TABLE t_item_# ADD CONSTRAINT fk_t_item_# FOREIGN KEY (order_id) "
      .. "REFERENCES t_order_# ON UPDATE CASCADE") },
  { "ALTER TABLE t_order ADD status text REFERENCES t_status ON DELETE SET NULL",
    four_nodes "ALTER TABLE t_order_# ADD status text REFERENCES t_status ON DELETE SET NULL" },
  { "ALTER TABLE t_order ADD FOREIGN KEY (user_id) REFERENCES t_user", {
    "ds_0: ALTER TABLE t_order_0 ADD FOREIGN KEY (user_id) REFERENCES t_user_0",
    "ds_0: ALTER TABLE t_order_1 ADD FOREIGN KEY (user_id) REFERENCES t_user_0",
    "ds_1: ALTER TABLE t_order_0 ADD FOREIGN KEY (user_id) REFERENCES t_user_1",
    "ds_1: ALTER TABLE t_order_1 ADD FOREIGN KEY (user_id) REFERENCES t_user_1" } },
  { "ALTER TABLE t_user ADD FOREIGN KEY (user_id, up) REFERENCES t_user (user_id, n)",
    two_nodes "ALTER TABLE t_user_# ADD FOREIGN KEY (user_id, up) REFERENCES t_user_# (user_id, n)" },
  { "ALTER TABLE ONLY (t_user) DROP CONSTRAINT IF EXISTS a, ADD n numeric(4, 1), VALIDATE CONSTRAINT b, "
      .. "ALTER CONSTRAINT c DEFERRABLE, DROP CONSTRAINT t_user_pkey",
    two_nodes("ALTER TABLE ONLY (t_user_#) DROP CONSTRAINT IF EXISTS a_t_user_#, ADD n numeric(4, 1), "
      .. "VALIDATE CONSTRAINT b_t_user_#, ALTER CONSTRAINT c_t_user_# DEFERRABLE, DROP CONSTRAINT t_user_#_pkey") },
  { "ALTER TABLE t_order DROP CONSTRAINT t_order_note_key",
    four_nodes "ALTER TABLE t_order_# DROP CONSTRAINT t_order_note_key_t_order_#" },
  { "ALTER TABLE t_user ADD UNIQUE USING INDEX i, CLUSTER ON i, REPLICA IDENTITY USING INDEX i",
    two_nodes("ALTER TABLE t_user_# ADD UNIQUE USING INDEX i_t_user_#, CLUSTER ON i_t_user_#, "
      .. "REPLICA IDENTITY USING INDEX i_t_user_#") },
  { "ALTER TABLE t_user ADD u uuid DEFAULT gen_random_uuid()",
    two_nodes "ALTER TABLE t_user_# ADD u uuid DEFAULT gen_random_uuid()" },
  { "ALTER TABLE t_user RENAME a TO b", two_nodes "ALTER TABLE t_user_# RENAME a TO b" },
  { "ALTER TABLE t_user RENAME CONSTRAINT t_user_pkey TO pk;",
    two_nodes "ALTER TABLE t_user_# RENAME CONSTRAINT t_user_#_pkey TO pk_t_user_#;" },
  only("ds_0", "ALTER TABLE a RENAME TO b"),
  only("ds_1", "ALTER TABLE t_city ADD id serial"),
  only("ds_0", "CREATE SEQUENCE s OWNED BY t_order.order_id"),

  { "CREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS index ON t_user (a)",
    two_nodes "CREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS index_t_user_# ON t_user_# (a)", alone = true },
  { "CREATE INDEX ON t_user (a)", two_nodes "CREATE INDEX ON t_user_# (a)" },
  { "CREATE INDEX IF NOT EXISTS by_city ON t_user (a)", {} },
  { "DROP INDEX CONCURRENTLY IF EXISTS public.by_user",
    four_nodes "DROP INDEX CONCURRENTLY IF EXISTS public.by_user_t_order_#", alone = true },
  { "DROP INDEX by_city, by_user", both("DROP INDEX by_user_t_order_0, by_user_t_order_1",
    "DROP INDEX by_city, by_user_t_order_0, by_user_t_order_1") },
  { "ALTER INDEX by_user RENAME TO i", four_nodes "ALTER INDEX by_user_t_order_# RENAME TO i_t_order_#" },
  { "ALTER INDEX t_user_pkey SET (fillfactor = 70)", two_nodes "ALTER INDEX t_user_#_pkey SET (fillfactor = 70)" },
  { "REINDEX INDEX CONCURRENTLY by_user", four_nodes "REINDEX INDEX CONCURRENTLY by_user_t_order_#", alone = true },
  { "REINDEX (CONCURRENTLY off) TABLE t_user", two_nodes "REINDEX (CONCURRENTLY off) TABLE t_user_#" },

  { "DROP TABLE t_order", four_nodes "DROP TABLE t_order_#" },
  { "DROP TABLE IF EXISTS t_city, public.t_order, t_status, other CASCADE",
    both("DROP TABLE IF EXISTS public.t_order_0, public.t_order_1, t_status, other CASCADE",
      "DROP TABLE IF EXISTS t_city, public.t_order_0, public.t_order_1, t_status CASCADE") },
  { "TRUNCATE ONLY t_order, t_user * RESTART IDENTITY",
    two_nodes "TRUNCATE ONLY t_order_0, ONLY t_order_1, t_user_# * RESTART IDENTITY" },
  only("ds_1", "TRUNCATE t_city, v_city"),
  { "LOCK t_user, t_city IN SHARE MODE", both("LOCK t_user_0 IN SHARE MODE", "LOCK t_user_1, t_city IN SHARE MODE") },
  { "ANALYZE t_user (a, b), t_status", two_nodes "ANALYZE t_user_# (a, b), t_status" },
  { "VACUUM (FULL) t_user", two_nodes "VACUUM (FULL) t_user_#", alone = true },
  { "VACUUM", both "VACUUM", alone = true },
  { "CLUSTER t_user USING i", two_nodes "CLUSTER t_user_# USING i_t_user_#" },
  { "CLUSTER i ON t_user", two_nodes "CLUSTER i_t_user_# ON t_user_#" },

  { "COMMENT ON COLUMN s.t_user.a IS 't_user'", two_nodes "COMMENT ON COLUMN s.t_user_#.a IS 't_user'" },
  { "COMMENT ON INDEX by_user IS NULL", four_nodes "COMMENT ON INDEX by_user_t_order_# IS NULL" },
  { "COMMENT ON CONSTRAINT c ON t_user IS ''", two_nodes "COMMENT ON CONSTRAINT c_t_user_# ON t_user_# IS ''" },
  { "GRANT SELECT (a) ON t_user, t_status TO app", two_nodes "GRANT SELECT (a) ON t_user_#, t_status TO app" },
  everywhere "REVOKE ALL ON ALL TABLES IN SCHEMA public FROM app",
  { "CREATE TRIGGER g AFTER INSERT ON t_user FOR EACH ROW EXECUTE FUNCTION f()",
    two_nodes "CREATE TRIGGER g AFTER INSERT ON t_user_# FOR EACH ROW EXECUTE FUNCTION f()" },
  { "DROP TRIGGER IF EXISTS g ON s.t_user", two_nodes "DROP TRIGGER IF EXISTS g ON s.t_user_#" },
  { "ALTER TRIGGER g ON t_user RENAME TO h", two_nodes "ALTER TRIGGER g ON t_user_# RENAME TO h" },
  { "CREATE POLICY p ON t_user USING (EXISTS (SELECT FROM t_status s WHERE s.a = t_user.a))",
    two_nodes "CREATE POLICY p ON t_user_# USING (EXISTS (SELECT FROM t_status s WHERE s.a = t_user_#.a))" },

  everywhere "CREATE SCHEMA sales",
  everywhere "CREATE TYPE mood AS ENUM ('sad')",
  everywhere "ALTER TYPE pair ADD ATTRIBUTE n int",
  everywhere "CREATE EXTENSION citext",
  everywhere "DROP DOMAIN other CASCADE",
  everywhere "ALTER FUNCTION f() OWNER TO app",
  everywhere "CREATE FUNCTION f() RETURNS bigint RETURN (SELECT count(*) FROM t_status)",
  only("ds_0", "CREATE SEQUENCE s"),
  only("ds_1", "CREATE VIEW v_city AS WITH t_order AS (SELECT 1) SELECT * FROM t_city, t_status, t_order"),
  only("ds_0", "CREATE TABLE snapshot AS SELECT * FROM t_status"),
  only("ds_0", "CREATE VIEW v AS SELECT * FROM t_order, t_city, t_status"),
  only("ds_0", "SELECT * INTO snapshot FROM other"),
  only("ds_0", "DROP MATERIALIZED VIEW IF EXISTS a, b"),
}

local REFUSALS = {
  { "CREATE TABLE t_order (order_id int)", 'lacks its sharding column "user_id"' },
  { "CREATE TEMP TABLE t (a int)", "temporary" },
  { "CREATE TABLE pg_temp.t (a int)", "temporary" },
  { "CREATE TABLE child () INHERITS (t_order)", "parent and child" },
  { "CREATE TABLE t_user (LIKE t_city)", 'needs "t_city" on data source "ds_0"' },
  { "ALTER TABLE t_order RENAME TO x", "rules place it" },
  { "ALTER TABLE t_city SET SCHEMA s", "rules place it" },
  { "ALTER INDEX t_status RENAME TO x", "rules place it" },
  { "ALTER TABLE x RENAME TO t_status", "would not look for it" },
  { "ALTER TABLE t_lead SET SCHEMA sales", "would not look for it" },
  { "ALTER SCHEMA sales RENAME TO s", "rules place tables" },
  { "ALTER TABLE t_order DROP user_id", 'cannot drop "user_id"' },
  { "ALTER TABLE t_order RENAME order_id TO id", 'cannot rename "order_id"' },
  { "ALTER TABLE t_order ALTER order_id TYPE text", 'cannot retype "order_id"' },
  { "ALTER TABLE t_user DROP token", "the rules generate it" },
  { "DROP DOMAIN public.id CASCADE", 'would drop "order_id"' },
  { "ALTER TABLE t_order ADD n int GENERATED ALWAYS AS IDENTITY (START 5)", "repeat across the nodes" },
  { "ALTER TABLE t_order ADD n int DEFAULT 1 + nextval('s')", "repeat across the nodes" },
  { "ALTER TABLE t_order ADD n int DEFAULT ticket()", "repeat across the nodes" },
  { "ALTER TABLE t_status ADD n float DEFAULT random()", "differ between the copies" },
  { "ALTER TABLE t_status ADD n timestamp DEFAULT clock_timestamp()", "differ between the copies" },
  { "ALTER TABLE t_status ADD n timestamp DEFAULT 'now'", "differ between the copies" },
  { "ALTER TABLE t_status ALTER n TYPE timestamptz USING now()", "differ between the copies" },
  { "ALTER TABLE t_user ADD o int REFERENCES t_order", "another node" },
  { "ALTER TABLE t_city ADD u int REFERENCES t_user", "another node" },
  { "ALTER TABLE t_order ADD seller int REFERENCES t_user", "another node" },
  { "ALTER TABLE t_order ADD parent int REFERENCES t_order", "another node" },
  { "ALTER TABLE t_item ADD replaces int REFERENCES t_order", "another node" },
  { "ALTER TABLE t_order ADD city text REFERENCES t_city", 'needs "t_city" on data source "ds_0"' },
  { "ALTER TABLE t_item ADD FOREIGN KEY (order_id) REFERENCES t_order ON DELETE SET NULL", "would change" },
  { "ALTER TABLE t_user ADD FOREIGN KEY (user_id) REFERENCES t_status ON UPDATE CASCADE", "would change" },
  { "CREATE TRIGGER g AFTER INSERT ON t_user EXECUTE FUNCTION f()", "once on each node" },
  { "CREATE POLICY p ON t_user USING (a IN (SELECT a FROM t_order))", 'sharded table "t_order"' },
  { "CREATE POLICY p ON t_user USING (a IN (SELECT t_user.a FROM t_status t_user))", "alias hides" },
  { "CREATE VIEW v_city AS SELECT (SELECT 1 FROM t_order)", 'sharded table "t_order"' },
  { "CREATE VIEW v_city AS SELECT * FROM other", '"other" is on "ds_0"' },
  { "CREATE TABLE t AS WITH d AS (DELETE FROM t_status RETURNING *) TABLE d", "only one copy" },
  { "CREATE RULE r AS ON INSERT TO t DO DELETE FROM t_status", "only one copy" },
  { "CREATE TABLE t AS WITH d AS (DELETE FROM t_order RETURNING *) TABLE d", "cannot write" },
  { "CREATE TABLE t_city AS TABLE t_order", 'sharded table "t_order"' },
  { "CREATE TABLE t_order AS SELECT 1", "a sharded table" },
  { "SELECT * INTO t_city FROM t_order", 'sharded table "t_order"' },
  { "CREATE SCHEMA s CREATE TABLE t_order (a int)", "one by one" },
  { "COPY t_order FROM STDIN", "COPY" },
  { "LISTEN news", "LISTEN" },
  { "DO $$ BEGIN END $$", "DO and CALL" },
  { "CALL p()", "DO and CALL" },
  { "CREATE ROLE r", "whole server" },
  { "DROP SERVER s", "DROP SERVER" },
  { "CHECKPOINT", "CHECKPOINT" },
}

local function lines_of(route)
  local lines = {}
  for i, unit in ipairs(route.units) do lines[i] = unit.source .. ": " .. unit.sql end
  return lines
end

describe("a DDL plan", function()
  local engine = ddl_rules.engine(URLS, SCHEMA)

  for _, case in ipairs(PLANS) do
    it(case[1], function()
      local route = assert(engine:plan(case[1]))
      assert.same(case[2], lines_of(route))
      assert.equal(not case.alone, route.plan.transactional)
    end)
  end

  for _, case in ipairs(REFUSALS) do
    it("refuses " .. case[1], function()
      local _, message, sqlstate = engine:plan(case[1])
      assert.equal("0A000", sqlstate)
      assert.matches(case[2], message, 1, true)
    end)
  end

  it("names the constraint of ON CONFLICT as its node does", function()
    local sql = "INSERT INTO %s (order_id, user_id) VALUES (1, 2) ON CONFLICT ON CONSTRAINT %s DO NOTHING"
    for name, stored in pairs { t_order_pkey = "t_order_1_pkey", once = "once_t_order_1" } do
      local route = assert(engine:plan(sql:format("t_order", name)))
      assert.same(on("ds_0", sql:format("t_order_1", stored)), lines_of(route))
    end
  end)

  it("runs DO where all tables are on one data source", function()
    local lone = ddl_rules.load(("dataSources: { a: { url: %q }, b: { url: %q } }"):format(URLS.ds_0, URLS.ds_1))
    assert.same(on("a", "DO ''"), lines_of(assert(lone:plan "DO ''")))
  end)

  it("lists thousands of physical tables in one statement", function()
    local wide = ddl_rules.load(([[
dataSources: { a: { url: %q } }
rules:
- !SHARDING
  autoTables:
    t: { actualDataSources: a, shardingStrategy: { standard: { shardingColumn: k, shardingAlgorithmName: m } } }
  shardingAlgorithms:
    m: { type: MOD, props: { sharding-count: 9000 } }
]]):format(URLS.ds_0))
    local names = {}
    for i = 1, 9000 do names[i] = "t_" .. i - 1 end
    assert.same(on("a", "DROP TABLE " .. table.concat(names, ", ") .. ", u CASCADE"),
      lines_of(assert(wide:plan "DROP TABLE t, u CASCADE")))
  end)
end)
