local Cache = require "moonshard.util.cache"
local generate = require "spec.differential.generator"
local golden = require "spec.support.golden"
local model = require "spec.differential.model"
local process = require "spec.support.process"
local world = require "spec.support.world"

local SEED, SHAPES, VARIANTS = 20, 150, 4

-- In a process of its own, since the heap also moves with what earlier specs have left in it.
local WEIGHING = [[
  jit.off()
  local engine = assert(require("moonshard").load "spec/fixtures/rules.yaml")
  local function heap()
    -- Each pass only halves a buffer that has grown.
    for _ = 1, 20 do collectgarbage() end
    return collectgarbage("count") * 1024
  end
  local function plan(first, last)
    for i = first, last do assert(engine:plan(arg[1]:format(i))) end
    return heap(), engine.schema_cache.previews.by_shape.bytes
  end
  local heap_before, weight_before = plan(1, 10)
  -- Few enough that the cache does not start a new generation, which counts from zero.
  local heap_after, weight_after = plan(11, 50)
  print(heap_after - heap_before, weight_after - weight_before)
]]

local function outcome(engine, query)
  local plan, message = engine:plan(query.sql, unpack(query.params))
  return plan and { plan.tier, golden.show(plan), golden.show({ units = plan.finish or {} }) } or message
end

describe("the plan cache", function()
  it("serves the plan that planning afresh gives, whatever values it saw before", function()
    local w = world.new({ setup = require "spec.fixtures.rows" })
    local data = model.survey(function(sql) return assert(w:reference(sql)).rows end)
    w:close()
    local warm, cold = golden.engine(), golden.engine()
    for number = 1, SHAPES do
      for variant = 1, VARIANTS do
        local query = generate(data, { seed = SEED, number = number, variant = variant })
        cold.current.schema_cache:forget()
        assert.same(outcome(cold, query), outcome(warm, query), query.sql)
      end
    end
  end)

  it("keeps what is in constant use among a million other entries, within its bound", function()
    local cache, hot = Cache.new(100000), { bytes = 100 }
    cache:put("hot", hot)
    for i = 1, 1000000 do
      cache:put("k" .. i, { bytes = 100 })
      if i % 100 == 0 then assert(cache:get("hot") == hot) end
    end
    local held = 0
    for _, generation in ipairs({ cache.young, cache.old }) do
      for _ in pairs(generation) do held = held + 1 end
    end
    assert.is_true(held <= 1000)
  end)

  it("weighs a plan at no less than it holds", function()
    for _, form in ipairs({
      "SELECT 1 AS a%d FROM sale WHERE customer_id = 1 AND sale_id = 2",
      "SELECT 1 AS a%d FROM sale WHERE sale_id IN (1, 2) ORDER BY total LIMIT 3",
      "SELECT count(*) AS a%d FROM sale, line, word, visit GROUP BY state",
      "INSERT INTO sale AS a%d (customer_id) VALUES (1), (2)",
      "UPDATE sale AS a%d SET units = (SELECT max(n) FROM line)",
    }) do
      local run = process.run({ "build/moonshard", "lua", "-", form }, WEIGHING)
      assert.equal(0, run.status, run.stderr)
      local held, weight = run.stdout:match "^(%d+)\t(%d+)\n$"
      assert(tonumber(held) <= tonumber(weight), ("%s holds %s bytes, and weighs %s"):format(form, held, weight))
    end
  end)
end)
