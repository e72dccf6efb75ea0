local connections = require "moonshard.pg.connection"
local fanout = require "moonshard.pg.fanout"
local host = require "moonshard.standalone.host"
local statement = require "moonshard.session.statement"
local trust = require "moonshard.exec.trust"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://localhost/a"}
  ds_1: {url: "postgresql://localhost/b"}
rules:
- !SHARDING
  tables:
    account:
      actualDataNodes: ds_${0..1}.account
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}
    entry:
      actualDataNodes: ds_${0..1}.entry
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}
  shardingAlgorithms:
    by_id: {type: INLINE, props: {algorithm-expression: "ds_${id % 2}"}}
]]
local PAY = "UPDATE account SET balance = balance + $1 WHERE id = $2"
local READ = "SELECT balance, note FROM account WHERE id = $1"
local LOG = "INSERT INTO entry (id, amount) VALUES ($1, $2) RETURNING id"
-- Enough for every statement to be prepared.
local REHEARSALS = 8

describe("a repeated point in a transaction block", function()
  local w, session
  local holds, is_late = trust.holds, trust.is_late

  local function everywhere(sql)
    for _, source in ipairs { "ds_0", "ds_1" } do w:on(source, sql) end
  end

  local function balances()
    local rows = assert(w.engine:query("SELECT balance FROM account ORDER BY id"))
    return { rows[1].balance, rows[2].balance }
  end

  local function run(...)
    for _, step in ipairs { ... } do assert(session:query(unpack(type(step) == "table" and step or { step }))) end
  end

  local function count_calls(module, name, fn)
    local original, calls = module[name], 0
    module[name] = function(...)
      calls = calls + 1
      return original(...)
    end
    local ok, failure = pcall(fn)
    module[name] = original
    assert(ok, failure)
    return calls
  end

  local function rehearse()
    for _ = 1, REHEARSALS do
      for id = 0, 1 do
        run("BEGIN", { PAY, 0, id }, { READ, id }, { LOG, id, 0 }, { PAY, 0, 1 - id }, "COMMIT")
      end
    end
  end

  setup(function()
    w = world.new { rules = RULES, setup = {
      "CREATE TABLE account (id int PRIMARY KEY, balance int NOT NULL CHECK (balance < 1000), note text)",
      "CREATE TABLE entry (id int NOT NULL, amount int)",
      "INSERT INTO account VALUES (0, 0, '007'), (1, 0, '007')",
    } }
    session = w.session
    everywhere [[CREATE TABLE allowed (balance int PRIMARY KEY)]]
    everywhere [[INSERT INTO allowed SELECT generate_series(-100, 100)]]
    everywhere [[ALTER TABLE account ADD FOREIGN KEY (balance) REFERENCES allowed DEFERRABLE INITIALLY DEFERRED]]
    -- No check expires, however slow the machine is.
    function trust.holds(verified_at) return verified_at ~= nil and verified_at > -math.huge end
    function trust.is_late(verified_at) return not trust.holds(verified_at) end
    w.engine.rules.limits.catalog_age = math.huge
    w.engine.schema_cache:forget()
  end)

  teardown(function()
    trust.holds, trust.is_late = holds, is_late
    w:close()
  end)

  before_each(function()
    session:close()
    everywhere "UPDATE account SET balance = 0"
    rehearse()
  end)

  it("takes the short path, with one round trip each", function()
    local Connection = getmetatable(w.engine.pools.named.ds_0.idle[1])
    assert.equal(4, count_calls(Connection, "flush", function()
      assert.equal(0, count_calls(statement, "run", function()
        run "BEGIN"
        assert.same({ affected_rows = 1 }, session:query(PAY, 5, 0))
        assert.same({ { balance = 5, note = "007" } }, session:query(READ, 0))
        assert.same({ { id = 0 }, affected_rows = 1 }, session:query(LOG, 0, 5))
        run "COMMIT"
      end))
    end))
    assert.same({ 5, 0 }, balances())
  end)

  it("aborts the block when it fails, back to the user's savepoint", function()
    run("BEGIN", { PAY, 1, 0 }, "SAVEPOINT s", { PAY, 2, 0 }, { LOG, 0, 1 })
    assert.equal("23514", select(3, session:query(PAY, 1000, 0)))
    assert.equal("25P02", select(3, session:query(READ, 0)))
    run "ROLLBACK TO s"
    assert.equal("22P02", select(3, session:query(LOG, 0, "x")))
    run("ROLLBACK TO s", "COMMIT")
    assert.same({ 1, 0 }, balances())
    run("BEGIN", { PAY, 1, 1 })
    assert.equal("23514", select(3, session:query(PAY, 1000, 0)))
    run "COMMIT"
    assert.same({ 1, 0 }, balances())
  end)

  it("sees a column's new type, and keeps what the block wrote before", function()
    finally(function() everywhere "ALTER TABLE account ALTER note TYPE text USING '007'" end)
    everywhere "ALTER TABLE account ALTER note TYPE int USING note::int"
    run("BEGIN", { PAY, 3, 0 })
    assert.same({ { balance = 3, note = 7 } }, session:query(READ, 0))
    assert.same({ { balance = 0, note = 7 } }, session:query(READ, 1))
    run "COMMIT"
    assert.same({ 3, 0 }, balances())
  end)

  it("notices a new trigger that changes the sharding key", function()
    finally(function()
      everywhere "DROP FUNCTION bump CASCADE"
      w.engine.schema_cache:forget()
    end)
    everywhere "CREATE FUNCTION bump() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.id = NEW.id + 1; RETURN NEW; END'"
    everywhere "CREATE TRIGGER bump BEFORE INSERT ON entry FOR EACH ROW EXECUTE FUNCTION bump()"
    run("BEGIN", { PAY, 1, 0 }, { READ, 0 }, { PAY, 2, 0 }, { READ, 0 }, { LOG, 10, 77 }, "COMMIT")
    assert.same({ {}, { { "11" } } }, { w:on("ds_0", "SELECT id FROM entry WHERE amount = 77").rows,
      w:on("ds_1", "SELECT id FROM entry WHERE amount = 77").rows })
    assert.same({ 3, 0 }, balances())
  end)

  it("undoes no more than a read when it takes over that read's savepoint", function()
    finally(function() everywhere "ALTER TABLE entry ALTER id TYPE int" end)
    everywhere "ALTER TABLE entry ALTER id TYPE bigint"
    run("BEGIN", { PAY, 3, 0 }, { READ, 0 }, { LOG, 0, 78 }, "COMMIT")
    assert.same({ { "0" } }, w:on("ds_0", "SELECT id FROM entry WHERE amount = 78").rows)
    assert.same({ 3, 0 }, balances())
  end)

  it("keeps SERIALIZABLE to one data source", function()
    run("BEGIN ISOLATION LEVEL SERIALIZABLE", { PAY, 1, 0 })
    assert.equal("0A000", select(3, session:query(PAY, 1, 1)))
  end)

  -- One of the two has the decider first in the order of the gates, and the other has it last.
  for first = 0, 1 do
    describe(("that writes to ds_%d and then to the other"):format(first), function()
      local function transfer(to_first, to_second)
        run("BEGIN", { PAY, to_first, first }, { PAY, to_second, 1 - first })
        return select(3, session:query("COMMIT"))
      end

      local function assert_nothing_left()
        assert.same({ 0, 0 }, balances())
        for _, source in ipairs { "ds_0", "ds_1" } do
          assert.same({}, w:on(source, "SELECT FROM pg_prepared_xacts WHERE database = current_database()").rows)
        end
      end

      it("commits in five round trips, through both gates", function()
        local VERSION = "SELECT last_value FROM moonshard.gate_v1_commits_seq"
        local function versions() return w:on("ds_0", VERSION).rows[1][1] + w:on("ds_1", VERSION).rows[1][1] end
        local before, Connection = versions(), getmetatable(w.engine.pools.named.ds_0.idle[1])
        assert.equal(2 + 5, count_calls(Connection, "flush", function() assert.is_nil(transfer(4, 4)) end))
        assert.same({ 4, 4 }, balances())
        assert.equal(before + 2, versions())
      end)

      it("commits nothing if a deferred constraint fails on either", function()
        assert.equal("23503", transfer(500, 1))
        assert_nothing_left()
        rehearse()
        assert.equal("23503", transfer(1, 500))
        assert_nothing_left()
      end)

      it("commits nothing if it cannot enter either gate", function()
        for _, source in ipairs { "ds_0", "ds_1" } do
          rehearse()
          local holder = { source = source, connection = connections.open(w.engine.rules.source_named[source], host) }
          for _, sql in ipairs { "BEGIN", "LOCK moonshard.gate_v1 IN SHARE MODE" } do
            assert.is_nil((fanout.run_on(host, { holder }, sql)))
          end
          run("BEGIN", { PAY, 1, first }, { PAY, 1, 1 - first }, "SET LOCAL lock_timeout = 1")
          local sqlstate = select(3, session:query("COMMIT"))
          fanout.run_on(host, { holder }, "ROLLBACK")
          holder.connection:close()
          assert.equal("55P03", sqlstate)
          assert_nothing_left()
        end
      end)
    end)
  end
end)
