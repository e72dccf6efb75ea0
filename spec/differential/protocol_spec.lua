-- Sends the same seeded message sequences to `moonshard serve` and to one PostgreSQL, and compares the replies.
-- PROTOCOL_SEED and PROTOCOL_SEQUENCES choose others, and more.
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local raw_client = require "spec.support.raw_client"
local sequence = require "spec.differential.protocol.sequence"
local serve = require "spec.support.serve"
local trace = require "spec.differential.protocol.trace"

local SEED, COUNT = tonumber(os.getenv "PROTOCOL_SEED") or 1, tonumber(os.getenv "PROTOCOL_SEQUENCES") or 60
local MOST_REPORTS, REFILL_EVERY = 5, 10

local RULES = [[
dataSources:
  ds_0: {url: "%s"}
  ds_1: {url: "%s"}
authority:
  users: [{user: app, password: secret}]
rules:
- !SHARDING
  tables:
    item:
      actualDataNodes: ds_${0..1}.item_${0..1}
      databaseStrategy: {standard: {shardingColumn: owner, shardingAlgorithmName: source}}
      tableStrategy: {standard: {shardingColumn: owner, shardingAlgorithmName: table}}
  shardingAlgorithms:
    source: {type: INLINE, props: {algorithm-expression: "ds_${owner %% 2}"}}
    table: {type: INLINE, props: {algorithm-expression: "item_${owner.intdiv(2) %% 2}"}}
- !BROADCAST
  tables: [label]
]]
local FUNCTION = "CREATE FUNCTION say(n int) RETURNS int LANGUAGE plpgsql AS "
  .. "'BEGIN RAISE NOTICE ''%'', n; RETURN n; END'"

local function for_each_table(sql)
  local texts = {}
  for i, name in ipairs(sequence.TABLES) do texts[i] = sql:gsub("@", name) end
  return table.concat(texts, "; ")
end

local CREATE = for_each_table "CREATE TABLE @ (id bigint, owner int, note text, PRIMARY KEY (id, owner))"
local REFILL = for_each_table("DELETE FROM @; INSERT INTO @ (id, owner, note) VALUES (1, 1, 'note 1'), "
  .. "(2, 2, 'note 2'), (3, 3, NULL), (4, 4, 'note 4'), (5, 1, 'note 5'), (6, 1, ''), (7, 2, 'note 1')")
local ENDING = {
  { sequence.SYNC }, { sequence.query "COMMIT" }, { sequence.query "DISCARD ALL" },
  { sequence.query(for_each_table "SELECT * FROM @ ORDER BY id, owner") },
}

describe("the replies of moonshard serve", function()
  local folder, server, ours, theirs

  local function on_both(sql)
    assert.same({ "ok", "ok" }, { ours:query(sql), theirs:query(sql) })
  end

  local function difference(steps)
    steps = table.move(ENDING, 1, #ENDING, #steps + 1, { unpack(steps) })
    local expected, their_story = trace.of(theirs, steps)
    local got, our_story = trace.of(ours, steps)
    for i, reply in ipairs(expected) do
      local other = got[i] or got[#got]
      if reply.line ~= other.line or i == #expected and #got > i then
        return ("%s\nbut serve has:\n%s"):format(table.concat(their_story, "\n", 1, reply.at),
          table.concat(our_story, "\n", math.max(other.at - 3, 1), math.min(other.at + 6, #our_story)))
      end
    end
  end

  setup(function()
    local database = postgres.shared()
    local reference = database:fresh_database()
    folder = process.make_folder()
    server = serve.start(process.write_file(folder .. "/rules.yaml",
      RULES:format(database:url(database:fresh_database()), database:url(database:fresh_database()))))
    ours = raw_client.connect(server.port):start "app"
    theirs = raw_client.connect(database.port):start(database.user, nil, nil, reference)
    assert.same({ "ok", "ok" }, { ours:prove(), theirs:prove(database.password) })
    on_both(CREATE)
    on_both(FUNCTION)
  end)

  teardown(function()
    theirs.socket:close()
    server:stop()
    process.remove_folder(folder)
  end)

  it("are those of one PostgreSQL", function()
    local reports = {}
    for number = 1, COUNT do
      if number % REFILL_EVERY == 1 then on_both(REFILL) end
      local report = difference(sequence.make(SEED, number))
      if report then on_both(REFILL) end
      reports[#reports + 1] = report and ("seed %d, sequence %d:\n%s"):format(SEED, number, report)
      if #reports == MOST_REPORTS then break end
    end
    assert(not reports[1], table.concat(reports, "\n\n"))
  end)
end)
