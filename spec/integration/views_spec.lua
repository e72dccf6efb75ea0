local Engine = require "moonshard.engine"
local check_routines = require "moonshard.admin.check.routines"
local connections = require "moonshard.pg.connection"
local cursor = require "moonshard.pg.cursor"
local host = require "moonshard.standalone.host"
local process = require "spec.support.process"
local result = require "moonshard.pg.result"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://127.0.0.1:1/ds_0"}
  ds_1: {url: "postgresql://127.0.0.1:1/ds_1"}
plugins: ["@folder@/visible.lua"]
rules:
- !SHARDING
  autoTables:
    acct: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: halves}}}
    card: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: halves}}}
    tag: {shardingStrategy: {standard: {shardingColumn: name, shardingAlgorithmName: hashed}}}
  shardingAlgorithms:
    halves: {type: MOD, props: {sharding-count: 2}}
    hashed: {type: HASH_MOD, props: {sharding-count: 2}}
- !BROADCAST
  tables: [plan]
- !SINGLE
  tables: [ds_1.public.far]
- !ENCRYPT
  tables:
    card:
      columns:
        pan: {cipher: {name: pan_c, encryptorName: sealed}, assistedQuery: {name: pan_a, encryptorName: keyed}}
  encryptors:
    sealed: {type: AES_GCM, props: {key: "@key@"}}
    keyed: {type: HMAC, props: {key: "@key@"}}
- !MASK
  tables:
    person: {columns: {mail: {maskAlgorithm: local}}}
    masked_view: {columns: {note: {maskAlgorithm: local}}}
  maskAlgorithms:
    local: {type: MASK_BEFORE_SPECIAL_CHARS, props: {special-chars: "@", replace-char: "*"}}
]]

local VISIBLE = [[
return { kind = "decorator", name = "visible", before = "sharding", decorate = function(ctx)
  for _, item in ipairs(ctx.statement.tables) do
    if item.node.relname:find "^post" then ctx:restrict(item, ctx:column(item, "n") .. " > 1") end
  end
end }
]]

local SETUP = [[
CREATE TABLE acct (id bigint PRIMARY KEY, n int, note text COLLATE "C");
INSERT INTO acct VALUES (1, 1, 'a'), (2, 2, 'b"\'), (3, 0, NULL), (4, 2, '');
CREATE TABLE tag (name varchar(9), n int); INSERT INTO tag VALUES ('a', 1), ('b', 2);
CREATE TABLE plan (n int); INSERT INTO plan VALUES (1), (1), (2);
CREATE TABLE far (n int); INSERT INTO far VALUES (2);
CREATE TABLE card (id bigint, pan text); INSERT INTO card VALUES (1, '41'), (2, '42');
CREATE TABLE person (id int, mail text); INSERT INTO person VALUES (1, 'ann@x');
CREATE TABLE post (n int); INSERT INTO post VALUES (1), (2);
CREATE VIEW live AS SELECT * FROM acct WHERE n > 0;
CREATE VIEW tally (n, accounts) AS SELECT n, count(*) FROM live GROUP BY 1]]

describe("a query stored under a name", function()
  local w, folder, connection

  -- The plain database on one connection, so that transactions and SET ROLE last.
  local function reference(_, sql, params)
    connection:queue(sql, params)
    connection:flush()
    local reply, failure = connection:read()
    failure = connection:finish() or failure
    if failure then return nil, failure.message, failure.sqlstate end
    return result.raw(cursor.buffered(reply))
  end

  local function same(script)
    for sql in script:gmatch "[^;]+" do w:same(sql) end
  end

  local function run(script)
    for sql in script:gmatch "[^;]+" do assert(w:same(sql)) end
  end

  local function rows(sql)
    return assert(w.session:raw(sql)).rows
  end

  local function refused(sql, cause)
    local _, message, sqlstate = w.session:raw(sql)
    assert.same("0A000", sqlstate, message)
    assert.matches(cause, message, 1, true)
  end

  local function nodes_read(sql)
    local seen, count = {}, 0
    for _, row in ipairs(rows("EXPLAIN " .. sql)) do
      for name in row[1]:gmatch " on (%a+_%d)" do
        if not name:find "^ds_" and not seen[name] then seen[name], count = true, count + 1 end
      end
    end
    return count
  end

  setup(function()
    folder = process.make_folder()
    process.write_file(folder .. "/visible.lua", VISIBLE)
    w = world.new { rules = RULES:gsub("@(%a+)@", { folder = folder, key = ("42"):rep(32) }) }
    connection, w.reference = connections.open(w.server:source("reference", w.reference_database), host), reference
    run(SETUP)
  end)

  teardown(function()
    connection:close()
    w:close()
    process.remove_folder(folder)
  end)

  describe("as a view", function()
    it("answers as on one server", function()
      run [[CREATE VIEW mixed AS SELECT l.id, f.n FROM live l JOIN far f USING (n) UNION SELECT 9, n FROM plan;
        CREATE VIEW plans AS SELECT n FROM plan; TABLE tally; TABLE mixed; TABLE plans;
        SELECT x.a, public.tally.accounts FROM ONLY live x (a) JOIN public.tally USING (n) ORDER BY 1;
        SELECT to_json(live) FROM live WHERE id IN (1, 2, 3) FOR UPDATE OF live;
        WITH acct AS (SELECT 7 AS id), live AS (SELECT * FROM public.live) SELECT * FROM acct, live, tally;
        UPDATE far SET n = n WHERE n IN (SELECT n FROM tally)]]
      assert(w:same("SELECT * FROM live WHERE id = $1", { 2 }))
    end)

    it("is routed by a key inside or outside it", function()
      run "CREATE VIEW one_tag AS SELECT * FROM tag WHERE name = 'a'; TABLE one_tag"
      assert.same({ 2, 1, 1 }, { nodes_read "TABLE live", nodes_read "SELECT * FROM live WHERE id = 2",
        nodes_read "TABLE one_tag" })
    end)

    it("keeps its tables from being changed", function()
      same [[DROP TABLE acct; ALTER TABLE acct DROP n; ALTER TABLE acct ALTER n TYPE text; DROP VIEW live;
        CREATE VIEW wrong AS SELECT nothing FROM acct; TABLE tally;
        BEGIN; ALTER TABLE acct RENAME n TO m; TABLE tally; DROP TABLE acct CASCADE; TABLE tally; ROLLBACK;
        BEGIN; CREATE OR REPLACE VIEW live AS SELECT acct.* FROM acct, tally; TABLE live; ROLLBACK]]
    end)

    it("is read anew when another process changes it", function()
      local other = Engine.new(w.engine.rules, host, {})
      finally(function() other:close() end)
      rows "CREATE VIEW inner_view AS SELECT id FROM acct WHERE id = 1; CREATE VIEW outer_view AS TABLE inner_view"
      assert.same({ { id = 1 } }, other:query "TABLE outer_view")
      rows "CREATE OR REPLACE VIEW inner_view AS SELECT id FROM acct WHERE id = 3"
      assert.same({ { id = 3 } }, other:query "TABLE outer_view")
      rows "DROP VIEW outer_view"
      assert.same("42P01", select(3, other:query "TABLE outer_view"))
    end)

    it("has its columns decrypted and masked", function()
      run [[CREATE VIEW cards (id, number) AS SELECT * FROM card; TABLE cards;
        CREATE VIEW known AS SELECT c.id FROM card c WHERE pan = '41'; TABLE known;
        CREATE VIEW people AS SELECT mail AS address FROM person; CREATE VIEW masked_view AS TABLE acct]]
      assert.same({ { "***@x" } }, rows "TABLE people")
      refused("SELECT id FROM cards WHERE number > '42'", "pan")
      refused("SELECT upper(address) FROM people", "mail")
      refused("CREATE TABLE leaked AS TABLE people", "mail")
      refused("CREATE TABLE leaked AS TABLE cards", "pan")
      refused("CREATE MATERIALIZED VIEW leaked AS TABLE cards", "masked or encrypted")
      refused("TABLE masked_view", "apply it to the view's tables")
      assert.same("42P01", select(3, w.session:raw "TABLE leaked"))
    end)

    it("is not listed as refused by `moonshard check`", function()
      for _, finding in ipairs(check_routines(w.engine)) do assert.not_matches('view "live"', finding.message) end
    end)

    it("is under a user's decorators", function()
      run "CREATE VIEW feed AS TABLE post; CREATE VIEW post_accounts AS TABLE acct"
      assert.same({ { "2" } }, rows "TABLE feed")
      refused("TABLE post_accounts", "apply it to the view's tables")
    end)

    it("passes a write on to the rows of its table that it shows", function()
      run [[BEGIN; CREATE VIEW brief AS SELECT n, id FROM live l WHERE l.n < 2 OR l.id = 4;
        INSERT INTO live VALUES (5, 0, 'e'), (6, 1, 'f') RETURNING *; INSERT INTO brief (id, n) VALUES (7, 1);
        UPDATE live SET note = 'x' WHERE id = 3 OR id = 2 RETURNING live.*; TABLE acct;
        UPDATE public.brief SET id = public.brief.id + 11 RETURNING id; TABLE acct;
        CREATE VIEW whole AS TABLE acct;
        INSERT INTO whole AS l VALUES (3, 5) ON CONFLICT (id) DO UPDATE SET n = l.n + excluded.n RETURNING n;
        WITH gone AS (DELETE FROM brief b USING far WHERE b.n = far.n RETURNING b.id) TABLE gone;
        DELETE FROM live WHERE n IN (SELECT n FROM tally WHERE accounts > 1); TABLE acct;
        DELETE FROM live; TABLE acct; ROLLBACK]]
    end)

    it("refuses a write that would mean something else on its table", function()
      run [[CREATE VIEW part AS SELECT n, id FROM acct; CREATE VIEW swapped (n, id) AS SELECT id, n FROM acct;
        CREATE VIEW checked AS TABLE live WITH CHECK OPTION; CREATE VIEW top AS SELECT * FROM acct LIMIT 1;
        CREATE VIEW preset AS TABLE acct; ALTER VIEW preset ALTER n SET DEFAULT 7]]
      for _, sql in ipairs {
        "INSERT INTO part VALUES (8, 9)", "UPDATE part SET note = ''", "DELETE FROM part WHERE note = 'a'",
        "DELETE FROM part RETURNING *", "UPDATE swapped SET n = 9", "INSERT INTO checked VALUES (9, 0)",
        "DELETE FROM top", "INSERT INTO preset (id) VALUES (9)", "DELETE FROM part USING plan p NATURAL JOIN far "
          .. "WHERE part.note = 'a'", "MERGE INTO live USING far ON true WHEN MATCHED THEN DELETE",
        "INSERT INTO live VALUES (3, 5) ON CONFLICT (id) DO UPDATE SET n = 1", "UPDATE live SET n = DEFAULT",
      } do
        refused(sql, "write to the table itself")
      end
      local upsert = "INSERT INTO live VALUES (3, 5) ON CONFLICT ON CONSTRAINT acct_pkey DO NOTHING"
      assert.same("42704", select(3, w.session:raw(upsert)))
    end)

    it("is written through in any form only if one data source has its table", function()
      run "CREATE TABLE near (n int); CREATE VIEW nearby AS TABLE near; INSERT INTO nearby VALUES (1); TABLE near"
      run "CREATE VIEW copies AS TABLE plan"
      refused("DELETE FROM tally", "write to the table itself")
      refused("BEGIN; LOCK live", "lock its tables")
      rows "ROLLBACK"
      refused("INSERT INTO copies VALUES (1)", "only one copy")
    end)

    it("hides rows from conditions behind security_barrier", function()
      run "CREATE VIEW fenced WITH (security_barrier) AS SELECT n FROM acct WHERE n::text::int::text::int > 0"
      assert.same(3, #rows "SELECT * FROM fenced WHERE 1 / n >= 0")
    end)

    it("needs the privileges that one server asks for, and never lends its owner's", function()
      w:on("ds_0", "CREATE ROLE view_reader")
      finally(function() same "RESET ROLE" end)
      same "GRANT SELECT ON acct TO view_reader; SET ROLE view_reader; TABLE live; RESET ROLE"
      run "GRANT SELECT ON live TO view_reader; SET ROLE view_reader; TABLE live"
      run "RESET ROLE; GRANT DELETE ON acct TO view_reader; SET ROLE view_reader"
      refused("DELETE FROM live", "a privilege is missing")
      w:on("ds_0", "REVOKE SELECT ON live FROM view_reader")
      assert.same("42501", select(3, w.session:raw "TABLE live"))
      run [[RESET ROLE; CREATE VIEW tags AS TABLE tag; GRANT SELECT ON tags TO view_reader; SET ROLE view_reader]]
      refused("TABLE tags", "owner's privileges")
      run [[RESET ROLE; GRANT SELECT ON tag TO view_reader; ALTER TABLE tag ENABLE ROW LEVEL SECURITY;
        SET ROLE view_reader]]
      refused("TABLE tags", "owner's privileges")
      run "RESET ROLE; ALTER VIEW tags SET (security_invoker = true); SET ROLE view_reader; TABLE tags"
    end)
  end)

  describe("as a table", function()
    it("is filled from all nodes", function()
      run [[CREATE TABLE report (a) AS SELECT id, note, 'x' AS x FROM live WITH DATA; TABLE report;
        CREATE TABLE IF NOT EXISTS report AS TABLE acct; TABLE report;
        CREATE TABLE IF NOT EXISTS bare AS TABLE acct WITH NO DATA; TABLE bare;
        WITH a AS (TABLE acct) SELECT sum(n) INTO UNLOGGED TABLE total FROM a WHERE id IN (1, 2); TABLE total]]
      assert(w:same("CREATE TABLE chosen AS SELECT id FROM acct WHERE n = $1", { 2 }))
    end)

    it("is not left behind by a failure", function()
      same "CREATE TABLE failed AS SELECT 1 / n FROM acct; TABLE failed"
    end)
  end)

  describe("as a materialized view", function()
    it("keeps its rows until it is refreshed", function()
      run [[CREATE MATERIALIZED VIEW kept (k) AS SELECT id, note, ARRAY[n], n::numeric(4, 1) AS f FROM live;
        CREATE UNIQUE INDEX ON kept (k); INSERT INTO acct VALUES (5, 5, 'e'); TABLE kept;
        REFRESH MATERIALIZED VIEW CONCURRENTLY kept; SELECT * FROM kept JOIN acct ON id = k;
        DELETE FROM acct WHERE id = 5; REFRESH MATERIALIZED VIEW kept; SELECT pg_collation_for(note), * FROM kept]]
      assert.has_error(function() w:on("ds_0", "REFRESH MATERIALIZED VIEW kept") end)
      same "REFRESH MATERIALIZED VIEW kept WITH NO DATA; TABLE kept; DROP MATERIALIZED VIEW kept"
    end)

    it("may start empty, and depends on its tables", function()
      same [[CREATE MATERIALIZED VIEW later AS SELECT n FROM tag WHERE n > 9 WITH NO DATA; TABLE later;
        REFRESH MATERIALIZED VIEW later; TABLE later; ALTER TABLE tag DROP n; REFRESH MATERIALIZED VIEW acct_none]]
    end)
  end)
end)
