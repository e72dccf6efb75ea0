-- Times `engine:plan` beside a bare pg_query_parse of the same texts.
local harness = require "spec.bench.harness"
local moonshard = require "moonshard"
local parse = require "moonshard.ffi.parse"

local SHAPES, TEXTS = 500, 20000

local POINTS = {
  { "SELECT", "SELECT state, total AS t%d FROM sale WHERE customer_id = %s AND sale_id = %s" },
  { "UPDATE", "UPDATE sale AS s%d SET units = units + 1 WHERE customer_id = %s AND sale_id = %s" },
  { "INSERT", "INSERT INTO sale AS s%d (customer_id, sale_id, state) VALUES (%s, %s, 'new')" },
  {
    "join",
    "SELECT l.sku AS k%d FROM sale s JOIN line l ON l.customer_id = s.customer_id AND l.sale_id = s.sale_id"
      .. " WHERE s.customer_id = %s AND s.sale_id = %s",
  },
}

local OTHERS = {
  "SELECT state AS s%d FROM sale WHERE sale_id IN (%d, 2, 3)",
  "SELECT name AS n%d FROM customer WHERE id = '%d'",
  "SELECT uses AS u%d FROM word WHERE word = 'w%d'",
  "SELECT score AS s%d FROM visit WHERE at = '2024-02-03' AND customer_id = %d",
  "SELECT label AS l%d FROM state LIMIT %d",
  "DELETE FROM line AS l%d WHERE sale_id > %d",
  "INSERT INTO sale AS s%d (customer_id) VALUES (%d), (2)",
  "SELECT no_such_%d FROM WHERE %d",
}

local engine = assert(moonshard.load("spec/fixtures/rules.yaml"))

local function texts_of(count, make)
  local texts = {}
  for i = 1, count do
    texts[i] = make(i)
  end
  return texts
end

-- Each case gets code of its own, as each call site of an application has, and so traces of its own.
local LOOP = [[
  local engine, texts = ...
  return function(count)
    for i = 1, count do assert(engine:plan(texts[i %% #texts + 1]%s).units[1].sql) end
  end
]]

local function compare(title, texts, arguments, at_least)
  local compiled = assert(load(LOOP:format(arguments)))(engine, texts)
  local interpreted = assert(load(LOOP:format(arguments)))(engine, texts)
  jit.off(interpreted)
  interpreted(2 * #texts)
  harness.compare(title, {
    {
      name = "pg_query_parse",
      run = function(count)
        for i = 1, count do
          parse.bare(texts[i % #texts + 1])
        end
      end,
    },
    { name = "engine:plan", run = compiled, at_least = at_least },
    { name = "engine:plan, interpreted caller", run = interpreted },
  }, { rounds = 7, seconds = 0.02 })
  io.stdout:flush()
end

local function time_point(name, form)
  compare(("Point %s with literals"):format(name), texts_of(TEXTS, function(i)
    return form:format(i % SHAPES, i * 7919 % 1000003, i * 104729)
  end), "", 5)
  compare(("Point %s with $n"):format(name), texts_of(SHAPES, function(i)
    return form:format(i, "$1", "$2")
  end), ", i * 7919 % 1000003, i * 3 % 999983", 10)
end

print(("%d shapes in rotation, with changing values"):format(SHAPES))
for _, case in ipairs(POINTS) do
  engine.schema_cache:forget()
  time_point(case[1], case[2])
end

local built_in = engine
engine = assert(moonshard.load("spec/fixtures/scripted.yaml"))
time_point("SELECT, routed by a user's Lua,", POINTS[1][2])

engine = built_in
engine.schema_cache:forget()
for i = 1, 20000 do
  engine:plan(OTHERS[i % #OTHERS + 1]:format(i % 101, i))
end
time_point("SELECT, after other statements,", POINTS[1][2])
