-- The catalog shows the logical schema, through the shell tables on the default source.
local Engine = require "moonshard.engine"
local config = require "moonshard.config"
local cqueues = require "cqueues"
local host = require "moonshard.standalone.host"
local process = require "spec.support.process"
local sandbox = require "moonshard.sandbox.postgres"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: { url: "postgresql://localhost/a", username: u }
  ds_1: { url: "postgresql://localhost/b", username: u }
rules:
- !SHARDING
  tables:
    t_acct:
      actualDataNodes: ds_${0..1}.t_acct_${0..1}
      tableStrategy: { standard: { shardingColumn: tenant, shardingAlgorithmName: by_table } }
    t_doc:
      actualDataNodes: ds_${0..1}.t_doc_${0..1}
      tableStrategy: { standard: { shardingColumn: tenant, shardingAlgorithmName: by_table } }
    t_card:
      actualDataNodes: ds_${0..1}.t_card
    t_root:
      actualDataNodes: ds_0.t_root_0, ds_1.t_root_1
    t_long_named:
      actualDataNodes: ds_0.t_long_named_0, ds_1.t_long_named_1
    t_note:
      actualDataNodes: ds_${0..1}.t_note
    t_same:
      actualDataNodes: ds_${0..1}.t_same
  bindingTables: ["t_acct,t_doc"]
  defaultDatabaseStrategy: { standard: { shardingColumn: tenant, shardingAlgorithmName: by_source } }
  shardingAlgorithms:
    by_source: { type: INLINE, props: { algorithm-expression: "ds_${tenant % 2}" } }
    by_table: { type: MOD, props: { sharding-count: 2 } }
- !BROADCAST
  tables: [t_plan]
- !ENCRYPT
  encryptors:
    aes: { type: AES, props: { aes-key-value: secret, digest-algorithm-name: SHA-1 } }
    md5: { type: MD5 }
  tables:
    t_card:
      columns:
        card:
          cipher: { name: card_cipher, encryptorName: aes }
          assistedQuery: { name: card_lookup, encryptorName: md5 }
        note: { cipher: { name: note_cipher, encryptorName: aes } }
- !SINGLE
  tables: [ds_1.t_far]
  defaultDataSource: ds_0
]]

local TABLES = "('t_acct', 't_doc', 't_same', 't_plan', 't_far')"
local SCHEMA = {
  "CREATE TABLE t_plan (id int PRIMARY KEY)",
  [[CREATE TABLE t_acct (tenant int PRIMARY KEY, name varchar(20) COLLATE "C" NOT NULL DEFAULT 'it''s',
    plan int REFERENCES t_plan ON DELETE CASCADE, twice int GENERATED ALWAYS AS (tenant * 2) STORED,
    CONSTRAINT positive CHECK (tenant > 0))]],
  "CREATE TABLE t_doc (tenant int REFERENCES t_acct, title text)",
  "CREATE INDEX by_name ON t_acct (lower(name)) WHERE plan > 0",
  "CREATE TABLE t_same (tenant int UNIQUE)",
  "CREATE TABLE t_far (id int PRIMARY KEY, plan int REFERENCES t_plan)",
}

describe("the logical catalog", function()
  local w

  local function same_catalog()
    w:same([[SELECT table_name, column_name, data_type, is_nullable, column_default, collation_name, is_generated,
      row_number() OVER (PARTITION BY table_name ORDER BY ordinal_position)
      FROM information_schema.columns WHERE table_name IN ]] .. TABLES)
    w:same("SELECT indexname, indexdef FROM pg_indexes WHERE tablename IN " .. TABLES)
    w:same([[SELECT relname, conname, pg_get_constraintdef(k.oid)
      FROM pg_constraint k JOIN pg_class c ON c.oid = conrelid
      WHERE contype <> 'n' AND relname <> 't_same' AND relname IN ]] .. TABLES)
  end

  local function direct_error(sql)
    local ok, failure = pcall(w.on, w, "ds_0", sql)
    assert.is_false(ok, sql)
    return tostring(failure)
  end

  setup(function() w = world.new { rules = RULES } end)
  teardown(function() w:close() end)

  before_each(function()
    w:same "DROP TABLE IF EXISTS t_plan, t_acct, t_doc, t_same, t_far"
    for _, sql in ipairs(SCHEMA) do assert(w:same(sql)) end
  end)

  it("follows DDL, also when that is rolled back or fails", function()
    assert(w.session:raw "BEGIN; ALTER TABLE t_doc ADD gone int; DROP TABLE t_far; ROLLBACK")
    same_catalog()
    for _, sql in ipairs {
      "ALTER TABLE t_acct ADD note text, ADD at timestamptz DEFAULT now(), ALTER name TYPE varchar(30)",
      "ALTER TABLE t_acct RENAME note TO memo", "ALTER INDEX by_name RENAME TO by_lower",
      "ALTER TABLE t_acct RENAME CONSTRAINT positive TO above_zero", "CREATE INDEX ON t_doc (title)",
      "CREATE INDEX CONCURRENTLY by_memo ON t_acct (memo)", "DROP INDEX CONCURRENTLY by_memo",
      "ALTER TABLE t_far ADD n int, DISABLE TRIGGER USER", "COMMENT ON TABLE t_acct IS 'accounts'",
      "INSERT INTO t_far VALUES (1)", "ALTER TABLE t_far ADD m int NOT NULL", "CREATE TABLE t_acct (tenant int)",
      "DROP INDEX by_lower, t_doc_title_idx", "DROP TABLE t_acct", "DROP TABLE t_plan CASCADE",
    } do
      w:same(sql)
      same_catalog()
    end
    w:same "SELECT obj_description('t_acct'::regclass), to_regclass('t_far'), to_regclass('t_plan')"
  end)

  it("has shells that fail when used directly, and bear maintenance", function()
    for _, sql in ipairs {
      "SELECT count(*) FROM t_acct", "SELECT * FROM ONLY t_far", "DELETE FROM t_doc", "UPDATE t_doc SET title = 'a'",
      "INSERT INTO t_doc VALUES (1)", "DO $$ BEGIN PERFORM FROM t_acct WHERE tenant = 1; END $$",
    } do
      assert.matches("is an empty shell", direct_error(sql))
    end
    for _, sql in ipairs { "ANALYZE", "VACUUM FULL t_acct", "REINDEX TABLE t_acct" } do w:on("ds_0", sql) end
  end)

  it("lets a table that shells refer to be changed and truncated", function()
    for _, sql in ipairs {
      "INSERT INTO t_plan VALUES (1), (2), (3)", "DELETE FROM t_plan WHERE id = 1",
      "UPDATE t_plan SET id = 4 WHERE id = 2", "TRUNCATE t_plan, t_acct, t_doc, t_far", "TRUNCATE t_plan CASCADE",
    } do
      assert(w:same(sql))
    end
  end)

  it("makes missing shells, and repairs stale ones, before DDL", function()
    w:on("ds_0", "DROP TABLE t_acct, t_doc")
    w:on("ds_0", "ALTER TABLE t_far DROP id, ADD stale int")
    w:same "ALTER TABLE t_doc ADD n int"
    w:same "ALTER TABLE t_far DROP plan"
    same_catalog()
    assert.matches("is an empty shell", direct_error "TABLE t_acct")
  end)

  it("keeps no lock on a repaired shell while its DDL waits for a transaction", function()
    w:on("ds_0", "ALTER TABLE t_doc ADD stale int")
    local holder, loop = w.engine:session(), cqueues.new()
    finally(function() holder:close() end)
    assert(holder:raw "BEGIN; SET LOCAL statement_timeout = '5s'; DELETE FROM t_doc")
    loop:wrap(function() assert(w.session:raw "ALTER TABLE t_doc ADD second int") end)
    loop:wrap(function()
      local waiting = "SELECT FROM pg_locks WHERE NOT granted AND mode = 'AccessExclusiveLock'"
      for _ = 1, 200 do
        if w:on("ds_0", waiting).rows[1] then break end
        cqueues.sleep(0.005)
      end
      assert(holder:raw "ALTER TABLE t_doc ADD first int; COMMIT")
    end)
    assert(loop:loop())
    assert(w:reference "ALTER TABLE t_doc ADD first int, ADD second int")
    same_catalog()
  end)

  it("rebuilds a partitioned table, which no transaction can", function()
    finally(function() w:same "DROP TABLE logbook" end)
    for _, sql in ipairs {
      "CREATE TABLE logbook (n int PRIMARY KEY) PARTITION BY RANGE (n)",
      "CREATE TABLE rest PARTITION OF logbook DEFAULT",
      "REINDEX TABLE logbook", "REINDEX INDEX logbook_pkey", "CLUSTER logbook USING logbook_pkey",
    } do
      assert(w:same(sql))
    end
  end)

  it("makes missing shells when the catalog is read, even in a read-only transaction", function()
    w:on("ds_0", "DROP TABLE t_acct, t_doc, t_far")
    assert(w.session:raw "BEGIN READ ONLY")
    w:same "SELECT to_regclass('t_far'), 't_doc'::regclass"
    assert(w.session:raw "COMMIT")
    same_catalog()
  end)

  it("lets a role that only reads query a catalog without shells", function()
    w:on("ds_0", "DROP TABLE t_acct, t_doc, t_far")
    local role = w.reference_database .. "_reader"
    w:on("ds_0", ("CREATE ROLE %s LOGIN PASSWORD 'secret' IN ROLE pg_read_all_data"):format(role))
    local urls = {}
    for key, source in pairs { a = "ds_0", b = "ds_1" } do
      urls[key] = ("%s:%d/%s"):format(w.server.host, w.server.port, w.engine.rules.source_named[source].database)
    end
    local rules = RULES:gsub("localhost/(%a)", urls):gsub("username: u", "username: " .. role .. ", password: secret")
    local reader = Engine.new(config.parse(rules, "spec/fixtures/inline.yaml"), host, {})
    finally(function() reader:close() end)
    local sql = "SELECT count(*)::int AS n FROM pg_tables WHERE tablename IN ('t_plan', 't_acct')"
    assert.equal(1, assert(reader:query(sql))[1].n)
    w:same(sql)
    assert.equal(2, assert(reader:query(sql))[1].n)
  end)

  it("gives errors the logical names, and leaves values alone", function()
    w:same "INSERT INTO t_acct (tenant) VALUES (1)"
    w:same "INSERT INTO t_doc VALUES (1)"
    for _, sql in ipairs {
      "INSERT INTO t_acct (tenant) VALUES (1)", "INSERT INTO t_acct (tenant) VALUES (0)", "DELETE FROM t_acct",
      "UPDATE t_acct SET name = NULL", "INSERT INTO t_doc VALUES (3)", "CREATE TABLE t_doc (tenant int)",
      "CREATE INDEX by_name ON t_acct (name)", "ALTER TABLE t_doc DROP missing", "SELECT ('t_acct' || '_0')::int",
      "DROP TABLE t_acct",
    } do
      local _, expected = w:reference(sql)
      assert.same(expected, (select(2, w.session:raw(sql))))
    end
    local _, failure = pcall(w.session.cursor, w.session, "DELETE FROM t_acct", false)
    assert.same({ 'Key (tenant)=(1) is still referenced from table "t_doc".', "t_doc", "t_doc_tenant_fkey" },
      { failure.detail, failure.reported.t, failure.reported.n })
  end)

  it("gives errors the logical name of a constraint that was shortened on the nodes", function()
    local name = ("n"):rep(54)
    assert(w:same(("CREATE TABLE t_long_named (tenant int CONSTRAINT %s CHECK (tenant > 0))"):format(name)))
    finally(function() w:same "DROP TABLE t_long_named" end)
    local _, message = w.session:raw "INSERT INTO t_long_named VALUES (0)"
    assert.matches('constraint "' .. name .. '"', message)
  end)

  it("lists physical tables only under a source hint", function()
    for _, sql in ipairs {
      "SELECT table_name FROM information_schema.tables WHERE table_schema = 'public' OR table_name = 't_doc_0'",
      "SELECT relname, count(*) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace AND nspname = 'public' "
        .. "GROUP BY c.oid ORDER BY 1",
      "SELECT t.tablename, indexname FROM pg_tables t LEFT JOIN pg_indexes USING (tablename) WHERE tablename ~ '^t_'",
      "SELECT EXISTS (SELECT FROM pg_catalog.pg_indexes WHERE pg_catalog.pg_indexes.tablename = 't_acct_0')",
    } do
      assert(w:same(sql))
    end
    local sql = "SELECT tablename FROM pg_tables WHERE tablename = 't_acct_0'"
    assert.same({}, w.session:raw(sql).rows)
    w.session:hint { source = "ds_0" }
    finally(function() w.session:hint() end)
    assert.same({ { "t_acct_0" } }, w.session:raw(sql).rows)
  end)

  it("refuses a partitioned sharded table", function()
    w:same "DROP TABLE t_doc"
    assert.equal("0A000", select(3, w.session:raw "CREATE TABLE t_doc (tenant int, n int) PARTITION BY LIST (n)"))
  end)

  it("does not let a function find no rows in a shell that its transaction has locked", function()
    local block = "DO $$ BEGIN LOCK t_acct; PERFORM count(*) FROM t_acct; END $$"
    assert.matches("is an empty shell", tostring(select(2, pcall(w.on, w, "ds_0", block))))
  end)

  it("analyzes whole databases that share a server", function()
    finally(function() assert(w.session:raw "RESET statement_timeout") end)
    assert(w.session:raw "SET statement_timeout = '60s'")
    assert(w.session:raw "ANALYZE")
  end)

  it("gives the size of a table or an index as that of all its nodes", function()
    local function value(sql) return tonumber(assert(w.session:raw(sql)).rows[1][1]) end
    local function on_nodes(measure, pattern)
      local sql = ("SELECT coalesce(sum(%s(oid)), 0) FROM pg_class WHERE relname ~ '%s'"):format(measure, pattern)
      return tonumber(w:on("ds_0", sql).rows[1][1]) + tonumber(w:on("ds_1", sql).rows[1][1])
    end
    local tables = on_nodes("pg_total_relation_size", "^t_acct_[01]$")
    assert.is_true(tables > 0)
    assert.equal(tables, value "SELECT pg_total_relation_size('t_acct')")
    assert.equal(tables, value [[SELECT sum(pg_catalog.pg_total_relation_size(c.oid)) FROM pg_class c
      WHERE pg_table_size(oid) >= 0 AND relname = 't_acct']])
    assert.equal(on_nodes("pg_table_size", "^t_acct_[01]_pkey$"), value "SELECT pg_table_size('t_acct_pkey')")
    assert.equal(on_nodes("pg_table_size", "^t_plan$") / 2, value "SELECT pg_table_size('t_plan')")
    assert.equal(0, value "/* SHARDINGSPHERE_HINT: DATA_SOURCE_NAME=ds_0 */ SELECT pg_relation_size('t_acct')")
    for _, sql in ipairs { "SELECT reltuples FROM (TABLE pg_class) c", "SELECT relpages FROM pg_class, t_acct",
      "SELECT j.reltuples FROM (pg_class JOIN pg_namespace n ON n.oid = relnamespace) j",
      "SELECT pg_table_size('t_acct') FROM t_acct", "SELECT * FROM pg_table_size('t_acct')" } do
      assert.equal("0A000", select(3, w.session:raw(sql)), sql)
    end
  end)

  it("lists neither the nodes' sequences and constraints nor what guards a shell", function()
    assert(w:same "ALTER TABLE t_doc ADD COLUMN counted serial")
    for _, sql in ipairs {
      "SELECT relname FROM pg_class WHERE relkind = 'S' AND relnamespace = 'public'::regnamespace",
      "SELECT sequencename FROM pg_sequences WHERE schemaname = 'public'",
      "SELECT sequence_name FROM information_schema.sequences WHERE sequence_schema = 'public'",
      "SELECT conname FROM pg_constraint WHERE connamespace = 'public'::regnamespace AND contype = 'p'",
      "SELECT tgname FROM pg_trigger WHERE NOT tgisinternal", "SELECT stxname FROM pg_statistic_ext",
    } do assert(w:same(sql)) end
    assert(w:same "ALTER TABLE t_doc DROP COLUMN counted")
  end)

  it("refuses to give a shell's statistics as the table's", function()
    for _, sql in ipairs {
      "SELECT n_live_tup FROM pg_stat_user_tables", "TABLE pg_catalog.pg_statio_all_indexes",
      "SELECT to_json(s) FROM pg_stat_xact_user_tables s",
    } do
      assert.equal("0A000", select(3, w.session:raw(sql)), sql)
      assert(w.session:raw("/* SHARDINGSPHERE_HINT: DATA_SOURCE_NAME=ds_0 */ " .. sql))
    end
    assert.equal(1, #assert(w.session:raw "SELECT relid FROM pg_stat_user_tables WHERE relname = 't_acct'").rows)
  end)

  it("gives the statistics of a table that is whole on the default source", function()
    local function sqlstate(sql) return (select(3, w.session:raw(sql))) end
    local sql = "SELECT n_live_tup FROM pg_stat_user_tables WHERE schemaname = 'public' AND relname = '%s'"
    assert.equal(1, #assert(w.session:raw(sql:format "t_plan")).rows)
    for _, name in ipairs { "t_acct", "t_acct_0", "t_acct_pkey", "t_far", "t_same" } do
      assert.equal("0A000", sqlstate(sql:format(name)), name)
    end
    assert.equal("0A000", sqlstate(sql:format "t_plan" .. " OR true"))
  end)

  it("estimates the rows of a table or an index as those of all its nodes", function()
    local estimates = "SELECT relname, reltuples FROM pg_class WHERE relname ~ '^t_(acct|same|plan|far)' "
      .. "ORDER BY reltuples, 1"
    for _, sql in ipairs {
      "SELECT reltuples, c.relpages FROM pg_class c WHERE oid = 't_doc'::regclass",
      "INSERT INTO t_plan VALUES (1), (2)", "INSERT INTO t_acct (tenant) SELECT generate_series(1, 9)",
      "INSERT INTO t_same VALUES (1), (2), (3)", "INSERT INTO t_far VALUES (1)",
      "ANALYZE t_plan, t_acct, t_same, t_far", estimates, "SELECT sum(reltuples) FROM (" .. estimates .. ") e",
    } do assert(w:same(sql)) end
    assert.same({ { "t" } }, w.session:raw("SELECT relpages > 1 FROM pg_class WHERE relname = 't_acct'").rows)
  end)

  it("lists the engine's own schema only under a source hint, or once it holds a user's table", function()
    for _, sql in ipairs {
      "SELECT nspname FROM pg_namespace WHERE nspname !~ '^pg_'", "SELECT proname FROM pg_proc WHERE oid >= 16384",
      "SELECT schema_name FROM information_schema.schemata WHERE schema_name !~ '^pg_'",
      "SELECT typname FROM pg_type WHERE oid >= 16384", "SELECT tablename FROM pg_tables WHERE schemaname !~ '^pg_'",
    } do assert(w:same(sql)) end
    local sql = "SELECT relname FROM pg_class c, pg_namespace n WHERE n.oid = relnamespace AND nspname = 'moonshard'"
    assert.is_true(#w.session:raw("/* SHARDINGSPHERE_HINT: DATA_SOURCE_NAME=ds_0 */ " .. sql).rows > 0)
    w:on("ds_0", "CREATE TABLE moonshard.mine ()")
    finally(function() w:on("ds_0", "DROP TABLE moonshard.mine") end)
    assert.same({ { "mine" } }, w.session:raw(sql).rows)
  end)

  it("shows a foreign key of a table with no shell as referring to the logical table", function()
    assert(w:same "CREATE TABLE t_root (tenant int PRIMARY KEY)")
    assert(w:same "CREATE TABLE t_note (tenant int REFERENCES t_root ON DELETE CASCADE)")
    finally(function() w:same "DROP TABLE t_note, t_root" end)
    for _, sql in ipairs {
      [[SELECT confrelid::regclass, conindid::regclass, pg_get_constraintdef(oid, true) FROM pg_constraint
        WHERE confrelid = 't_root'::regclass]],
      "SELECT confrelid::regclass, count(*) FROM pg_constraint WHERE contype = 'f' GROUP BY confrelid",
      "SELECT constraint_name, unique_constraint_name FROM information_schema.referential_constraints",
      "SELECT constraint_name, table_name FROM information_schema.constraint_column_usage WHERE table_name ~ '^t_'",
    } do assert(w:same(sql)) end
  end)

  it("shows encrypted columns as they were declared, unless a source is hinted", function()
    assert(w:same "CREATE TABLE t_card (tenant int, card varchar(19) NOT NULL, note text)")
    finally(function() w:same "DROP TABLE t_card" end)
    local names = "SELECT attname FROM pg_attribute WHERE attrelid = 't_card'::regclass AND attnum > 0 ORDER BY attnum"
    for _, sql in ipairs {
      names,
      [[SELECT column_name, data_type, is_nullable, character_maximum_length, character_octet_length
        FROM information_schema.columns WHERE table_name = 't_card' ORDER BY ordinal_position]],
      [[SELECT a.attname, format_type(atttypid, atttypmod) FROM pg_class c LEFT JOIN pg_catalog.pg_attribute a
        ON attrelid = c.oid AND attname = 'card' WHERE relname = 't_card' GROUP BY attrelid, attnum]],
      "SELECT information_schema.columns.column_name FROM information_schema.columns WHERE table_name = 't_card'",
      "SELECT attname FROM (TABLE pg_attribute) a WHERE attrelid = 't_card'::regclass",
      "SELECT column_name FROM (TABLE information_schema.columns) a WHERE table_name = 't_card'",
    } do
      assert(w:same(sql))
    end
    assert.same({ { "tenant" }, { "card_cipher" }, { "card_lookup" }, { "note_cipher" } },
      assert(w.session:raw("/* SHARDINGSPHERE_HINT: DATA_SOURCE_NAME=ds_0 */ " .. names)).rows)
  end)

  it("has shells that survive a dump and a restore", function()
    local server, copy = w.server, w.server:fresh_database()
    local script = '"$1/pg_dump" "$2" | "$1/psql" -q -v ON_ERROR_STOP=1 "$3" && echo restored'
    local source = server:url(w.engine.rules.source_named.ds_0.database)
    assert.matches("restored", process.run({ "sh", "-c", script, "sh", server.bin, source, server:url(copy) }).stdout)
    assert.matches("is an empty shell", tostring(select(2, pcall(server.query, server, copy, "TABLE t_acct"))))
  end)

  it("needs no two-phase commit for a single table of another source", function()
    local server = sandbox.start { settings = { max_prepared_transactions = 0 } }
    for _, name in ipairs { "a", "b" } do server:create_database(name) end
    local rules = RULES:gsub('{ url: "postgresql://localhost/(%a)", username: u }', function(name)
      return ('{ url: "%s" }'):format(server:url(name))
    end)
    local engine = Engine.new(config.parse(rules, "spec/fixtures/inline.yaml"), host, {})
    finally(function()
      engine:close()
      server:stop()
    end)
    assert(engine:query "CREATE TABLE t_far (id int)")
    assert(engine:query "BEGIN; ALTER TABLE t_far ADD n int; INSERT INTO t_far VALUES (1, 2); COMMIT")
    assert.equal(2, assert(engine:query "SELECT relnatts FROM pg_class WHERE relname = 't_far'")[1].relnatts)
    assert(engine:query "DROP TABLE t_far")
    assert.equal(0, #assert(engine:query "SELECT 1 FROM pg_class WHERE relname = 't_far'"))
  end)

  it("leaves a plain table of that name alone", function()
    w:on("ds_0", "DROP TABLE t_far")
    w:on("ds_0", "CREATE TABLE t_far AS SELECT 7 AS id")
    w:same "ALTER TABLE t_far DROP id"
    w:same "DROP TABLE t_far"
    assert.same({ { "7" } }, w:on("ds_0", "TABLE t_far").rows)
    w:on("ds_0", "DROP TABLE t_far")
  end)
end)
