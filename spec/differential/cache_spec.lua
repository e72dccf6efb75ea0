local Cache = require "moonshard.plan.cache"
local generate = require "spec.differential.generator"
local golden = require "spec.support.golden"
local model = require "spec.differential.model"
local router = require "moonshard.route.router"
local world = require "spec.support.world"

local SEED, SHAPES, VARIANTS = 20, 150, 4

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
        cold.current.knowledge:forget()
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
    local LIMIT = 2 * 2 ^ 20
    local engine = golden.engine()
    local function heap()
      jit.flush()
      for _ = 1, 6 do collectgarbage() end
      return collectgarbage("count") * 1024
    end
    for _, form in ipairs({
      "SELECT 1 AS a%d FROM sale WHERE customer_id = 1 AND sale_id = 2",
      "SELECT 1 AS a%d FROM sale WHERE sale_id IN (1, 2) ORDER BY total LIMIT 3",
      "SELECT count(*) AS a%d FROM sale, line, word, visit GROUP BY state",
      "INSERT INTO sale AS a%d (customer_id) VALUES (1), (2)",
      "UPDATE sale AS a%d SET units = (SELECT max(n) FROM line)",
    }) do
      engine.current.knowledge.previews = router.new_store(engine.current.rules, LIMIT)
      local before = heap()
      for i = 1, 1000 do assert(engine:plan(form:format(i))) end
      local growth = heap() - before
      assert(growth < LIMIT, ("%s grew the heap by %d bytes"):format(form, growth))
    end
  end)
end)
