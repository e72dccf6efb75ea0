local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://127.0.0.1:1/ds_0"}
  ds_1: {url: "postgresql://127.0.0.1:1/ds_1"}
rules:
- !SHARDING
  autoTables:
    t: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: halves}}}
  shardingAlgorithms:
    halves: {type: MOD, props: {sharding-count: 2}}
- !BROADCAST
  tables: [colour]
]]
local MASK = [[
- !MASK
  tables:
    t: {columns: {note: {maskAlgorithm: digest}}}
  maskAlgorithms:
    digest: {type: MD5}
]]
local SETUP = {
  "CREATE TABLE t (id int PRIMARY KEY, note text)", "CREATE TABLE colour (id int PRIMARY KEY, note text)",
  [[CREATE FUNCTION shout() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    RAISE WARNING 'saw %', NEW.note USING DETAIL = NEW.note, HINT = NEW.note; RETURN NEW; END $$]],
  "CREATE FUNCTION say(n int) RETURNS int STABLE LANGUAGE plpgsql AS $$ BEGIN RAISE NOTICE 'n=%', n; RETURN n; END $$",
  "INSERT INTO t VALUES (1, 'one'), (2, 'two')",
  "CREATE TRIGGER shout AFTER INSERT OR UPDATE ON t FOR EACH ROW EXECUTE FUNCTION shout()",
  "CREATE TRIGGER shout BEFORE INSERT OR UPDATE ON colour FOR EACH ROW EXECUTE FUNCTION shout()",
}

describe("a server's notices", function()
  local w, heard

  local function listen(notice) heard[#heard + 1] = notice end

  local function messages(through, sql, ...)
    heard = {}
    assert(through:query(sql, ...))
    local list = {}
    for i, notice in ipairs(heard) do list[i] = notice.message end
    table.sort(list)
    return table.concat(list, "; ")
  end

  setup(function()
    heard = {}
    w = world.new { rules = RULES, setup = SETUP, engine = { on_notice = listen } }
  end)
  teardown(function() w:close() end)

  it("reach the engine's callback with their fields", function()
    messages(w.engine, "UPDATE t SET note = 'x' WHERE id = 1")
    assert.same({
      { severity = "WARNING", sqlstate = "01000", message = "saw x", detail = "x", hint = "x", source = "ds_1" },
    }, heard)
  end)

  it("come once each, also when a short path has taken over", function()
    for _ = 1, 8 do
      assert.equal("n=1", messages(w.engine, "SELECT say(id) FROM t WHERE id = $1", 1))
      assert.equal("n=1; n=2", messages(w.engine, "SELECT say(id) FROM t"))
      assert.equal("", messages(w.session, "BEGIN"))
      assert.equal("saw y", messages(w.session, "UPDATE t SET note = $1 WHERE id = $2", "y", 2))
      assert.equal("", messages(w.session, "COMMIT"))
    end
  end)

  it("come once for DDL, for a DO block and for a broadcast table", function()
    assert.equal('relation "t" already exists, skipping', messages(w.engine, "CREATE TABLE IF NOT EXISTS t (id int)"))
    assert.equal("hi; hi", messages(w.engine, "DO $$ BEGIN RAISE INFO 'hi'; RAISE INFO 'hi'; END $$"))
    assert.equal("saw red; saw red", messages(w.engine, "INSERT INTO colour VALUES (1, 'red'), (2, 'red')"))
    assert.equal("saw blue", messages(w.engine, "UPDATE colour SET note = 'blue' WHERE id = 1"))
  end)

  it("come before a failure, and from a stream", function()
    heard = {}
    assert.equal("22012", select(3, w.engine:query "SELECT 1 / (say(id) - 1) FROM t WHERE id = 1"))
    for _ in w.session:rows "SELECT say(id) FROM t WHERE id = 2" do assert.is_table(heard[1]) end
    assert.same({ 2, "n=1", "n=2" }, { #heard, heard[1].message, heard[2].message })
  end)

  it("go to a session's own callback, which may use the session, and whose error is only logged", function()
    local session, host, own, logged = w.engine:session(), w.engine.pools.host, nil, nil
    local warn = host.warn
    finally(function() host.warn = warn end)
    function host.warn(line) logged = line end
    session:on_notice(function(notice)
      own = session:query("SELECT $1::text AS said", notice.message)[1].said
      error "oops"
    end)
    assert.equal("", messages(session, "SELECT say(7)"))
    assert.equal("n=7", own)
    assert.matches("on_notice callback failed: .*oops", logged)
    session:on_notice(nil)
    assert.equal("n=7", messages(session, "SELECT say(7)"))
    session:close()
  end)

  it("show no masked value, even if the statement does not name the table", function()
    local masked = world.new { rules = RULES .. MASK, setup = SETUP, engine = { on_notice = listen } }
    finally(function() masked:close() end)
    assert(masked.session:query "PREPARE touch AS UPDATE t SET id = id WHERE id = 1")
    for _, sql in ipairs { "UPDATE t SET id = id WHERE id = 1", "EXECUTE touch" } do
      messages(masked.session, sql)
      assert.equal(1, #heard)
      for _, text in pairs(heard[1]) do assert.not_matches("one", text) end
    end
    assert.equal('relation "t" already exists, skipping',
      messages(masked.session, "CREATE TABLE IF NOT EXISTS t (id int)"))
  end)
end)
