local golden = require "spec.support.golden"
local null = require "moonshard.util.null"

local FORMS = {
  "SELECT sale.state FROM sale WHERE customer_id = %s AND sale_id = %s",
  "UPDATE sale SET units = 1 WHERE customer_id = %s AND sale_id = %s",
  "DELETE FROM line WHERE customer_id = %s AND sale_id = %s::int",
  "INSERT INTO sale (customer_id, sale_id) VALUES (%s, %s)",
  "INSERT INTO sale (customer_id, sale_id, state) VALUES (%s, %s, upper('a')) RETURNING sale.state",
  "SELECT 1 FROM sale JOIN line USING (customer_id, sale_id) WHERE customer_id = %s AND sale_id = %s",
  "SELECT 1 FROM sale WHERE customer_id = %s AND date '2024-01-01' < '2024-02-01'::date AND sale_id = %s",
  "UPDATE sale SET units = 1 WHERE customer_id = %s AND sale_id = %s AND units < 1 + date 'today' - date '2024-01-01'",
  "INSERT INTO sale (customer_id, sale_id, state) VALUES (%s, %s, date '2024-01-01')",
}

local function answer(engine, ...)
  local plan, _, sqlstate = engine:plan(...)
  return plan and { plan.tier, plan.reason, golden.show(plan) } or sqlstate
end

describe("a cached point statement", function()
  it("is planned as it was the first time", function()
    local warm, cold = golden.engine(), golden.engine()
    local function check(...)
      cold.schema_cache:forget()
      local expected = answer(cold, ...)
      for _ = 1, 3 do
        assert.same(expected, answer(warm, ...))
      end
    end
    for _, form in ipairs(FORMS) do
      for _, a in ipairs { 0, 1, -3, "5", 2.5, 9007199254740993LL, null } do
        for b = 2, 3 do
          check(form:format("$2", "$1"), b, a)
          check(form:format(b, "$1"), a)
        end
      end
      for _, a in ipairs { "0", "1", "-3", "'5'", "2.5", "9007199254740993", "NULL" } do
        check(form:format(a, 2))
        check(form:format(3, a))
      end
      check(form:format("$1", "$2"), 1)
      check(form:format("1", "'2"))
    end
    check("INSERT INTO sale (customer_id, sale_id) VALUES (1, 2), (2, 3)")
    check("INSERT INTO sale (customer_id, sale_id) VALUES ($1, $2), ($3, $4)", 1, 2, 2, 3)
  end)

  it("is planned alike with no catalog, however its keys are written", function()
    local function bare_engine()
      local engine = golden.engine()
      local none = require("moonshard.catalog").new()
      engine.current.offline = function() return none end
      return engine
    end
    local warm = bare_engine()
    for _, key in ipairs { 7, -7, "7", " 8", "x", 7LL, 9007199254740993LL, "9007199254740993" } do
      for _, sql in ipairs { "SELECT 1 FROM customer WHERE id = $1", "SELECT 1 FROM word WHERE word = $1" } do
        local expected = answer(bare_engine(), sql, key)
        for _ = 1, 4 do
          assert.same(expected, answer(warm, sql, key))
        end
      end
    end
  end)

  it("takes the point path", function()
    local engine = golden.engine()
    for _, form in ipairs(FORMS) do
      assert.truthy(engine:plan(form:format(1, 2)).plan.point, form)
    end
    -- Plans with literals and with parameters share their keys.
    engine = golden.engine()
    local held = engine:plan(FORMS[1]:format("$1", "$2"), 1, 2)
    assert.truthy(held.plan.point and engine:plan(FORMS[#FORMS]:format(1, 2)).plan.point)
  end)

  it("stays on the short path with a cast date literal, which is still checked across nodes", function()
    local engine, form = golden.engine(), "SELECT date '%s' FROM customer WHERE id %s 3"
    local text = form:format("today", "=")
    for _ = 1, 3 do assert(engine:plan(text)) end
    local _, sql = require("moonshard.route.quick").find(engine.schema_cache.previews, text, {})
    assert.equal("SELECT date 'today' FROM customer_1 WHERE id = 3", sql)
    assert.equal("0A000", select(3, engine:plan(form:format("today", "<>"))))
  end)

  it("keeps two shapes of one hash on the short path", function()
    local quick, shape = require "moonshard.route.quick", require "moonshard.ffi.shape"
    local fresh, by_hash, pair = golden.engine(), {}, nil
    for i = 1, math.huge do
      local text = ("SELECT 1 AS c%d FROM sale WHERE customer_id = 1 AND sale_id = 2"):format(i)
      shape.scan(text)
      pair = by_hash[shape.state.key_hash] and { by_hash[shape.state.key_hash], text }
      if pair then break end
      by_hash[shape.state.key_hash] = text
    end
    local first = { fresh:plan(pair[1]).units[1].sql, fresh:plan(pair[2]).units[1].sql }
    for _, text in ipairs(pair) do assert(fresh:plan(text)) end
    for i, text in ipairs(pair) do
      assert.equal(first[i], (select(2, quick.find(fresh.schema_cache.previews, text, {}))))
    end
  end)

  it("runs in compiled code, with no trace abandoned", function()
    local script = [[
      local engine = assert(require("moonshard").load("spec/fixtures/rules.yaml"))
      local literal, aborts, exits = {}, 0, 0
      local form = "SELECT 1 FROM sale WHERE customer_id = %s AND sale_id = %s"
      for i = 1, 64 do literal[i] = form:format(i, math.floor(i / 2) + 1) end
      local bound = form:format("$1", "$2")
      local function run(count)
        for i = 1, count do assert(engine:plan(literal[i % 64 + 1])) end
        for i = 1, count do assert(engine:plan(bound, i, math.floor(i / 2) + 1)) end
      end
      run(64)
      jit.flush()
      run(50000)
      jit.attach(function(what) aborts = aborts + (what == "abort" and 1 or 0) end, "trace")
      jit.attach(function() exits = exits + 1 end, "texit")
      local interpreted = 0
      debug.sethook(function() interpreted = interpreted + 1 end, "", 100)
      run(20000)
      debug.sethook()
      print(aborts, exits, interpreted * 100)
    ]]
    -- In a process of its own, since the compiler's state depends on all that ran before.
    local path = os.tmpname()
    finally(function() os.remove(path) end)
    local file = assert(io.open(path, "w"))
    file:write(script)
    file:close()
    local child = assert(io.popen("build/moonshard lua " .. path))
    local aborts, exits, bytecodes = child:read("*n", "*n", "*n")
    child:close()
    assert.equal(0, aborts)
    assert.is_true(exits < 4000, exits .. " exits in 40,000 calls")
    assert.is_true(bytecodes < 40000 * 50, bytecodes .. " bytecodes interpreted in 40,000 calls")
  end)
end)
