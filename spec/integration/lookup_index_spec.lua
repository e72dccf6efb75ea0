local Engine = require "moonshard.engine"
local config = require "moonshard.config"
local entries = require "moonshard.exec.lookup_index.entries"
local host = require "moonshard.standalone.host"
local lookup_indexes = require "moonshard.admin.lookup_indexes"
local tables = require "moonshard.admin.verify.tables"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://127.0.0.1:1/ds_0"}
  ds_1: {url: "postgresql://127.0.0.1:1/ds_1"}
  ds_2: {url: "postgresql://127.0.0.1:1/ds_2"}
rules:
- !SHARDING
  autoTables:
    account:
      shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_six}}
      lookupIndexes: [email, team]
  shardingAlgorithms:
    by_six: {type: MOD, props: {sharding-count: 6}}
]]
local SOURCES = { "ds_0", "ds_1", "ds_2" }

describe("a lookup index", function()
  local w, plain

  local function engine_with(text)
    local rules = config.parse(text, "spec/fixtures/inline.yaml")
    for i, source in ipairs(rules.sources) do
      for _, field in ipairs { "host", "port", "database", "user", "password" } do
        source[field] = w.engine.rules.sources[i][field]
      end
    end
    return Engine.new(rules, host, {})
  end

  local function build(engine, rebuild)
    local lines = {}
    assert(lookup_indexes.update(engine or w.engine, {
      rebuild = rebuild, say = function(line) lines[#lines + 1] = line end,
    }))
    return lines
  end

  local function verify()
    local said, nothing = {}, function() end
    tables.verify(w.engine, w.engine.rules:table(nil, "account"), {
      begin_table = nothing, end_table = nothing, expect = nothing, advance = nothing,
      find = function(_, kind, text) said[#said + 1] = kind .. ": " .. text end,
      note = function(_, text) said[#said + 1] = "note: " .. text end,
    })
    return said
  end

  local function home_of(email)
    return (select(2, entries.place(w.engine.rules.lookup_indexes[1], email)))
  end

  -- Compares with one PostgreSQL, and returns the physical tables that the query itself was sent to.
  local function nodes_asked(sql, params)
    local dispatcher, asked, seen = w.session.dispatcher, {}, {}
    for _, method in ipairs { "run", "stream" } do
      dispatcher[method] = function(self, units, ...)
        for _, unit in ipairs(units) do
          local name = unit.nodes and unit.sql:match " (account_%d)"
          if name and not seen[name] then asked[#asked + 1], seen[name] = name, true end
        end
        return getmetatable(self)[method](self, units, ...)
      end
    end
    local ok, failure = pcall(w.same, w, sql, params)
    dispatcher.run, dispatcher.stream = nil, nil
    assert(ok, failure)
    table.sort(asked)
    return asked
  end

  local function by_email(email)
    return nodes_asked("SELECT id, name FROM account WHERE email = $1", { email })
  end

  -- An address whose entry lies on the given source.
  local function email_at(source, stem)
    for n = 1, math.huge do
      if home_of(stem .. n) == source then return stem .. n end
    end
  end

  lazy_setup(function()
    w = world.new { rules = RULES, setup = {
      "CREATE TABLE account (id int PRIMARY KEY, email text UNIQUE, team int, name text)",
      "INSERT INTO account SELECT g, 'user' || g, g / 2 FROM generate_series(1, 30) g",
    } }
    plain = engine_with((RULES:gsub(" *lookupIndexes[^\n]*\n", "")))
  end)

  lazy_teardown(function()
    plain:close()
    w:close()
  end)

  it("is not used before it is built", function()
    assert(plain:query "INSERT INTO account VALUES (31, 'early')")
    assert(w:reference "INSERT INTO account VALUES (31, 'early')")
    w:same "INSERT INTO account VALUES (32, NULL)"
    assert.equal(6, #by_email "early")
    assert.matches("email is not built", verify()[1])
  end)

  it("is built with the rows of a transaction that was open when the build began", function()
    local writer, sleep = plain:session(), host.sleep
    assert(writer:query "BEGIN")
    assert(writer:query "INSERT INTO account VALUES (33, 'late')")
    assert(w:reference "INSERT INTO account VALUES (33, 'late')")
    -- The build pauses when it cannot lock a node.
    function host.sleep(seconds)
      host.sleep = sleep
      assert(writer:query "COMMIT")
      sleep(seconds)
    end
    finally(function() host.sleep = sleep end)
    assert.same({ "account.email: built, with 32 entries", "account.team: built, with 30 entries" }, build())
    writer:close()
    assert.same({ "account_3" }, by_email "late")
    assert.same({ "account.email: already built", "account.team: already built" }, build())
    assert.same({}, verify())
  end)

  it("sends a query only to the nodes that have the value", function()
    assert.same({ "account_1" }, by_email "user7")
    assert.equal(1, #by_email "nobody")
    assert.same({ "account_2" }, nodes_asked "SELECT count(*) FROM account a WHERE 'user8' = a.email")
    assert.same({ "account_2" }, nodes_asked "SELECT id FROM account WHERE email = 'user8' AND name IS NOT NULL")
    assert.same({ "account_4", "account_5" }, nodes_asked "SELECT id FROM account WHERE team = 5 ORDER BY id DESC")
    assert.same({ "account_4", "account_5" }, nodes_asked "SELECT avg(id) FROM account WHERE team = '5'")
    w:same "SELECT id FROM account WHERE email = 'user8' OR email = 'user9'"
    w:same "SELECT id FROM account WHERE email = NULL"
    w:same "SELECT id FROM account WHERE team = 'many'"
    for _, level in ipairs { "READ COMMITTED", "REPEATABLE READ" } do
      assert(w.session:query("BEGIN ISOLATION LEVEL " .. level))
      assert.same({ "account_1" }, by_email "user7")
      w:same "INSERT INTO account VALUES (40, 'mine')"
      assert.same({ "account_4" }, by_email "mine")
      assert(w.session:query "ROLLBACK")
      assert(w:reference "DELETE FROM account WHERE id = 40")
    end
  end)

  it("follows every kind of write, with no entry missing or to spare", function()
    for _, sql in ipairs {
      "INSERT INTO account VALUES (41, 'it''s \"é\\', 1), (42, 'b', 1), (43, NULL, NULL) RETURNING id",
      "UPDATE account SET email = email || '!' WHERE id < 5",
      "UPDATE account SET email = NULL, team = team + 1 WHERE id = 5",
      "UPDATE account SET id = id + 600 WHERE id = 6",
      "UPDATE account SET id = id + 301 WHERE id IN (14, 15)",
      "MERGE INTO account USING (VALUES (16), (70)) AS v (n) ON id = n "
        .. "WHEN MATCHED THEN UPDATE SET email = 'merged' WHEN NOT MATCHED THEN INSERT VALUES (n, 'new')",
      "UPDATE account SET name = 'n'",
      "INSERT INTO account VALUES (42, 'c') ON CONFLICT (id) DO UPDATE SET email = excluded.email",
      "INSERT INTO account SELECT id + 101, email || '+', team FROM account WHERE id < 10",
      "WITH gone AS (DELETE FROM account WHERE id IN (11, 12) RETURNING id) SELECT count(*) FROM gone",
      "DELETE FROM account WHERE email = 'user13'",
      "INSERT INTO account VALUES (44, 'x'), (1, 'y')",
      "INSERT INTO account VALUES (44, 'twice'), (45, 'twice')",
      "UPDATE account SET email = 'user7' WHERE id = 8",
    } do
      w:same(sql)
    end
    assert(w.session:query "BEGIN; SAVEPOINT s; DELETE FROM account; ROLLBACK TO s; COMMIT")
    assert.same({}, verify())
    assert.same({ "account_5" }, by_email "it's \"é\\")
    assert.same({ "account_0" }, by_email "c")
    assert.same({ "account_3" }, by_email "user14")
  end)

  it("gives engine:query the same answers, which needs no session for most", function()
    for _, sql in ipairs { "SELECT id FROM account WHERE email = $1 ORDER BY 1",
      "SELECT id FROM account WHERE email = $1 AND id > 20", "SELECT count(*) AS id FROM account WHERE email = $1" } do
      for n = 1, 40 do
        local expected, rows = assert(w:reference(sql, { "user" .. n })).rows, assert(w.engine:query(sql, "user" .. n))
        assert.equal(#expected, #rows)
        assert.equal(expected[1] and tonumber(expected[1][1]), rows[1] and rows[1].id)
      end
    end
  end)

  it("finds a row that moves between the lookup and the read", function()
    local dispatcher, has_moved = w.session.dispatcher, false
    function dispatcher.run(self, units, ...)
      if not has_moved and units[1].sql:find "FROM account_%d" then
        has_moved = assert(w.engine:query("DELETE FROM account WHERE id = 20; "
          .. "INSERT INTO account VALUES (51, 'user20')"))
      end
      return getmetatable(self).run(self, units, ...)
    end
    finally(function() dispatcher.run = nil end)
    assert.equal(51, assert(w.session:query "SELECT id FROM account WHERE email = 'user20'")[1].id)
    assert(w:reference "UPDATE account SET id = 51, team = NULL WHERE id = 20")
  end)

  it("refuses the writes of rules that lack it, unless they leave it complete", function()
    for _, sql in ipairs { "INSERT INTO account VALUES (60, 'unseen')", "UPDATE account SET email = email || 'x'" } do
      local _, message, sqlstate = plain:query(sql)
      assert.equal("0A000", sqlstate)
      assert.matches("lookupIndexes", message)
    end
    assert.equal("0A000", select(3, w.session:query "ALTER TABLE account ALTER email TYPE text USING upper(email)"))
    for _, sql in ipairs { "UPDATE account SET name = 'm'", "DELETE FROM account WHERE id = 21" } do
      assert(plain:query(sql))
      assert(w:reference(sql))
    end
    by_email "user21"
    w:same "SELECT * FROM account"
    assert.matches("entries to spare %(1%)", verify()[1])
  end)

  it("needs no data source but the entry's and the row's", function()
    local email, database = email_at("ds_0", "solo"), w.engine.rules.source_named.ds_2.database
    w:same("INSERT INTO account VALUES (61, $1)", { email })
    w:on("ds_0", ("ALTER DATABASE %s ALLOW_CONNECTIONS false"):format(database))
    finally(function() w:on("ds_0", ("ALTER DATABASE %s ALLOW_CONNECTIONS true"):format(database)) end)
    w:on("ds_0", "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = $1", { database })
    assert.is_nil(w.session:query "SELECT count(*) FROM account")
    assert.same({ "account_1" }, by_email(email))
    w:same("SELECT count(*) FROM account WHERE email = $1", { email })
    w:same("SELECT id FROM account WHERE email = $1", { email_at("ds_1", "nobody") })
    w:same("INSERT INTO account VALUES (66, $1)", { email_at("ds_1", "fresh") })
    assert.equal("23505", select(3, w:same("INSERT INTO account VALUES (72, $1)", { email })))
    w:same("INSERT INTO account VALUES (72, $1) ON CONFLICT (email) DO UPDATE SET name = 'met' RETURNING id", { email })
  end)

  it("is checked by verify, and emptied by TRUNCATE", function()
    w:on(home_of "user7", "DELETE FROM moonshard.lookup_v1 WHERE value_hash = $1",
      { (entries.place(w.engine.rules.lookup_indexes[1], "user7")) })
    assert.matches("unindexed: %(email%)=%(user7%) on ds_1.account_1", verify()[1])
    w:same "TRUNCATE account"
    for _, source in ipairs(SOURCES) do assert.same({}, w:on(source, "TABLE moonshard.lookup_v1").rows) end
  end)

  it("is not trusted once its triggers were disabled, and is dropped by rules that lack it", function()
    -- Behind the engine's back, while its query for the entries is prepared.
    local function found() return #assert(w.engine:query("SELECT id FROM account WHERE email = $1", "unseen")) end
    for _ = 1, 8 do assert.equal(0, found()) end
    for _, node in ipairs(w.engine.rules:table(nil, "account").nodes) do
      w:on(node.source, ("ALTER TABLE %s DISABLE TRIGGER USER"):format(node.table))
    end
    assert(plain:query "INSERT INTO account VALUES (4, 'unseen')")
    for _ = 1, 8 do assert.equal(1, found()) end
    for _, sql in ipairs {
      "ALTER TABLE account DISABLE TRIGGER USER", "INSERT INTO account VALUES (1, 'hidden')",
      "ALTER TABLE account ENABLE TRIGGER USER", "INSERT INTO account VALUES (2, 'seen')",
    } do
      w:same(sql)
    end
    assert.equal(6, #by_email "hidden")
    assert.equal(2, #build(plain))
    assert(plain:query "INSERT INTO account VALUES (3, 'free')")
    for _, source in ipairs(SOURCES) do assert.same({}, w:on(source, "TABLE moonshard.lookup_v1").rows) end
  end)
end)
