local large = require "spec.support.large_statements"
local moonshard = require "moonshard"
local process = require "spec.support.process"
local world = require "spec.support.world"

local function family(name)
  for _, list in pairs(large) do
    for _, each in ipairs(list) do
      if each.name == name then return each end
    end
  end
end

describe("a large statement", function()
  local engine = assert(moonshard.load "spec/fixtures/rules.yaml")

  local function sqlstate_of(sql)
    return (select(3, engine:plan(sql)))
  end

  for _, name in ipairs { "parentheses", "CASE", "sums of aggregates", "FROM subqueries", "scalar subqueries" } do
    it("is planned with 1,000 levels of " .. name, function()
      assert.is_table(assert(engine:plan(family(name).sql(1000))))
    end)
  end

  it("is planned with 200 joins of any kind", function()
    for _, name in ipairs { "joins on the key", "joins with USING", "joins across nodes" } do
      assert.is_table(assert(engine:plan(family(name).sql(200))))
    end
  end)

  it("takes at most quadratic work, whatever is nested", function()
    -- Thousands of VM instructions, which only the interpreter counts.
    local function work(sql)
      local count = 0
      debug.sethook(function() count = count + 1 end, "", 1000)
      local plan, message = engine:plan(sql)
      debug.sethook()
      assert(plan, message)
      return count
    end
    jit.off()
    jit.flush()
    finally(jit.on)
    for _, each in ipairs(large.deep) do
      local half, whole = work(each.sql(50)), work(each.sql(100))
      assert.is_true(whole < 4.5 * half, ("%s: %d, then %d"):format(each.name, half, whole))
    end
  end)

  it("is refused with 20,000 levels of any kind", function()
    for _, each in ipairs(large.deep) do assert.equal("54001", sqlstate_of(each.sql(20000)), each.name) end
  end)

  it("is refused with more entries than PostgreSQL takes", function()
    for _, name in ipairs { "columns", "aggregates", "groups", "sort keys", "windows" } do
      assert.equal("54011", sqlstate_of(family(name).sql(1665)), name)
    end
    assert.equal("54011", sqlstate_of(("SELECT *, * FROM ("):rep(40) .. "SELECT 1" .. (") s"):rep(40)))
    assert.equal("54001", sqlstate_of(family("FROM items").sql(2501)))
  end)

  it("is refused if its tree would repeat a SET's source too often", function()
    local nested = ("UPDATE t SET (a, b) = (WITH w AS ("):rep(40) .. "SELECT 1" .. (") SELECT 1, 2)"):rep(40)
    assert.equal("54001", sqlstate_of(nested))
    assert.equal("54000", sqlstate_of(("UPDATE t SET (%sa) = ROW('%s')"):format(("a,"):rep(1500), ("x"):rep(2 ^ 20))))
  end)

  it("fails without ending a process that is short of memory", function()
    local script = [[
      local engine = assert(require("moonshard").load "spec/fixtures/rules.yaml")
      for _, terms in ipairs { 900000, 90000 } do
        print((select(3, engine:plan("SELECT 1 FROM sale WHERE true" .. (" OR a"):rep(terms)))))
        collectgarbage()
      end
      print(#engine:plan("SELECT * FROM sale").units)]]
    local path = process.write_file(os.tmpname(), script)
    local outcome = process.run { "sh", "-c", 'ulimit -v 120000 && exec build/moonshard lua "$0"', path }
    os.remove(path)
    assert.same({ status = 0, stdout = "53200\n53200\n4\n", stderr = "" }, outcome)
  end)
end)

describe("a rules file", function()
  it("is refused if an expression names too many nodes", function()
    for _, nodes in ipairs { "ds_0.t_${0..999999999}", "ds_0.t_${0..9999}_${0..9999}" } do
      local text = process.read_file("spec/fixtures/rules.yaml"):gsub("ds_0.customer_0, ds_1.customer_1", nodes)
      local path = process.write_file(os.tmpname(), text)
      local _, message, sqlstate = moonshard.load(path)
      os.remove(path)
      assert.equal("F0000", sqlstate)
      assert.matches("100,?000", message)
    end
  end)
end)

describe("a growing statement", function()
  local w
  setup(function() w = world.new { setup = require "spec.fixtures.rows" } end)
  teardown(function() w:close() end)

  it("may be 16 MB long", function()
    local sql = ("SELECT count(*) FROM customer WHERE name <> '%s'"):format(("x"):rep(2 ^ 24))
    assert.same(w:reference(sql).rows, assert(w.session:raw(sql)).rows)
  end)

  it("answers as PostgreSQL does", function()
    for _, list in ipairs { large.deep, large.wide } do
      for _, each in ipairs(list) do
        local sql = each.sql(3)
        if not (sql:find "^INSERT" or sql:find ";" or sql:find "LIMIT 1$") then w:same(sql) end
      end
    end
  end)
end)

describe("a result over max-result-bytes", function()
  it("fails, unless it is streamed", function()
    local w = world.new { rules = process.read_file "spec/fixtures/rules.yaml" .. "props: {max-result-bytes: 4MB}\n" }
    finally(function() w:close() end)
    local sql = "SELECT repeat('x', 1000) FROM generate_series(1, 10000)"
    assert.equal("54000", (select(3, w.session:query(sql))))
    local count = 0
    for _ in w.session:rows(sql) do count = count + 1 end
    assert.equal(10000, count)
  end)
end)
