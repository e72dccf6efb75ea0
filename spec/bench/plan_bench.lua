-- Times `engine:plan` beside a bare pg_query_parse of the same texts.
local harness = require "spec.bench.harness"
local moonshard = require "moonshard"
local parse = require "moonshard.ffi.parse"

local SHAPES, TEXTS = 500, 20000

local engine = assert(moonshard.load("spec/fixtures/rules.yaml"))

local function texts_of(count, make)
  local texts = {}
  for i = 1, count do
    texts[i] = make(i)
  end
  return texts
end

local function compare(title, texts, at_least, plan_one)
  local size = #texts
  harness.compare(title, {
    {
      name = "pg_query_parse",
      run = function(count)
        for i = 1, count do
          parse.bare(texts[i % size + 1])
        end
      end,
    },
    {
      name = "engine:plan",
      at_least = at_least,
      run = function(count)
        for i = 1, count do
          assert(plan_one(texts[i % size + 1], i))
        end
      end,
    },
  })
end

local function plan_literals(text)
  return engine:plan(text)
end

local POINT = "SELECT state, total AS t%d FROM sale WHERE customer_id = %s AND sale_id = %s"

compare("Point SELECT with literals, 500 shapes", texts_of(TEXTS, function(i)
  return POINT:format(i % SHAPES, i * 7919 % 1000003, i * 104729)
end), 5, plan_literals)

compare("Point SELECT with $n, 500 shapes", texts_of(SHAPES, function(i)
  return POINT:format(i, "$1", "$2")
end), 10, function(text, i)
  return engine:plan(text, i % 1000003, i * 3)
end)
