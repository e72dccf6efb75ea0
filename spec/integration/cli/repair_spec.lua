local moonshard = require "moonshard"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local RULES = [[
dataSources: {ds_0: {url: "%s"}, ds_1: {url: "%s"}}
rules:
- !SHARDING
  tables:
    sale:
      actualDataNodes: ds_${0..1}.sale
      databaseStrategy: {standard: {shardingColumn: buyer, shardingAlgorithmName: two}}
      lookupIndexes: [code]
    item:
      actualDataNodes: ds_${0..1}.item
      databaseStrategy: {standard: {shardingColumn: buyer, shardingAlgorithmName: two}}
  childTables:
    shipment: {parent: sale, joinKey: sale_id, parentKey: id}
  shardingAlgorithms:
    two: {type: INLINE, props: {algorithm-expression: "ds_${buyer %% 2}"}}
- !BROADCAST
  tables: [state, tag]
]]

local SETUP = {
  "CREATE TABLE sale (id int PRIMARY KEY, buyer int, code text, note text, "
    .. "twice int GENERATED ALWAYS AS (id * 2) STORED)",
  "CREATE TABLE item (id int PRIMARY KEY, buyer int, sale_id int)", "CREATE TABLE shipment (sale_id int)",
  "CREATE TABLE state (code text PRIMARY KEY, name text)", "CREATE TABLE tag (name text)",
}

describe("moonshard verify --repair", function()
  local server, folder, rules, databases, engine
  local function on(source, sql) return server:query(databases[source + 1], sql) end
  local function held(source, cell, from)
    return on(source, ("SELECT coalesce(string_agg(%s::text, ' ' ORDER BY %s), '') FROM %s"):format(cell, cell, from))
      .rows[1][1]
  end
  local function words(...) return { "build/moonshard", "verify", rules, "--repair", ... } end
  local function repair(...) return process.run(words(...)) end

  setup(function()
    server, folder = postgres.shared(), process.make_folder()
    databases = { server:fresh_database(), server:fresh_database() }
    rules = process.write_file(folder .. "/r.yaml", RULES:format(server:url(databases[1]), server:url(databases[2])))
    engine = assert(moonshard.load(rules))
    for _, sql in ipairs(SETUP) do assert(engine:query(sql)) end
    assert(engine:query "INSERT INTO sale VALUES (0, 0)")
    for source = 0, 1 do on(source, "ALTER TABLE item ADD FOREIGN KEY (sale_id) REFERENCES sale ON DELETE CASCADE") end
  end)
  teardown(function()
    engine:close()
    process.remove_folder(folder)
  end)
  before_each(function()
    for source = 0, 1 do on(source, "TRUNCATE sale, item, shipment, state, tag") end
  end)

  it("shows what it would do, and acts only when told to", function()
    on(0, "INSERT INTO item VALUES (1, 1), (2, 3)")
    local outcome = repair()
    assert.matches("would:\n  move 2 rows of item from ds_0.item to ds_1.item\n", outcome.stdout, 1, true)
    assert.matches("nothing was changed; --yes", outcome.stderr, 1, true)
    local typed = { "script", "-qec", table.concat(words "--table item", " "), "/dev/null" }
    assert.same({ 1, 1, "1 2" }, { outcome.status, process.run(typed, "n\n").status, held(0, "id", "item") })
    assert.same({ 0, "", "1 2" }, { process.run(typed, "y\n").status, held(0, "id", "item"), held(1, "id", "item") })
  end)

  it("moves rows unchanged, with those that depend on them, and overwrites none", function()
    on(0, [[INSERT INTO sale VALUES (1, 1, NULL, E'it''s\n\\N'), (2, 1, NULL, 'clash'), (3, 1, NULL, 'held'), (4, NULL,
      NULL, NULL)]])
    on(0, "INSERT INTO item VALUES (10, 1, 1), (30, 0, 3)")
    on(0, "INSERT INTO shipment VALUES (1), (1), (5)")
    on(1, "INSERT INTO sale VALUES (2, 1, NULL, 'right'), (5, 1, NULL, NULL)")
    on(1, "CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN NEW.note = 'new'; RETURN NEW; END$$")
    on(1, "CREATE TRIGGER stamp BEFORE INSERT ON sale FOR EACH ROW EXECUTE FUNCTION stamp()")
    finally(function() on(1, "DROP FUNCTION stamp CASCADE") end)
    local outcome = repair "--yes"
    assert.matches("sale: left: %(id, buyer%)=%(2,1%): [^\n]*duplicate key", outcome.stdout .. outcome.stderr)
    assert.matches("left: (id, buyer)=(3,1): a row that stays in ds_0.item refers to it", outcome.stdout, 1, true)
    assert.same({ 1, "clash held", "it's\n\\N right", "2 4 10", "30", "10", "", "1 1 5", "O" }, {
      outcome.status, held(0, "note", "sale"), held(1, "note", "sale"), held(1, "twice", "sale"), held(0, "id", "item"),
      held(1, "id", "item"), held(0, "sale_id", "shipment"), held(1, "sale_id", "shipment"),
      held(1, "tgenabled", "pg_trigger WHERE tgname = 'stamp'"),
    })
  end)

  it("mends broadcast copies without deleting a row, and prints what it overwrites", function()
    on(0, "INSERT INTO state VALUES ('a', 'first'), ('b', 'only')")
    on(1, "INSERT INTO state VALUES ('a', 'second'), ('c', 'sole')")
    on(1, "INSERT INTO tag VALUES ('x'), ('x')")
    local outcome = repair "--yes"
    assert.matches("copy 1 row of state from ds_0 over the version on ds_1", outcome.stdout .. outcome.stderr, 1, true)
    assert.matches("state: overwritten: (code)=(a) on ds_1 was (a,second)", outcome.stdout, 1, true)
    assert.same({ 0, "first only sole", "x x" }, { outcome.status, held(1, "name", "state"), held(0, "name", "tag") })
    on(1, "UPDATE state SET name = 'again' WHERE code = 'a'")
    assert.same({ 0, "again only sole" }, { repair("--yes", "--trust", "ds_1").status, held(0, "name", "state") })
    assert.matches('named "ds1".*ds_1', repair("--trust", "ds1").stderr)
  end)

  it("waits for a writer that is under way, and goes by what that wrote", function()
    on(0, "INSERT INTO item VALUES (1, 1)")
    local session = engine:session()
    assert(session:query "BEGIN")
    assert(session:query "INSERT INTO item VALUES (2, 0)")
    session.dispatcher:run({ { source = "ds_0", sql = "UPDATE item SET buyer = 0" } }, true)
    local finish = process.start(words("--yes", "--table", "item"))
    for _ = 1, 1e5 do
      if on(0, "SELECT FROM pg_locks WHERE NOT granted AND mode = 'ExclusiveLock'").rows[1] then break end
    end
    assert(session:query "COMMIT")
    session:close()
    assert.same({ 0, "1 2", "" }, { finish().status, held(0, "id", "item"), held(1, "id", "item") })
  end)

  it("moves nothing for rules that are not those in force", function()
    assert(engine:query "INSERT INTO item VALUES (1, 1), (2, 2)")
    local text = RULES:format(server:url(databases[1]), server:url(databases[2])):gsub("buyer %% 2", "(buyer + 1) %% 2")
    local other = process.write_file(folder .. "/other.yaml", text)
    local outcome = process.run { "build/moonshard", "verify", other, "--repair", "--yes" }
    assert.matches("the repair stopped", outcome.stderr)
    assert.same({ 1, "2", "1" }, { outcome.status, held(0, "id", "item"), held(1, "id", "item") })
  end)

  it("keeps a lookup index complete", function()
    on(0, "INSERT INTO sale VALUES (1, 1, 'abc')")
    assert.equal(0, process.run { "build/moonshard", "index", rules }.status)
    local outcome = repair "--yes"
    assert.equal(0, outcome.status, outcome.stdout .. outcome.stderr)
    assert.same({ { id = 1 } }, engine:query "SELECT id FROM sale WHERE code = 'abc'")
    assert.equal("1", held(1, "id", "sale"))
  end)
end)
