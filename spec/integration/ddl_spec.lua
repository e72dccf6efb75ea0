-- DDL and the catalog against real PostgreSQL.
local catalog = require "moonshard.catalog"
local ddl_rules = require "spec.support.ddl_rules"
local dispatchers = require "moonshard.exec.dispatcher"
local introspect = require "moonshard.exec.catalog.introspect"
local null = require "moonshard.util.null"
local postgres = require "spec.support.postgres"
local schema_file = require "moonshard.catalog.schema_file"
local shape = require "moonshard.ffi.shape"

local function statements_of(script)
  local list = {}
  for i, span in ipairs(shape.split(script)) do list[i] = script:sub(span.start + 1, span.stop) end
  return list
end

local function open(server)
  local databases = { ds_0 = server:fresh_database(), ds_1 = server:fresh_database() }
  return ddl_rules.engine { ds_0 = server:url(databases.ds_0), ds_1 = server:url(databases.ds_1) }, databases
end

local function run(engine, script)
  for _, sql in ipairs(statements_of(script)) do assert(engine:query(sql)) end
end

local function live(engine, store)
  return introspect.catalog(dispatchers.new(engine.pools), engine.rules, store or catalog.new())
end

local function by_first_column(a, b)
  return a.columns[1] < b.columns[1]
end

describe("DDL on PostgreSQL", function()
  local server = postgres.shared()
  local engine, databases

  before_each(function() engine, databases = open(server) end)
  after_each(function() engine:close() end)

  local function relations_on(source)
    local sql = "SELECT string_agg(relname, ' ' ORDER BY relname) FROM pg_class WHERE relnamespace = 2200"
    return server:query(databases[source], sql).rows[1][1]
  end

  it("runs ANALYZE, CLUSTER and REINDEX in a read-only session", function()
    run(engine, "CREATE TABLE t_status (id int PRIMARY KEY); INSERT INTO t_status VALUES (1)")
    local session = engine:session()
    run(session, [[
      SET default_transaction_read_only = on; ANALYZE t_status; CLUSTER t_status USING t_status_pkey;
      REINDEX TABLE t_status]])
    assert.equal("25006", select(3, session:query "TRUNCATE t_status"))
    session:close()
    local analyzed = "SELECT count(*) FROM pg_stats WHERE tablename = 't_status'"
    assert.same({ { "1" } }, server:query(databases.ds_1, analyzed).rows)
  end)

  it("refuses a CASCADE that would take a sharding column from a table off the search path", function()
    run(engine, [[
      CREATE SCHEMA app; CREATE SCHEMA "Types"; CREATE EXTENSION citext; CREATE COLLATION "Types".plain FROM "C";
      CREATE TYPE "Types".mood AS ENUM ('1'); CREATE DOMAIN "Types".id AS "Types".mood;
      CREATE TYPE "Types".size AS ENUM ('s'); CREATE FUNCTION first_id() RETURNS "Types".mood RETURN NULL::"Types".mood;
      ALTER DOMAIN "Types".id SET DEFAULT first_id();
      CREATE TABLE app.t_user (user_id "Types".id, size "Types".size);
      CREATE TABLE app.t_order (user_id citext, order_id text COLLATE "Types".plain)]])
    for _, sql in ipairs {
      'DROP TYPE "Types".size, "Types".mood CASCADE', 'DROP DOMAIN IF EXISTS gone, "Types".id CASCADE',
      'DROP COLLATION "Types".plain CASCADE', 'DROP SCHEMA "Types" CASCADE', "DROP EXTENSION citext CASCADE",
      [[ALTER TYPE "Types".mood RENAME VALUE '1' TO '2']], 'DO $$BEGIN DROP DOMAIN "Types".id CASCADE; END$$',
      "DROP FUNCTION first_id CASCADE", "DROP ROUTINE public.first_id() CASCADE",
    } do
      local _, message, sqlstate = engine:query(sql)
      assert.equal("0A000", sqlstate, sql)
      assert.matches(sql:find "^ALTER" and "t_user.user_id places rows" or "is a sharding column of", message, 1, true)
    end
    assert.equal("42704", select(3, engine:query "DROP TYPE gone CASCADE"))
    run(engine, [[
      ALTER TYPE "Types".size RENAME VALUE 's' TO 'm'; DROP TYPE "Types".size CASCADE;
      DROP SCHEMA IF EXISTS gone CASCADE; DROP FUNCTION IF EXISTS app.first_id CASCADE;
      SELECT user_id, order_id FROM app.t_order]])
    assert.same({ "user_id" }, server:query(databases.ds_1, [[
      SELECT string_agg(attname, ' ') FROM pg_attribute
      WHERE attrelid = 'app.t_user_1'::regclass AND attnum > 0 AND NOT attisdropped]]).rows[1])
    run(engine, 'DROP SCHEMA "Types", app CASCADE; DROP EXTENSION citext CASCADE')
  end)

  it("says why a foreign key without the sharding column misses a row that exists", function()
    run(engine, [[
      CREATE TABLE t_order (order_id bigint PRIMARY KEY, user_id bigint, UNIQUE (user_id, order_id));
      CREATE TABLE t_item (order_id bigint REFERENCES t_order, user_id bigint);
      INSERT INTO t_order VALUES (1, 1)]])
    local session = engine:session()
    finally(function() session:close() end)
    local function hint(sql) return select(2, pcall(session.cursor, session, sql)).hint end
    assert.matches('leaves out the sharding column "user_id"', hint "INSERT INTO t_item VALUES (1, 2)")
    run(engine, "ALTER TABLE t_item DROP CONSTRAINT t_item_order_id_fkey, "
      .. "ADD FOREIGN KEY (user_id, order_id) REFERENCES t_order (user_id, order_id)")
    assert.is_nil(hint "INSERT INTO t_item VALUES (1, 2)")
  end)

  it("succeeds and fails as one PostgreSQL does", function()
    local long = ("é"):rep(30)
    local script = ([[
      CREATE TABLE t_status (status text PRIMARY KEY);
      CREATE TABLE t_user (user_id bigint PRIMARY KEY, token uuid, name text CHECK (t_user.name <> ''));
      CREATE TABLE t_order (order_id bigint PRIMARY KEY, user_id bigint REFERENCES t_user,
        status text REFERENCES t_status, n int, CONSTRAINT once UNIQUE (user_id, order_id));
      CREATE TABLE t_order (order_id bigint, user_id bigint);
      CREATE TABLE t_item (LIKE t_order INCLUDING INDEXES, CONSTRAINT fk FOREIGN KEY (order_id) REFERENCES t_order);
      CREATE TABLE t_city (city text, status text REFERENCES t_status);
      INSERT INTO t_user (user_id) VALUES (1), (2);
      INSERT INTO t_order VALUES (1, 1), (2, 1), (3, 2);
      INSERT INTO t_order VALUES (4, 3);
      INSERT INTO t_order VALUES (1, 1) ON CONFLICT ON CONSTRAINT t_order_pkey DO NOTHING;
      INSERT INTO t_order VALUES (1, 1) ON CONFLICT ON CONSTRAINT once DO NOTHING;
      INSERT INTO t_item VALUES (9, 1);
      CREATE INDEX i ON t_order (n); CREATE INDEX i ON t_order (n); CREATE INDEX i ON t_user (name);
      CREATE INDEX i ON t_city (city); CREATE INDEX IF NOT EXISTS i ON t_city (city);
      ALTER TABLE t_user ADD CONSTRAINT i UNIQUE (name);
      CREATE INDEX c ON t_city (city); ALTER INDEX i RENAME TO c; ALTER INDEX i RENAME TO j;
      COMMENT ON INDEX j IS 'x'; CLUSTER t_order USING j; REINDEX INDEX CONCURRENTLY j;
      DROP INDEX i; DROP INDEX IF EXISTS i; DROP INDEX j, i; DROP INDEX j, c; DROP INDEX c;
      CREATE INDEX ON t_order (n); CREATE INDEX t_order_n_idx ON t_order (n); DROP INDEX t_order_n_idx;
      CREATE INDEX t_order_n_idx ON t_order (n); DROP INDEX CONCURRENTLY public.t_order_n_idx;
      CREATE INDEX @_a ON t_order (n); CREATE INDEX @_b ON t_order (n); DROP INDEX @_a; DROP INDEX @_a; DROP INDEX @_b;
      CREATE UNIQUE INDEX u ON t_order (n); ALTER TABLE t_order ADD CONSTRAINT v UNIQUE USING INDEX u;
      DROP INDEX v; ALTER TABLE t_order RENAME CONSTRAINT v TO w; ALTER TABLE t_order DROP CONSTRAINT v;
      ALTER TABLE t_order DROP CONSTRAINT w, DROP CONSTRAINT t_order_status_fkey;
      ALTER TABLE t_user DROP CONSTRAINT t_user_name_check;
      ALTER TABLE t_order RENAME n TO m; SELECT m FROM t_order; SELECT n FROM t_order;
      CREATE SCHEMA sales; CREATE TYPE sales.mood AS ENUM ('sad');
      CREATE TABLE sales.t_lead (user_id int, mood sales.mood); CREATE INDEX l ON sales.t_lead (mood);
      CREATE INDEX l ON t_user (name); DROP INDEX sales.l; DROP INDEX l; DROP SCHEMA sales; DROP SCHEMA sales CASCADE;
      CREATE TABLE "Mixed" (user_id int); CREATE INDEX "M" ON "Mixed" (user_id); DROP INDEX "M"; DROP TABLE "Mixed";
      CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
      CREATE TRIGGER g BEFORE UPDATE ON t_order FOR EACH ROW EXECUTE FUNCTION keep(); DROP TRIGGER g ON t_order;
      CREATE POLICY p ON t_order USING (t_order.m > 0); DROP POLICY p ON t_order;
      GRANT SELECT ON t_order, t_city TO PUBLIC; ANALYZE t_order (m), t_city; VACUUM t_order, t_status;
      LOCK t_order; LOCK t_order, t_city;
      CREATE VIEW v_city AS SELECT * FROM t_city; SELECT * FROM v_city; DROP VIEW v_city;
      TRUNCATE t_order; TRUNCATE t_order, t_item; TRUNCATE t_user CASCADE;
      DROP TABLE t_user; DROP TABLE t_city, missing; DROP TABLE t_status, t_user, t_city, t_order, t_item
    ]]):gsub("@", long)
    local plain, failures = server:fresh_database(), 0
    for _, sql in ipairs(statements_of(script)) do
      local ok, failure = pcall(server.query, server, plain, sql)
      local _, message, sqlstate = engine:query(sql)
      assert.equal(not ok and failure.sqlstate or nil, sqlstate, sql .. ": " .. tostring(message or failure))
      failures = failures + (ok and 0 or 1)
    end
    assert.is_true(failures > 15 and failures < 30)
    assert.same({ null, null }, { relations_on "ds_0", relations_on "ds_1" })
  end)

  it("changes no node when one fails", function()
    server:query(databases.ds_1, "CREATE TABLE t_order_1 ()")
    assert.equal("42P07", select(3, engine:query "CREATE TABLE t_order (order_id int, user_id int)"))
    assert.equal(null, relations_on "ds_0")
    assert.equal("t_order_1", relations_on "ds_1")
  end)

  it("finds names that were made on the shards directly", function()
    for i, source in ipairs { "ds_0", "ds_1" } do
      server:query(databases[source], ("CREATE TABLE t_user_%d (user_id int CONSTRAINT pk PRIMARY KEY)"):format(i - 1))
    end
    run(engine, "COMMENT ON INDEX pk IS 'x'; ALTER TABLE t_user DROP CONSTRAINT pk")
    assert.same({ "t_user t_user_0", "t_user_1" }, { relations_on "ds_0", relations_on "ds_1" })
  end)

  it("reads the same tables from a schema file as from the server", function()
    local script = [[
      CREATE COLLATION nocase (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
      CREATE DOMAIN code AS varchar(8) COLLATE "C" NOT NULL DEFAULT current_user;
      CREATE DOMAIN subcode AS code;
      CREATE TABLE a (id serial, b bigint NOT NULL DEFAULT 7, c char, d numeric(12, 2), e decimal(5), f numeric(3, -2),
        g timestamp(0) with time zone, h double precision, i varchar(4)[], j text COLLATE nocase, k subcode UNIQUE,
        l int GENERATED ALWAYS AS IDENTITY, m bigint GENERATED ALWAYS AS (b + 1) STORED, n bit varying(3), o bpchar,
        p interval day to second(2), q time, r float(10), s uuid UNIQUE DEFERRABLE, gone int, t interval(3), u bit,
        PRIMARY KEY (b, id));
      CREATE UNIQUE INDEX partial ON a (c) WHERE b > 0;
      CREATE UNIQUE INDEX covering ON a (d, e) INCLUDE (f);
      CREATE INDEX computed ON a (lower(j), b);
      CREATE INDEX dropped ON a (h); DROP INDEX dropped;
      CREATE INDEX ON a (gone, h);
      ALTER TABLE a DROP gone, ADD v boolean DEFAULT true, ALTER h TYPE numeric, ALTER b DROP DEFAULT,
        ALTER c SET NOT NULL, DROP CONSTRAINT a_k_key;
      ALTER TABLE a RENAME e TO ee;
      CREATE TABLE b (LIKE a INCLUDING DEFAULTS INCLUDING IDENTITY);
      ALTER TABLE ONLY public.b ADD CONSTRAINT b_pk PRIMARY KEY (s);
      CREATE TABLE c (own int) INHERITS (b);
      ALTER TABLE c RENAME TO d;
    ]]
    run(engine, script)
    local declared, served = schema_file.parse(script, "schema.sql"), live(engine)
    for _, name in ipairs { "a", "b", "d" } do
      local expected, found = served:get(nil, name), declared:get("public", name)
      for i, column in ipairs(expected.columns) do
        column.type_oid, column.domain, column.sequences = nil, nil, nil
        if column.default == "CURRENT_USER" then column.default = "current_user" end
        assert.same(column, found.columns[i])
      end
      found.given_names = nil
      table.sort(expected.indexes, by_first_column)
      table.sort(found.indexes, by_first_column)
      expected.text, expected.stamp, expected.declared_types, expected.checked_at = nil, nil, nil, nil
      expected.null_row, expected.stamps, expected.relatives, expected.unique_indexes = nil, nil, nil, nil
      assert.same(expected, found)
    end
    local a = served:get(nil, "a")
    assert.same({ "b", "id" }, a.primary_key)
    local k = a.column_named.k
    assert.same({ "varchar", 12, '"C"' }, { k.type, k.typmod, k.collation })
    assert.is_false(a.column_named.j.deterministic)
  end)

  it("reads sequences, views and system tables, and keeps only what exists", function()
    run(engine, "CREATE SEQUENCE s; CREATE VIEW v AS SELECT 1 AS one; CREATE TABLE bare ()")
    local store = catalog.new()
    local served = live(engine, store)
    assert.equal("S", served:get(nil, "s").kind)
    assert.equal(23, served:get("public", "v").column_named.one.type_oid)
    assert.equal("pg_catalog", served:get(nil, "pg_class").schema)
    assert.same({}, served:get(nil, "bare").columns)
    assert.is_false(served:get(nil, "it's \"not\" there"))
    assert.is_false(served:get(nil, "t_order"))
    assert.is_nil(store:get(nil, "t_order"))
    assert.equal(served:get(nil, "s"), store:get(nil, "s"))
  end)

  it("knows functions, also those made after it loaded them", function()
    local served = live(engine)
    for name in ("sum unnest random now rank generate_series nextval"):gmatch "%S+" do
      for flag, value in pairs(catalog.new():routine(name)) do
        if value then assert.is_true(served:routine(name)[flag], name .. " " .. flag) end
      end
    end
    assert.is_nil(served:routine "late")
    server:query(databases.ds_0, "CREATE FUNCTION late() RETURNS SETOF int LANGUAGE sql AS 'SELECT 1'")
    local late = served:routine "late"
    late.stamp = nil
    assert.same({ aggregate = false, returns_set = true, volatile = true, stable = false, builtin = false }, late)
  end)

  it("asks another data source when the first is down", function()
    run(engine, "CREATE TABLE t_user (user_id int PRIMARY KEY)")
    local stopped = require("moonshard.sandbox.postgres").start {}
    local url = stopped:url "gone"
    stopped:stop()
    local half = ddl_rules.engine { ds_0 = url, ds_1 = server:url(databases.ds_1) }
    assert.same({ t_user_pkey = "made" }, live(half):get(nil, "t_user").name_forms)
    assert.is_true(live(half):routine("sum").aggregate)
    assert.equal("08001", postgres.failure_of(function() live(half):get(nil, "other") end).sqlstate)
    half:close()
  end)
end)
