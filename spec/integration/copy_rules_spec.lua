-- COPY under the rules that do more than place a row: child tables, lookup indexes, triggers and decorators.
local lookup_indexes = require "moonshard.admin.lookup_indexes"
local process = require "spec.support.process"
local world = require "spec.support.world"

local RULES = [[
dataSources: {ds_0: {url: "postgresql://localhost/a"}, ds_1: {url: "postgresql://localhost/b"}}
rules:
- !SHARDING
  shardingAlgorithms: {by_two: {type: MOD, props: {sharding-count: 2}}}
  defaultDatabaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_two}}
  tables:
    account: {actualDataNodes: "ds_${0..1}.account", lookupIndexes: [email]}
    shifted: {actualDataNodes: "ds_${0..1}.shifted"}
  childTables:
    address: {parent: account, joinKey: account_id, parentKey: id}
    letter: {parent: account, joinKey: email, parentKey: email}
]]
local GUARD = [[
return { kind = "decorator", name = "guard", decorate = function(ctx)
  for _, item in ipairs(ctx.statement.tables) do
    if item.table.name == "account" then require("moonshard.plugin").refuse "account is closed" end
  end
end }
]]

describe("COPY", function()
  local w

  local function load(into, name, data)
    local answer, message, sqlstate = into.session:copy_from(("COPY %s FROM STDIN (FORMAT csv)"):format(name),
      coroutine.wrap(function() coroutine.yield(data) end))
    return answer and answer.affected_rows or sqlstate, message
  end

  local function on(number, sql)
    return w.server:query(w.engine.rules.sources[number + 1].database, sql).rows
  end

  setup(function()
    w = world.new { rules = RULES, setup = {
      "CREATE TABLE account (id int PRIMARY KEY, email text UNIQUE)", "CREATE TABLE shifted (id int PRIMARY KEY)",
      "CREATE TABLE address (account_id int)", "CREATE TABLE letter (email text)",
      "CREATE FUNCTION shift() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.id := NEW.id + 11; RETURN NEW; END'",
      "CREATE TRIGGER shift BEFORE INSERT ON shifted FOR EACH ROW EXECUTE FUNCTION shift()",
    } }
    assert(lookup_indexes.update(w.engine, { say = function() end }))
    assert.equal(2, (load(w, "account", "1,ann\n2,bob\n")))
  end)
  teardown(function() w:close() end)

  it("keeps a lookup index up to date", function()
    for id, email in ipairs { "ann", "bob" } do
      assert.same({ { id = id } }, w.session:query("SELECT id FROM account WHERE email = $1", email))
    end
    assert.equal("23505", (load(w, "account", "4,ann\n")))
  end)

  it("puts child rows with their parents, and stores none if one has no parent", function()
    assert.same({ 2, 2 }, { (load(w, "address", "1\n2\n")), (load(w, "letter", "ann\nbob\n")) })
    assert.is_string((load(w, "letter", "bob\nnobody\n")))
    assert.same({ { "2", "bob" } }, on(0, "SELECT * FROM address, letter"))
    assert.same({ { "1", "ann" } }, on(1, "SELECT * FROM address, letter"))
  end)

  it("places a row by the key that a trigger gives it", function()
    assert.equal(2, (load(w, "shifted", "1\n2\n")))
    assert.same({ { { "12" } }, { { "13" } } }, { on(0, "TABLE shifted"), on(1, "TABLE shifted") })
  end)

  it("passes a user's decorator in both directions", function()
    local folder = process.make_folder()
    local plugin = process.write_file(folder .. "/guard.lua", GUARD)
    local guarded = world.new { rules = ("plugins: ['%s']\n%s"):format(plugin, RULES), setup = {
      "CREATE TABLE account (id int, email text)", "CREATE TABLE shifted (id int)",
    } }
    finally(function()
      guarded:close()
      process.remove_folder(folder)
    end)
    assert.equal(1, (load(guarded, "shifted", "1\n")))
    assert.matches("account is closed", (select(2, load(guarded, "account", "1,ann\n"))))
    assert.matches("account is closed", (select(2, guarded.session:copy_to("COPY account TO STDOUT", print))))
  end)
end)
