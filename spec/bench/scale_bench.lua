-- Times planning where size matters: long lists, shapes never seen, and many nodes.
local harness = require "spec.bench.harness"
local moonshard = require "moonshard"
local parse = require "moonshard.ffi.parse"
local process = require "spec.support.process"

local OPTIONS = { rounds = 7, seconds = 0.03 }

local engine = assert(moonshard.load("spec/fixtures/rules.yaml"))

local function each_of(texts, call)
  return function(count)
    for i = 1, count do assert(call(texts[i % #texts + 1]) ~= false) end
  end
end

local function beside_parse(title, texts, at_least)
  harness.compare(title, {
    { name = "pg_query_parse", run = each_of(texts, parse.bare) },
    { name = "engine:plan", at_least = at_least, run = each_of(texts, function(text)
      return #assert(engine:plan(text)).units == 4
    end) },
  }, OPTIONS)
end

local function long_lists(form, item)
  local texts = {}
  for t = 1, 50 do
    local items = {}
    for i = 1, 975 + t do items[i] = item:format(i * 7919 + t, math.floor(i / 2) + t) end
    texts[t] = form:format(table.concat(items, ", "))
  end
  return texts
end

beside_parse("IN list of about 1,000, over 4 nodes",
  long_lists("SELECT state FROM sale WHERE sale_id IN (%s)", "%d"), 3)
beside_parse("VALUES of about 1,000 rows, over 4 nodes",
  long_lists("INSERT INTO sale (sale_id, customer_id, state) VALUES %s", "(%d, %d, 'new')"), 3)

local shapes = 0
local function new_shapes(call)
  return function(count)
    for _ = 1, count do
      shapes = shapes + 1
      call(("SELECT state, total AS t%d FROM sale WHERE customer_id = 7 AND sale_id = 1001"):format(shapes))
    end
  end
end

harness.compare("First sight of a point SELECT", {
  { name = "pg_query_parse", run = new_shapes(parse.bare) },
  { name = "engine:plan", at_least = 1 / 25, run = new_shapes(function(text) assert(engine:plan(text)) end) },
}, OPTIONS)

local function planner_over(nodes)
  local path = os.tmpname()
  process.write_file(path, ([[
dataSources:
  ds_0: {url: "postgresql://127.0.0.1:1/ds_0"}
  ds_1: {url: "postgresql://127.0.0.1:1/ds_1"}
rules:
- !SHARDING
  autoTables:
    sale: {shardingStrategy: {standard: {shardingColumn: sale_id, shardingAlgorithmName: by_sale}}}
  shardingAlgorithms:
    by_sale: {type: MOD, props: {sharding-count: %d}}
]]):format(nodes))
  local sized = assert(moonshard.load(path))
  os.remove(path)
  return sized
end

local few, many = planner_over(4), planner_over(1024)
local literal = {}
for i = 1, 4096 do literal[i] = "SELECT state FROM sale WHERE sale_id = " .. i * 7919 end

for _, case in ipairs({
  { "a literal", function(sized, i) return sized:plan(literal[i % #literal + 1]) end },
  { "$1", function(sized, i) return sized:plan("SELECT state FROM sale WHERE sale_id = $1", i * 7919) end },
  { "a list", function(sized, i) return sized:plan("SELECT state FROM sale WHERE sale_id IN ($1, $2)", i, i + 1) end },
}) do
  local function on(sized)
    return function(count)
      for i = 1, count do assert(case[2](sized, i).units[1].sql) end
    end
  end
  harness.compare("Many nodes, with " .. case[1], {
    { name = "4 nodes", run = on(few) },
    { name = "1,024 nodes", run = on(many), at_least = 1 / 1.5 },
  }, OPTIONS)
end
