local world = require "spec.support.world"

local ODD = "a'b\"c\\ %s %1 $1 $$ --\n/*;"

local RULES = [[
dataSources:
  "d'0 %s": {url: "postgresql://127.0.0.1:1/a"}
  "d'1\n;": {url: "postgresql://127.0.0.1:1/b"}
rules:
- !SHARDING
  autoTables:
    "t'%s;--":
      actualDataSources: "d'0 %s,d'1\n;"
      shardingStrategy:
        standard: {shardingColumn: "k'\"\\%s$1", shardingAlgorithmName: hashed}
  childTables:
    kid: {parent: "t'%s;--", joinKey: "v'$1", parentKey: "u\\%"}
  shardingAlgorithms:
    hashed: {type: HASH_MOD, props: {sharding-count: 4}}
]]

local KEYS = { ODD, "'", '"', "\\", "\\'", "NULL", "", " ", "{a,b}", "$2", "%", "'); DROP TABLE t; --", "é\r\n" }

local function name(text)
  return '"' .. text:gsub('"', '""') .. '"'
end

local function literal(text)
  return "'" .. text:gsub("'", "''") .. "'"
end

describe("text full of quotes and escapes", function()
  local w, logged = nil, {}
  local NAMES = { T = name "t'%s;--", K = name "k'\"\\%s$1", U = name "u\\%", V = name(ODD), L = literal(ODD) }

  local function same(sql, params)
    return assert(w:same(sql:gsub("<(%u)>", NAMES), params))
  end

  setup(function()
    w = world.new {
      rules = RULES .. "props: {slow-statement-milliseconds: 0}\n",
      engine = { log = function(line) logged[#logged + 1] = line end },
    }
    same "CREATE TABLE <T> (<K> text PRIMARY KEY, <V> text DEFAULT <L>, n int, <U> text)"
    same [[CREATE TABLE kid ("v'$1" text)]]
    same "CREATE INDEX <V> ON <T> (<V>)"
    for i, key in ipairs(KEYS) do same("INSERT INTO <T> VALUES ($1, $1, $2, $1)", { key, i }) end
  end)
  teardown(function() w:close() end)

  it("stays a key", function()
    for _, key in ipairs(KEYS) do
      assert.equal(1, #same("SELECT * FROM <T> WHERE <K> = $1", { key }).rows)
      assert.equal(1, #same("SELECT * FROM <T> WHERE <K> = " .. literal(key)).rows)
    end
    assert.equal(#KEYS, #same("SELECT * FROM <T> WHERE <K> = ANY ($1)", { KEYS }).rows)
  end)

  it("stays a key when a child's parent is looked up", function()
    for _, key in ipairs(KEYS) do same("INSERT INTO kid VALUES ($1), (" .. literal(key) .. ")", { key }) end
    assert.equal(2 * #KEYS, #same([[SELECT <K> FROM <T> JOIN kid ON "v'$1" = <U>]]).rows)
  end)

  it("stays a value or a name in every tier", function()
    same 'SELECT <K>, n FROM <T> ORDER BY <K> COLLATE "C"'
    same "SELECT <V>, count(*) AS <K>, max(<K> || <L>) FROM <T> GROUP BY <V> ORDER BY 1"
    same "SELECT * FROM <T> <V> JOIN <T> b ON b.n = <V>.n + 1"
    same "SELECT <K>, (SELECT max(b.<V>) FROM <T> b WHERE b.n = a.n + 1) FROM <T> a"
    same "SELECT n FROM <T> WHERE <V> IN (SELECT <K> FROM <T> ORDER BY n LIMIT 9)"
  end)

  it("stays text through settings, savepoints and a commit on both sources", function()
    local function run(sql) assert(w.session:raw((sql:gsub("<(%u)>", NAMES)))) end
    run "BEGIN; SET LOCAL app.odd = <L>; SAVEPOINT <V>; DELETE FROM <T>; ROLLBACK TO <V>"
    same "INSERT INTO <T> (<K>, n) SELECT <K> || <L> || n, -n FROM <T>"
    same "INSERT INTO <T> (<K>, n) VALUES (upper(<L>), 0)"
    run "UPDATE <T> SET <V> = current_setting('app.odd'); COMMIT"
    assert(w:reference(("UPDATE <T> SET <V> = <L>"):gsub("<(%u)>", NAMES), nil))
    same "SELECT * FROM <T>"
    assert.is_table(assert(w.engine:recover()))
  end)

  it("stays within its line in metrics and in the log", function()
    for line in w.engine:metrics():gmatch "[^\n]+" do
      local bare = line:gsub("\\.", ""):gsub('="[^"]*"', "")
      assert.truthy(bare:find "^# " or bare:find "^[%w_]+{?[%w_,]*}? [%w.+-]+$", line)
    end
    assert.is_true(#logged > 0)
    for _, line in ipairs(logged) do assert.is_nil(line:find "[\r\n]", line) end
  end)
end)
