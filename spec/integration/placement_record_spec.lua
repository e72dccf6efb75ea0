local cqueues = require "cqueues"
local moonshard = require "moonshard"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local sandbox = require "moonshard.sandbox.postgres"

local RULES = [[
rules:
- !SHARDING
  tables:
    t:
      actualDataNodes: ds_${0..1}.t
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}
  childTables:
    child: {parent: t, joinKey: t_id, parentKey: id}
  shardingAlgorithms:
    by_id: {type: MOD, props: {sharding-count: 2}}
- !BROADCAST
  tables: [copied]
]]

local function edited(text, ...)
  local pieces = { ... }
  for i = 1, #pieces, 2 do
    local count
    text, count = text:gsub(pieces[i]:gsub("%p", "%%%0"), (pieces[i + 1]:gsub("%%", "%%%%")))
    assert(count > 0, pieces[i])
  end
  return text
end

local JUMP = edited(RULES, "MOD", "JUMP_HASH")

-- A table `u` that one algorithm spreads over some physical tables.
local function rules_of_u(nodes, algorithm)
  return ([[
rules:
- !SHARDING
  tables:
    u:
      actualDataNodes: "%s"
      tableStrategy: {standard: {shardingColumn: k, shardingAlgorithmName: it}}
  shardingAlgorithms:
    it: %s
]]):format(nodes, algorithm)
end

describe("the databases' record of the rules", function()
  local server, folder, a, b, spare, engines

  local function on(database, sql) return server:query(database, sql) end

  -- Each place is a database's name, or a URL.
  local function file(rules, places, prefix)
    local lines = { "dataSources:" }
    for i, place in ipairs(places or { a, b }) do
      lines[i + 1] = ("  %s%d: {url: '%s', maxPoolSize: 2}"):format(prefix or "ds_", i - 1,
        place:find "/" and place or server:url(place))
    end
    return process.write_file(folder .. "/rules.yaml", table.concat(lines, "\n") .. "\n" .. rules)
  end

  local function open(...)
    engines[#engines + 1] = assert(moonshard.load(file(...)))
    return engines[#engines]
  end

  local function command(name, ...)
    return process.run { "build/moonshard", name, file(...), name == "check" and "--connect" or nil }
  end

  local function count(engine, from)
    return assert(engine:query("SELECT count(*)::int AS n FROM " .. (from or "t")))[1].n
  end

  local function refuses(engine, why, sql)
    local rows, message, sqlstate = engine:query(sql or "SELECT * FROM t WHERE id = 1")
    assert.same({ nil, "0A000" }, { rows, sqlstate }, message)
    assert.matches(why, message, 1, true)
  end

  local function fails_check(why, ...)
    local outcome = command("check", ...)
    assert.equal(1, outcome.status)
    assert.matches(why, outcome.stderr, 1, true)
  end

  local function filled()
    local engine = open(RULES)
    assert(engine:query [[CREATE TABLE t (id int PRIMARY KEY, n int); CREATE TABLE copied (id int PRIMARY KEY);
      CREATE TABLE child (t_id int); INSERT INTO t SELECT g, g + 1 FROM generate_series(1, 20) g;
      INSERT INTO copied VALUES (1); INSERT INTO child VALUES (1), (2)]])
    return engine
  end

  local function fill_directly()
    for i, database in ipairs { a, b } do
      on(database, ("CREATE TABLE t AS SELECT id FROM generate_series(%d, 19, 2) id"):format(i - 1))
    end
  end

  local function versions()
    local sql = "SELECT coalesce(max(version), 0) FROM moonshard.placement_v1 WHERE table_name = 't'"
    return { tonumber(on(a, sql).rows[1][1]), tonumber(on(b, sql).rows[1][1]) }
  end

  local function rename(from, to)
    on("postgres", ("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '%s'"):format(from))
    on("postgres", ("ALTER DATABASE %s RENAME TO %s"):format(from, to))
  end

  lazy_setup(function()
    server, folder = postgres.shared(), process.make_folder()
    a, b, spare = server:fresh_database(), server:fresh_database(), server:fresh_database()
  end)
  lazy_teardown(function() process.remove_folder(folder) end)
  before_each(function() engines = {} end)
  after_each(function()
    for _, engine in ipairs(engines) do engine:close() end
    for _, database in ipairs { a, b, spare } do
      on(database, "DROP SCHEMA IF EXISTS public, moonshard, tenant CASCADE")
      on(database, "CREATE SCHEMA public GRANT USAGE ON SCHEMA public TO PUBLIC")
    end
  end)

  it("refuses the tables whose rule has changed, and only those", function()
    local engine = filled()
    assert.equal(0, command("check", RULES).status)
    for why, rules in pairs {
      ["it was sharded on id by MOD, and these rules make it sharded on id by JUMP_HASH"] = JUMP,
      ["sharded on n by MOD"] = edited(RULES, "shardingColumn: id", "shardingColumn: n"),
      ["other settings"] = edited(RULES, "sharding-count: 2", "sharding-count: 1"),
      ["it is on 2 data sources, and these rules give it 1"] = edited(RULES, "ds_${0..1}.t", "ds_0.t"),
      ["ds_0.t holds rows of it"] = edited(RULES, "ds_${0..1}.t", "ds_${0..1}.t_new"),
    } do
      assert(engine:reload(file(rules)))
      refuses(engine, why)
      refuses(engine, why, "INSERT INTO t VALUES (21, 0)")
      refuses(engine, why, "ALTER TABLE t ADD COLUMN extra int")
      refuses(engine, why, "SELECT * FROM child WHERE t_id = 1")
      assert.equal(1, count(engine, "copied"))
    end
    fails_check("JUMP_HASH", JUMP)
    assert(engine:reload(file(RULES)))
    assert.same({ 20, { 1, 1 } }, { count(engine), versions() })
  end)

  it("guards a table from its creation, before it has rows", function()
    assert(open(RULES):query "CREATE TABLE t (id int)")
    refuses(open(JUMP), "JUMP_HASH", "INSERT INTO t VALUES (1)")
  end)

  it("notices swapped URLs, one database under two names, and a stranger's database", function()
    filled()
    for _, database in ipairs { a, b } do on(database, "CREATE TABLE plain (id int)") end
    refuses(open(RULES, { b, a }), "swapped")
    refuses(open(RULES, { b, a }), "swapped", "SELECT * FROM plain")
    fails_check("swapped", RULES, { b, a })
    refuses(open(RULES, { a, a }), "are one database", "INSERT INTO copied VALUES (2)")
    fails_check("are one database", RULES, { a, a })
    on(spare, "CREATE TABLE t (id int PRIMARY KEY, n int)")
    refuses(open(RULES, { a, spare }), "is a URL wrong?")
  end)

  it("notices a table that the rules leave out, and a source without its copies", function()
    filled()
    local without = edited(RULES, "[copied]", "[]")
    refuses(open(without), "make it a single table", "INSERT INTO copied VALUES (2)")
    refuses(open(without), "make it a single table", "DROP TABLE copied")
    fails_check('"public.copied" is broadcast, but these rules leave it out', without)
    local wider = open(RULES, { a, b, spare })
    refuses(wider, "copies on 2 data sources", "CREATE TABLE IF NOT EXISTS copied (id int PRIMARY KEY)")
    assert.equal(20, count(wider))
    on(spare, "CREATE TABLE copied (id int PRIMARY KEY)")
    refuses(wider, "copies on 2 data sources", "SELECT * FROM copied")
    assert.equal(1, command("adopt", RULES, { a, b, spare }).status)
    on(spare, "INSERT INTO copied VALUES (1)")
    assert.equal(0, command("adopt", RULES, { a, b, spare }).status)
    assert.equal(1, count(wider, "copied"))
  end)

  it("lets another application keep other tables in the same databases", function()
    filled()
    local other = rules_of_u("ds_0.u_0, ds_1.u_1", "{type: MOD, props: {sharding-count: 2}}")
    assert(open(other, { b, a }):query "CREATE TABLE u (k int); INSERT INTO u VALUES (1), (2)")
    assert.same({ 0, 0 }, { command("check", other, { b, a }).status, command("check", RULES).status })
  end)

  it("needs no step for renamed sources and algorithms, another spelling, or a restored dump", function()
    filled()
    assert.equal(20, count(open(edited(RULES, "ds_", "shard_", "by_id", "other"), nil, "shard_")))
    assert.equal(20, count(open(edited(RULES, "MOD, props: {sharding-count: 2}",
      "INLINE, props: {algorithm-expression: 'ds_${id % 2}'}"))))
    local dump = process.run { server.bin .. "/pg_dump", server:url(b) }
    local restore = process.run({ server.bin .. "/psql", "-vON_ERROR_STOP=1", server:url(spare) }, dump.stdout)
    assert.equal(0, restore.status, restore.stderr)
    assert.equal(20, count(open(RULES, { a, spare })))
    refuses(open(RULES, { spare, a }), "swapped")
  end)

  it("needs no step for a new month, and keeps old rules off it once it has rows", function()
    local function months(nodes, zone)
      return rules_of_u(nodes, ([[{type: INTERVAL, props: {datetime-pattern: "yyyy-MM-dd HH:mm:ss", zone: "%s",
        datetime-lower: "2025-01-01 00:00:00", datetime-upper: "2025-12-01 00:00:00",
        datetime-interval-unit: Months, sharding-suffix-pattern: yyyyMM}}]]):format(zone or "UTC"))
    end
    local old, new = months "ds_0.u_${202501..202502}", months "ds_0.u_${202501..202502}, ds_1.u_202503"
    assert(open(old):query "CREATE TABLE u (k timestamptz); INSERT INTO u VALUES ('2025-01-31 23:30:00+00')")
    refuses(open(months("ds_0.u_${202501..202502}", "+01:00")), "ds_0.u_202501 holds rows", "SELECT * FROM u")
    assert(open(new):query "CREATE TABLE IF NOT EXISTS u (k timestamptz)")
    assert(open(new):query "INSERT INTO u VALUES ('2025-03-05 00:00:00+00')")
    refuses(open(old), "it is on 2 data sources", "SELECT * FROM u")
    assert.equal(1, count(open(months "ds_0.u_202501, ds_1.u_202503"), "u WHERE k < '2025-02-01 00:00:00+00'"))
  end)

  it("stops a running host at the first row of a month that it lacks", function()
    local function months(last)
      return rules_of_u(("ds_0.u_${202501..%d}"):format(last), [[{type: INTERVAL, props: {datetime-pattern: yyyy-MM-dd,
        datetime-lower: 2025-01-01, datetime-upper: 2025-12-01, datetime-interval-unit: Months,
        sharding-suffix-pattern: yyyyMM}}]])
    end
    local old, new = open(months(202502)), open(months(202503))
    assert(old:query "CREATE TABLE u (k date); INSERT INTO u VALUES ('2025-01-31')")
    assert.equal(1, count(old, "u"))
    assert(new:query "CREATE TABLE IF NOT EXISTS u (k date)")
    assert.equal(1, count(new, "u"))
    assert.equal(1, count(old, "u"))
    assert(new:query "INSERT INTO u VALUES ('2025-03-05')")
    refuses(old, "ds_0.u_202503 holds rows", "SELECT * FROM u WHERE k = '2025-03-05'")
  end)

  it("needs no step for a LIST value or a boundary that no row has", function()
    local function listed(values)
      return rules_of_u("ds_0.u_a, ds_1.u_b", ("{type: LIST, props: {sharding-values: '%s', default-target: u_b}}")
        :format(values))
    end
    assert(open(listed "de=u_a"):query "CREATE TABLE u (k text); INSERT INTO u VALUES ('de'), ('it')")
    on(b, "INSERT INTO u_b SELECT 'rest' FROM generate_series(1, 50000) UNION ALL SELECT 'rare'")
    assert.equal(1, count(open(listed "de=u_a, fr=u_a"), "u WHERE k = 'de'"))
    refuses(open(listed "de=u_a, fr=u_a, rare=u_a"), "ds_1.u_b holds rows", "SELECT * FROM u")
    assert(open(listed "de=u_a, fr=u_a"):query "DROP TABLE u")
    local function bounded(last, bounds)
      return rules_of_u(("ds_0.u_${0..%d}"):format(last),
        ("{type: BOUNDARY_RANGE, props: {sharding-ranges: '%s'}}"):format(bounds))
    end
    assert(open(bounded(1, "100")):query "CREATE TABLE u (k int); INSERT INTO u VALUES (99), (100)")
    assert.equal(1, count(open(bounded(2, "100, 200")), "u WHERE k = 100"))
    refuses(open(bounded(2, "101, 200")), "ds_0.u_1 holds rows", "SELECT * FROM u")
  end)

  it("needs no step for a new day, however large the other days' tables are", function()
    local function days(last)
      return rules_of_u(("ds_0.u_${20250101..%d}"):format(last), [[{type: INTERVAL, props: {
        datetime-pattern: yyyy-MM-dd, datetime-lower: "2025-01-01", datetime-upper: "2099-01-01",
        sharding-suffix-pattern: yyyyMMdd}}]])
    end
    assert(open(days(20250102)):query "CREATE TABLE u (k timestamp)")
    on(a, "INSERT INTO u_20250101 SELECT date '2025-01-01' + g * interval '1 ms' FROM generate_series(0, 100000) g")
    assert(open(days(20250103)):query "CREATE TABLE IF NOT EXISTS u (k timestamp)")
    assert.equal(100001, count(open(days(20250102)), "u"))
    assert(open(days(20250103)):query "INSERT INTO u VALUES ('2025-01-03')")
    refuses(open(days(20250102)), "ds_0.u_20250103 holds rows of it", "SELECT * FROM u")
  end)

  it("reads the rows when a changed expression takes keys that it cannot guess", function()
    local function by(expression)
      return rules_of_u("ds_0.u_de, ds_0.u_fr",
        ('{type: INLINE, props: {algorithm-expression: "%s"}}'):format(expression))
    end
    assert(open(by "u_${k.substring(9, 11)}"):query "CREATE TABLE u (k text); INSERT INTO u VALUES ('customer-de-fr')")
    assert.equal(1, count(open(by "u_${k[9..10]}"), "u"))
    refuses(open(by "u_${k[12..13]}"), "ds_0.u_de holds rows", "SELECT * FROM u")
  end)

  it("follows a plugin whose directory changes", function()
    local directory = { [1] = 0, [2] = 1, [987654] = 1 }
    moonshard.register {
      kind = "algorithm", name = "record_spec_directory",
      new = function() return { exact = function(key) return directory[key] end } end,
    }
    local rules = rules_of_u("ds_0.u_0, ds_1.u_1", "{type: record_spec_directory, props: {token: secret}}")
    assert(open(rules):query "CREATE TABLE u (k int); INSERT INTO u VALUES (1), (2), (987654)")
    assert.same({}, on(a, "SELECT FROM moonshard.placement_v1 WHERE record::text LIKE '%secret%'").rows)
    directory[3] = 0
    assert.equal(3, count(open(rules), "u"))
    for _, key in ipairs { 2, 987654 } do
      directory[key] = 0
      refuses(open(rules), "ds_1.u_1 holds rows", "SELECT * FROM u")
      directory[key] = 1
    end
  end)

  it("takes on tables that it has never seen, if a sample fits", function()
    fill_directly()
    refuses(open(JUMP), "holds rows that these rules would not look for there")
    fails_check("would not look for", JUMP)
    assert.equal(20, count(open(RULES)))
    assert.same({ 1, 1 }, versions())
    on(a, "CREATE TABLE copied AS SELECT 1 AS id")
    refuses(open(RULES), '"ds_1" has no copy', "SELECT * FROM copied")
    on(b, "CREATE TABLE copied (id int)")
    refuses(open(RULES), "hold different rows", "SELECT * FROM copied")
  end)

  it("works for a read-only role, with or without a record", function()
    fill_directly()
    on(a, "CREATE ROLE record_spec_reader LOGIN PASSWORD 'secret'")
    local urls = {}
    for i, database in ipairs { a, b } do
      on(database, "GRANT SELECT ON t TO record_spec_reader")
      urls[i] = ("postgresql://record_spec_reader:secret@%s:%d/%s"):format(server.host, server.port, database)
    end
    assert.equal(20, count(open(RULES, urls)))
    refuses(open(JUMP, urls), "would not look for")
    assert.matches("GRANT SELECT, INSERT, UPDATE ON moonshard.placement_v1", command("check", RULES, urls).stderr)
    count(open(RULES))
    assert.equal(20, count(open(RULES, urls)))
    refuses(open(JUMP, urls), "it was sharded on id by MOD")
  end)

  it("lets racing first uses agree, and finishes what a crash left half done", function()
    fill_directly()
    local loop, counts = cqueues.new(), {}
    for i = 1, 4 do
      local engine = open(RULES)
      loop:wrap(function() counts[i] = count(engine) end)
    end
    assert(loop:loop())
    assert.same({ { 20, 20, 20, 20 }, { 1, 1 } }, { counts, versions() })
    on(b, "DELETE FROM moonshard.placement_v1")
    assert.equal(20, count(open(RULES)))
    assert.same({ 1, 1 }, versions())
  end)

  it("forgets a table that is dropped, or whose creation is rolled back", function()
    local first = open(RULES)
    assert(first:query "BEGIN; CREATE TABLE t (id int); INSERT INTO t VALUES (1), (2); ROLLBACK")
    local session = open(JUMP):session()
    assert(session:query "CREATE TABLE t (id int); INSERT INTO t VALUES (1), (2), (3)")
    session:close()
    local again = "BEGIN; DROP TABLE t; CREATE TABLE t (id int); INSERT INTO t VALUES (1), (2); "
    assert(open(RULES):query(again .. "ROLLBACK"))
    refuses(open(RULES), "it was sharded on id by JUMP_HASH")
    assert(open(RULES):query(again .. "COMMIT"))
    refuses(open(JUMP), "it was sharded on id by MOD")
    for _, database in ipairs { a, b } do on(database, "DROP TABLE t") end
    assert(open(JUMP):query "CREATE TABLE t (id int)")
    refuses(open(RULES), "it was sharded on id by JUMP_HASH")
  end)

  it("keeps a record for each schema", function()
    local session = open(RULES):session()
    assert(session:query "CREATE SCHEMA tenant")
    assert(session:query "SET search_path = tenant")
    assert(session:query "CREATE TABLE t (id int)")
    session:close()
    session = open(JUMP):session()
    assert(session:query "CREATE TABLE t (id int)")
    assert(session:query "SET search_path = tenant")
    assert.equal("0A000", select(3, session:query "SELECT * FROM t"))
    on(b, "INSERT INTO tenant.t VALUES (1)")
    assert.matches("tenant.t: misplaced", command("adopt", JUMP).stdout, 1, true)
    on(b, "TRUNCATE tenant.t")
    assert.equal(0, command("adopt", JUMP).status)
    assert(session:query "SELECT * FROM t")
    session:close()
  end)

  it("works without a source that is down, and compares that when it is back", function()
    filled():close()
    rename(b, "record_spec_away")
    local engine = open(RULES)
    assert.equal(1, count(engine, "t WHERE id = 2"))
    on(spare, "CREATE TABLE t (id int PRIMARY KEY, n int)")
    rename(spare, b)
    refuses(engine, "is a URL wrong?")
    refuses(engine, "is a URL wrong?", "SELECT * FROM t WHERE id = 2")
    rename(b, spare)
    rename("record_spec_away", b)
    assert.equal(1, count(engine, "t WHERE id = 1"))
  end)

  it("notices on a new connection that a URL has come to lead elsewhere", function()
    local engine = filled()
    for _ = 1, 3 do assert.equal(1, #engine:query "SELECT * FROM t WHERE id = 1") end
    on(spare, "CREATE TABLE t (id int PRIMARY KEY, n int)")
    rename(b, "record_spec_away")
    rename(spare, b)
    finally(function()
      rename(b, spare)
      rename("record_spec_away", b)
    end)
    refuses(engine, "is a URL wrong?")
  end)

  it("refuses no statement on another table when a new connection finds a mismatch", function()
    local engine = filled()
    assert(engine:query "CREATE TABLE plain (id int)")
    assert.same({ 20, 0 }, { count(engine), count(engine, "plain") })
    on(a, [[UPDATE moonshard.placement_v1 SET version = 9, record = record || '{"kind": "broadcast"}'
      WHERE table_name = 't']])
    on(a, "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = current_database() "
      .. "AND pid <> pg_backend_pid()")
    assert.equal(0, count(engine, "plain"))
    refuses(engine, "do not match its databases", "SELECT * FROM t WHERE id = 2")
  end)

  it("stops a running host before `adopt` returns", function()
    local old = filled()
    for _ = 1, 8 do assert.equal(1, #old:query("SELECT * FROM t WHERE id = $1", 1)) end
    assert(old:query "TRUNCATE t, child")
    assert(old:query("SELECT * FROM t WHERE id = $1", 1))
    assert.equal(0, command("adopt", JUMP).status)
    assert.equal("0A000", select(3, old:query("SELECT * FROM t WHERE id = $1", 1)))
    refuses(old, "JUMP_HASH", "INSERT INTO t VALUES (1, 1)")
  end)

  describe("when an edit gives a key another place", function()
    local function listed(values)
      return open(rules_of_u("ds_0.u_a, ds_1.u_b",
        ("{type: LIST, props: {sharding-values: '%s', default-target: u_b}}"):format(values)))
    end

    it("stops a running host, even in a transaction, before the new rules are used", function()
      local old = listed "de=u_a"
      assert(old:query "CREATE TABLE u (k text)")
      local session = old:session()
      assert(session:query "BEGIN; SELECT * FROM u WHERE k = 'fr'")
      assert(listed "de=u_a, fr=u_a":query "INSERT INTO u VALUES ('it')")
      assert.equal("0A000", select(3, session:query "SELECT * FROM u WHERE k = 'fr'"))
      session:close()
      refuses(old, "reload this host", "INSERT INTO u VALUES ('fr')")
    end)

    it("keeps the old rules if their host stores that key meanwhile", function()
      local old, new, loop = listed "de=u_a", listed "de=u_a, fr=u_a", cqueues.new()
      assert(old:query "CREATE TABLE u (k text)")
      local session = old:session()
      assert(session:query "BEGIN; INSERT INTO u VALUES ('fr')")
      loop:wrap(function() refuses(new, "ds_1.u_b holds rows", "SELECT * FROM u") end)
      loop:wrap(function()
        while not on(b, "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'u_b'::regclass").rows[1] do
          cqueues.sleep(0.05)
        end
        assert(session:query "COMMIT")
      end)
      assert(loop:loop(20))
      session:close()
      assert.equal(1, count(old, "u WHERE k = 'fr'"))
    end)
  end)

  it("is replaced by `adopt` once every row has been moved", function()
    filled()
    local shifted = edited(RULES, "MOD, props: {sharding-count: 2}",
      "INLINE, props: {algorithm-expression: 'ds_${id == 20 ? 1 : id % 2}'}")
    refuses(open(shifted), "moonshard adopt")
    local outcome = command("adopt", shifted)
    assert.same({ 1, { 1, 1 } }, { outcome.status, versions() })
    assert.matches("(id)=(20) is in ds_0.t", outcome.stdout, 1, true)
    on(a, "DELETE FROM t WHERE id = 20")
    on(b, "INSERT INTO t VALUES (20, 21)")
    outcome = command("adopt", shifted)
    assert.same({ 0, { 3, 3 } }, { outcome.status, versions() }, outcome.stderr)
    assert.equal(1, count(open(shifted), "t WHERE id = 20"))
    refuses(open(RULES), "INLINE")
    local single = edited(shifted, "[copied]", "[]")
    assert.matches("ds_1.copied holds rows", command("adopt", single).stderr)
    on(b, "DROP TABLE copied")
    assert.equal(0, command("adopt", single).status)
    assert.equal(1, count(open(single), "copied"))
  end)

  it("reads from no replica that follows another primary or has been promoted", function()
    filled()
    local standby = sandbox.start { replica_of = server }
    finally(function() standby:stop() end)
    local rules = edited(RULES, "ds_${0..1}.t", "g${0..1}.t") .. [[
- !READWRITE_SPLITTING
  dataSourceGroups:
    g0: {writeDataSourceName: ds_0, readDataSourceNames: [ds_2]}
    g1: {writeDataSourceName: ds_1, readDataSourceNames: [ds_3]}
]]
    local function port(engine)
      return assert(engine:query "SELECT inet_server_port() AS port FROM t WHERE id = 2")[1].port
    end
    local crossed, right = { a, b, standby:url(b), standby:url(a) }, { a, b, standby:url(a), standby:url(b) }
    assert.equal(server.port, port(open(rules, crossed)))
    fails_check('"ds_2": it is listed as a replica of "g0", but does not follow', rules, crossed)
    local engine = open(rules, right)
    assert.equal(standby.port, port(engine))
    postgres.run(server.source(standby, "standby", "postgres"), "SELECT pg_promote()")
    assert.same({ server.port, server.port }, { port(engine), port(open(rules, right)) })
    fails_check("promoted", rules, right)
    assert.equal(20, count(open(RULES, { standby:url(a), standby:url(b) })))
  end)
end)
