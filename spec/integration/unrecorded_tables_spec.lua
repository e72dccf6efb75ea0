-- Slips in the rules for tables that another program made, before any record of them exists.
local moonshard = require "moonshard"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local SHARDED = [[
- !SHARDING
  tables:
    t: {databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}}
  shardingAlgorithms:
    by_id: %s
]]

describe("a table with no record", function()
  local server, folder, databases, engines

  local function file(count, rules)
    local lines = { "dataSources:" }
    for i = 1, count do lines[i + 1] = ("  ds_%d: {url: '%s'}"):format(i - 1, server:url(databases[i])) end
    return process.write_file(folder .. "/rules.yaml", table.concat(lines, "\n") .. "\nrules:\n" .. (rules or ""))
  end

  local function open(...)
    engines[#engines + 1] = assert(moonshard.load(file(...)))
    return engines[#engines]
  end

  local function refuses(engine, why, sql)
    local _, message, sqlstate = engine:query(sql)
    assert.equal("0A000", sqlstate, sql)
    assert.matches(why, message, 1, true)
  end

  local function spread(name)
    for i, database in ipairs(databases) do
      server:query(database, ("CREATE TABLE %s AS SELECT id FROM generate_series(%d, 29, 3) id"):format(name, i - 1))
    end
  end

  lazy_setup(function()
    server, folder = postgres.shared(), process.make_folder()
    databases = { server:fresh_database(), server:fresh_database(), server:fresh_database() }
  end)
  lazy_teardown(function() process.remove_folder(folder) end)
  before_each(function() engines = {} end)
  after_each(function()
    for _, engine in ipairs(engines) do engine:close() end
    for _, database in ipairs(databases) do
      server:query(database, "DROP SCHEMA IF EXISTS public, moonshard CASCADE")
      server:query(database, "CREATE SCHEMA public")
    end
  end)

  it("is refused if it is in no rule and on several sources, until a hint or !SINGLE names one", function()
    spread "t"
    local engine = open(3)
    assert(engine:query "CREATE FUNCTION n() RETURNS bigint LANGUAGE plpgsql AS 'BEGIN RETURN count(*) FROM t; END'")
    local hinted = "/* SHARDINGSPHERE_HINT: DATA_SOURCE_NAME=ds_1 */ SELECT min(id) FROM t"
    assert.equal(1, assert(engine:query(hinted))[1].min)
    for _, sql in ipairs {
      "SELECT min(id) FROM t", "SELECT min(id) FROM t", "SELECT * FROM public.t", "INSERT INTO t VALUES (31)",
      "BEGIN; DELETE FROM t; COMMIT", "ALTER TABLE t ADD a int", "TRUNCATE t", "SELECT n()",
    } do
      refuses(engine, 'table "t" is in no rule but exists on "ds_0" and "ds_1"', sql)
    end
    assert.equal(2, assert(open(3, "- !SINGLE\n  tables: [ds_2.t]"):query "SELECT min(id) FROM t")[1].min)
  end)

  it("works beside another source's empty table, or a migration tool's history there", function()
    for i = 1, 2 do
      server:query(databases[i], "CREATE TABLE t (id int)")
      server:query(databases[i], "CREATE TABLE schema_migrations AS SELECT 1 AS version")
    end
    local engine = open(3)
    assert(engine:query "INSERT INTO t VALUES (1)")
    assert.equal(1, #assert(engine:query "SELECT * FROM t, schema_migrations"))
  end)

  it("works beside another source's table that shares only its name", function()
    server:query(databases[1], "CREATE TABLE t AS SELECT 1 AS id")
    server:query(databases[2], "CREATE TABLE t (name text)")
    assert.equal(1, #assert(open(3):query "SELECT * FROM t"))
  end)

  it("is refused if its algorithm sends keys to a source that the rules lack, until it is adopted", function()
    spread "t"
    local inline = SHARDED:format '{type: INLINE, props: {algorithm-expression: "ds_${id % 3}"}}'
    refuses(open(2, inline), 'sends keys to "ds_2"', "SELECT count(*) FROM t")
    local mod = SHARDED:format "{type: MOD, props: {sharding-count: 3}}"
    refuses(open(2, mod), "among 3 targets, and the rules list 2", "SELECT * FROM t WHERE id = 2")
    assert.equal(0, process.run { "build/moonshard", "adopt", file(2, mod) }.status)
    assert.equal(20, #assert(open(2, mod):query "SELECT * FROM t"))
  end)

  it("is refused if another table's record shows that the rules have lost a source", function()
    local rules = SHARDED:format "{type: JUMP_HASH}" .. "- !BROADCAST\n  tables: [copied]"
    assert(open(3, rules):query "CREATE TABLE copied (id int)")
    for _, database in ipairs(databases) do server:query(database, "CREATE TABLE t (id int)") end
    server:query(databases[1], "INSERT INTO t VALUES (0)")
    refuses(open(2, rules), 'table "copied" is on 3 data sources, and these rules have 2', "SELECT * FROM t")
    assert.equal(1, #assert(open(3, rules):query "SELECT * FROM t"))
  end)
end)
