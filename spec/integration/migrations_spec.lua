-- What migration tools send, besides plain DDL.
local Engine = require "moonshard.engine"
local host = require "moonshard.standalone.host"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://localhost/a"}
  ds_1: {url: "postgresql://localhost/b"}
rules:
- !SHARDING
  autoTables:
    acct: &by_id
      actualDataSources: ds_0, ds_1
      shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_mod}}
    doc: *by_id
    narrow: *by_id
    later: *by_id
    hashed: &by_hash
      actualDataSources: ds_0, ds_1
      shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_hash}}
    word: *by_hash
    grown: *by_hash
  bindingTables: ["acct, doc"]
  shardingAlgorithms:
    by_mod: {type: MOD, props: {sharding-count: 4}}
    by_hash: {type: HASH_MOD, props: {sharding-count: 3}}
]]

local SETUP = {
  "CREATE TABLE acct (id int PRIMARY KEY, n int CONSTRAINT positive CHECK (n > 0))",
  "CREATE TABLE doc (id int CONSTRAINT fk REFERENCES acct DEFERRABLE, n int)",
  "INSERT INTO acct VALUES (1, 1), (2, 1)",
}

describe("a migration", function()
  local w
  lazy_setup(function() w = world.new { rules = RULES, setup = SETUP } end)
  lazy_teardown(function() w:close() end)

  local function same(lines)
    for sql in lines:gmatch "%S[^\n]*" do w:same(sql) end
  end

  local function state_of(sql)
    return (select(3, w.session:raw(sql)))
  end

  it("widens a key where no row moves", function()
    same [[
      CREATE TABLE narrow (id smallint PRIMARY KEY)
      INSERT INTO narrow VALUES (1), (2), (-3)
      ALTER TABLE narrow ALTER id TYPE int
      ALTER TABLE narrow ALTER id TYPE bigint USING id::bigint
      INSERT INTO narrow VALUES (5000000001)
      SELECT * FROM narrow WHERE id IN (-3, 5000000001)
      CREATE TABLE word (id varchar(2))
      INSERT INTO word VALUES ('a'), ('b')
      ALTER TABLE word ALTER id TYPE varchar(9)
      INSERT INTO word VALUES ('longer')
      ALTER TABLE word ALTER id TYPE text
      SELECT * FROM word WHERE id IN ('b', 'longer')
    ]]
    assert.equal("0A000", state_of "ALTER TABLE narrow ALTER id TYPE int")
  end)

  it("cannot change a key's type where rows could move", function()
    same "CREATE TABLE hashed (id int)\n INSERT INTO hashed VALUES (-1)"
    assert.equal("0A000", state_of "ALTER TABLE hashed ALTER id TYPE bigint")
    assert.equal("0A000", state_of "ALTER TABLE acct ALTER id TYPE bigint USING id + 1")
    assert.equal("0A000", state_of "ALTER TABLE acct ALTER id TYPE text")
  end)

  it("widens a key under HASH_MOD if no value is negative", function()
    for _, sql in ipairs {
      "CREATE TABLE grown (id int PRIMARY KEY)", "INSERT INTO grown SELECT generate_series(0, 9)",
      "ALTER TABLE grown ALTER id TYPE bigint", "INSERT INTO grown VALUES (-1), (-2), (5000000001)",
      "SELECT * FROM grown WHERE id IN (-1, 4, 5000000001)", "SELECT * FROM grown WHERE id = -2",
    } do
      assert(w:same(sql))
    end
    local restarted = Engine.new(w.engine.rules, host, {})
    finally(function() restarted:close() end)
    assert.same(1, #assert(restarted:query "SELECT * FROM grown WHERE id = -1"))
  end)

  it("analyzes every source in a transaction block", function()
    assert.is_nil(state_of "BEGIN; SET LOCAL lock_timeout = '20s'; ANALYZE (VERBOSE off) /* all */; COMMIT")
    for _, source in ipairs { "ds_0", "ds_1" } do
      assert.same("1", w:on(source, "SELECT sum(reltuples) FROM pg_class WHERE relname ~ '^acct_[0-9]$'").rows[1][1])
    end
  end)

  it("names constraints in SET CONSTRAINTS", function()
    local orphans = "SET CONSTRAINTS public.fk DEFERRED; INSERT INTO doc VALUES (7), (8); "
    assert.is_nil(state_of(orphans .. "DELETE FROM doc"))
    assert.equal("23503", state_of(orphans .. "SET CONSTRAINTS fk IMMEDIATE; DELETE FROM doc"))
    same [[
      SET CONSTRAINTS fk, missing DEFERRED
      SET CONSTRAINTS fk_doc_0 DEFERRED
      SET CONSTRAINTS positive DEFERRED
      SET CONSTRAINTS acct_pkey DEFERRED
    ]]
  end)

  it("runs the definitions of a DO block where their objects belong", function()
    for _ = 1, 2 do
      same [[
        DO $$ BEGIN CREATE TYPE mood AS ENUM ('a'); EXCEPTION WHEN duplicate_object THEN NULL; END $$
        DO $$ BEGIN IF to_regclass('later') IS NULL THEN CREATE TABLE later (id int, m mood); END IF; END $$
        DO $$ BEGIN ALTER TABLE later ADD n int; EXCEPTION WHEN duplicate_column THEN CREATE INDEX i ON later(n); END $$
        DO $$ BEGIN ALTER TABLE later ADD undone int; CREATE TYPE mood AS (); EXCEPTION WHEN others THEN NULL; END $$
        DO $$ BEGIN ALTER TABLE doc ADD CONSTRAINT f FOREIGN KEY (id) REFERENCES acct; EXCEPTION WHEN others THEN END $$
        INSERT INTO later VALUES (1, 'a', 1), (2, 'a', 2)
        SELECT id, m::text, n FROM later
      ]]
    end
    same "DROP INDEX i\n ALTER TABLE doc DROP CONSTRAINT f"
  end)

  it("fails a DO block whole", function()
    local unmet = "DO $$ BEGIN ALTER TABLE acct ADD x int; ALTER TABLE acct ADD CHECK (n > 1); %s END $$"
    assert.equal("23514", select(3, w:same(unmet:format "EXCEPTION WHEN duplicate_object THEN NULL;")))
    assert.equal("0A000", state_of(unmet:format "EXCEPTION WHEN check_violation THEN NULL;"))
    assert.equal("0A000", state_of "DO $$ BEGIN ALTER TABLE acct ADD x int; UPDATE acct SET x = 1; END $$")
    assert.equal("0A000", state_of "DO $$ BEGIN IF EXISTS (TABLE acct) THEN ALTER TABLE acct ADD x int; END IF; END $$")
    same "DO $$ BEGIN ALTER TABLE acct ADD x int; RAISE 'no'; END $$\n SELECT * FROM acct"
  end)

  it("computes the arguments of set_config", function()
    assert.same({ { "3" } }, w.session:raw("SELECT set_config('app.' || 'a', 3::text, 1 = 2)").rows)
    local sql = "SELECT set_config('app.b', current_setting('app.a') || $1, false), "
      .. "set_config('app.c', current_setting('app.b') || $2, $3)"
    assert.same({ { "3x", "3xy" } }, w.session:raw(sql, { "x", "y", false }).rows)
    assert.same({ { "3xy" }, { "3xy" } }, w.session:raw("SELECT current_setting('app.c') FROM acct").rows)
    assert.equal("42883", state_of "SELECT set_config('app.a', 3, false)")
    assert.equal("0A000", state_of "SELECT set_config('client_' || 'encoding', 'SJIS', false)")
  end)
end)
