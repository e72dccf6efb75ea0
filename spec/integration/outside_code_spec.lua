-- Code and constraints that were made on the data sources directly, or by another process.
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "jdbc:postgresql://localhost/ds_0"}
  ds_1: {url: "jdbc:postgresql://localhost/ds_1"}
rules:
- !SHARDING
  autoTables:
    account: &by_id
      actualDataSources: ds_0, ds_1
      shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_mod}}
    booking: *by_id
  shardingAlgorithms:
    by_mod: {type: MOD, props: {sharding-count: 2}}
]]

local SETUP = {
  "CREATE TABLE account (id int PRIMARY KEY, day date)", "INSERT INTO account VALUES (1), (2)",
  "CREATE TABLE booking (id int, during int4range)", "CREATE TABLE log (day date)",
  "CREATE FUNCTION tally(date) RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS "
    .. "'BEGIN RETURN (SELECT count(*) FROM account); END'",
  "CREATE FUNCTION one(date) RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN 1; END'",
}

describe("what was made outside the engine", function()
  local w

  local function on_both(sql)
    for i, source in ipairs { "ds_0", "ds_1" } do w:on(source, (sql:gsub("#", i - 1))) end
  end

  local function made_earlier(sql)
    on_both(sql)
    w.session.generation.schema_cache:forget()
  end

  local function refused(sql, reason)
    local _, message, sqlstate = w.session:query(sql)
    assert.equal("0A000", sqlstate, message or sql)
    assert.matches(reason, message, 1, true)
  end

  setup(function() w = world.new { rules = RULES, setup = SETUP } end)
  teardown(function() w:close() end)

  it("has the function behind a standard operator read", function()
    made_earlier "CREATE OPERATOR + (rightarg = date, function = one)"
    assert.equal(2, #assert(w.session:query "SELECT +day FROM account"))
    made_earlier "CREATE OPERATOR - (rightarg = date, function = tally)"
    finally(function() made_earlier "DROP OPERATOR - (NONE, date), + (NONE, date)" end)
    for _, sql in ipairs {
      "SELECT -day FROM account", "SELECT -current_date", "DO 'BEGIN PERFORM -current_date; END'",
    } do
      refused(sql, 'operator -(NONE,date) (which any statement may use), through function "tally"')
    end
  end)

  it("has the function behind a cast read, until the cast is dropped", function()
    made_earlier "CREATE CAST (date AS bigint) WITH FUNCTION tally(date) AS IMPLICIT"
    refused("SELECT int8mul(day, 2) FROM account", "the cast from date to bigint")
    on_both "DROP CAST (date AS bigint)"
    assert(w:same "SELECT count(*) FROM account")
  end)

  it("has the function behind a cast read, whichever source has it", function()
    for _, source in ipairs { "ds_0", "ds_1" } do
      w:on(source, "CREATE CAST (date AS bigint) WITH FUNCTION tally(date) AS IMPLICIT")
      w.session.generation.records:expire()
      w.session.generation.schema_cache:forget()
      local _, message = w.session:query("SELECT int8mul(day, 2) FROM account WHERE id = " .. source:sub(-1))
      w:on(source, "DROP CAST (date AS bigint)")
      assert.matches("the cast from date to bigint", message, 1, true)
    end
    w.session.generation.schema_cache:forget()
    assert(w:same "SELECT count(*) FROM account")
  end)

  it("has the functions of an index read", function()
    for _, index in ipairs { "(tally(day))", "(id) WHERE tally(day) > 0" } do
      made_earlier("CREATE INDEX counted ON booking_# " .. index:gsub("day", "date '2024-01-01' + id"))
      refused("INSERT INTO booking VALUES (1)", 'an index on "booking", through function "tally"')
      assert(w:same "SELECT * FROM booking")
      made_earlier "DROP INDEX counted"
    end
  end)

  it("stops writes under an exclusion constraint that would hold only within each node", function()
    local insert = "INSERT INTO booking VALUES (3, NULL)"
    assert(w.session:query(insert))
    on_both "ALTER TABLE booking_# ADD CONSTRAINT apart EXCLUDE USING gist (during WITH &&)"
    refused(insert, 'the exclusion constraint "apart" on "booking" would hold only within each node')
    refused("UPDATE booking SET during = '[1,2)'", "PER_NODE")
    assert(w.session:query "DELETE FROM booking")
    on_both "ALTER TABLE booking_# DROP CONSTRAINT apart, ADD EXCLUDE (id WITH =)"
    assert(w.session:query(insert))
  end)

  it("is noticed by the next statement, if it is a policy", function()
    made_earlier "ALTER TABLE account_# ENABLE ROW LEVEL SECURITY"
    finally(function() made_earlier "ALTER TABLE account_# DISABLE ROW LEVEL SECURITY" end)
    local read = "SELECT id FROM account WHERE id = 1"
    on_both "CREATE POLICY p ON account_# USING (one(day) > 0)"
    assert(w.engine:query(read))
    assert(w.engine:query(read))
    on_both "ALTER POLICY p ON account_# USING (tally(day) > 0)"
    assert.matches('policy "p" on "account", through function "tally"', select(2, w.engine:query(read)), 1, true)
  end)

  it("is noticed by the next statement, if it is a view or a rule that only other code reaches", function()
    assert(w.session:query [[CREATE VIEW inner_view AS SELECT one(NULL) AS n;
      CREATE FUNCTION look() RETURNS bigint LANGUAGE sql AS 'INSERT INTO log VALUES (NULL); TABLE inner_view']])
    assert(w.session:query "SELECT look()")
    w:on("ds_0", "CREATE OR REPLACE VIEW inner_view AS SELECT 2::bigint AS n")
    assert.equal("2", assert(w.session:raw "SELECT look()").rows[1][1])
    w:on("ds_0", "CREATE RULE r AS ON INSERT TO log DO ALSO SELECT tally(NULL)")
    refused("SELECT look()", 'rule "r" on "log"')
    made_earlier "DROP RULE IF EXISTS r ON log"
    assert(w.session:query "SELECT look()")
    w:on("ds_0", "CREATE OR REPLACE VIEW inner_view AS SELECT tally(NULL) AS n")
    refused("SELECT look()", 'view "inner_view", through function "tally"')
  end)
end)
