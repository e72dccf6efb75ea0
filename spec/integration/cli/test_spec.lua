local lfs = require "lfs"
local process = require "spec.support.process"

local ORDERS = "rules/orders/rules.yaml"

describe("moonshard test", function()
  local folder
  before_each(function() folder = process.make_folder() end)
  after_each(function() process.remove_folder(folder) end)

  local function write(name, text) return process.write_file(folder .. "/" .. name, text) end
  local function test(...) return process.run { "build/moonshard", "test", ... } end

  for name in lfs.dir("rules") do
    if not name:find "^%." then
      it("passes the tests of rules/" .. name .. ", also on shards", function()
        local outcome = test(("rules/%s/rules.yaml"):format(name), "--sandbox")
        assert.same({ 0, "" }, { outcome.status, outcome.stderr }, outcome.stdout)
        assert.matches("^[1-9]%d* passed, 0 failed\n$", outcome.stdout)
      end)
    end
  end

  local MIXED = [[
tests:
- name: "right #1"
  sql: SELECT * FROM t_order WHERE user_id = 7 AND order_id = 1
  nodes: [ds_1.t_order_1]
- name: wrong <&>
  sql: SELECT * FROM t_order WHERE user_id = 7
  nodes: [ds_1.t_order_0, ds_0.t_order_1]
]]

  it("shows a difference with the test's line, and exits with 1", function()
    local outcome = process.run({ "build/moonshard", "test", ORDERS, "-" }, MIXED)
    assert.equal(1, outcome.status)
    assert.equal([[
FAIL -:5: wrong <&>
  nodes (- expected, + actual)
  - ds_0.t_order_1
    ds_1.t_order_0
  + ds_1.t_order_1
1 passed, 1 failed
]], outcome.stdout)
  end)

  it("writes TAP and JUnit", function()
    local path = write("a.yaml", MIXED)
    assert.matches("^TAP version 13\n1..2\nok 1 %- right \\#1\nnot ok 2 %- wrong <&>\n# ",
      test(ORDERS, path, "--format", "tap").stdout)
    local xml = test(ORDERS, path, "--format", "junit").stdout
    assert.matches('<testsuites tests="2" failures="1">', xml, 1, true)
    assert.matches('name="wrong &lt;&amp;&gt;"[^>]* line="5">%s*<failure message="nodes', xml)
  end)

  it("fails on an error that is missing, different or unexpected", function()
    local outcome = test(ORDERS, write("a.yaml", [[
tests:
- {sql: SELECT 1, error: 0A000}
- {sql: SELEC 1, error: 0A000}
- {sql: SELEC 1}
- {sql: SELECT 1, hint: {source: nowhere}}
- {sql: SELEC 1, error: 42601}
]]))
    assert.matches("there is no data source \"nowhere\"\n1 passed, 4 failed\n$", outcome.stdout)
  end)

  it("updates only what changed, keeping comments, layout and line ends", function()
    local path = write("a.yaml", (([[
# top
tests:
    # first
  - sql: SELECT * FROM t_order WHERE user_id = 7 AND order_id = 1   # why
    nodes:   # was
      # inside
      - ds_0.t_order_0
    tier:    relay

  # second
  - sql: |
      SELECT 'a: b' FROM t_order
      WHERE user_id = $1 AND order_id = 2 AND status = $2
    params: [8, null]
  - sql: SELECT * FROM t_order WHERE user_id = $1 AND order_id = 2
    error: 0A000
    params: [8]
  - nodes: [ds_0]
    sql: SELEC
# end
]]):gsub("\n", "\r\n")))
    assert.equal(0, test(ORDERS, path, "--update").status)
    assert.equal(([[
# top
tests:
    # first
  - sql: SELECT * FROM t_order WHERE user_id = 7 AND order_id = 1   # why
    # inside
    nodes: [ds_1.t_order_1]   # was
    tier:    relay

  # second
  - sql: |
      SELECT 'a: b' FROM t_order
      WHERE user_id = $1 AND order_id = 2 AND status = $2
    params: [8, null]
    nodes: [ds_0.t_order_0]
    units:
    - source: ds_0
      sql: "SELECT 'a: b' FROM t_order_0\nWHERE user_id = $1 AND order_id = 2 AND status = $2\n"
      params: [8, null]
  - sql: SELECT * FROM t_order WHERE user_id = $1 AND order_id = 2
    params: [8]
    nodes: [ds_0.t_order_0]
    units:
    - source: ds_0
      sql: SELECT * FROM t_order_0 WHERE user_id = $1 AND order_id = 2
      params: [8]
  -
    sql: SELEC
    error: 42601
# end
]]):gsub("\n", "\r\n"), process.read_file(path))
    assert.equal("4 passed, 0 failed\n", test(ORDERS, path, "--update").stdout)
  end)

  it("leaves a test in flow style for its author to update", function()
    local text = "tests:\n- {sql: SELECT 1, nodes: [ds_9]}\n"
    local outcome = test(ORDERS, write("a.yaml", text), "--update")
    assert.same({ 1, text }, { outcome.status, process.read_file(folder .. "/a.yaml") })
    assert.matches("edit this one", outcome.stdout)
  end)

  it("fixes the clock and the keys, applies hints, and finds tests beside the rules", function()
    local rules = write("own.yaml", [[
dataSources: {a: {url: "jdbc:mysql://127.0.0.1:1/a"}, b: {url: "jdbc:mysql://127.0.0.1:1/b"}}
rules:
- !SHARDING
  tables:
    t:
      actualDataNodes: a.t, b.t
      databaseStrategy: {hint: {shardingAlgorithmName: given}}
      keyGenerateStrategy: {column: id, keyGeneratorName: ids}
  shardingAlgorithms: {given: {type: HINT_INLINE}}
  keyGenerators: {ids: {type: UUID}}
]])
    write("own_test.yaml", [[
hint: {database: b}
tests:
- sql: INSERT INTO t (x) VALUES (1), (2)
  keys: [mine]
  units: [{source: b, sql: "INSERT INTO t (x, id) VALUES (1, 'mine'), (2, '00000000-0000-4000-8000-000000000001')"}]
]])
    write("own_test.lua", [[
return { tests = {
  { run = function() assert(os.date("!%F") == "2024-01-01") end },
  { now = 5, run = function() assert(os.time() == 5) end },
  { sql = "SELECT * FROM t", hint = { database = "a" }, nodes = { "a.t" } },
  { run = function() error("on purpose") end },
} }]])
    assert.matches("^FAIL [^\n]*test 4\n[^\n]*own_test.lua:5: on purpose\n4 passed, 1 failed\n$", test(rules).stdout)
  end)

  it("finds with --sandbox what the shards answer differently, and what fails on both sides", function()
    local outcome = test(ORDERS, "--sandbox", write("a.yaml", [[
setup: ["INSERT INTO t_order VALUES (1, 7)"]
tests:
- sql: SELECT tableoid::regclass::text AS home FROM t_order WHERE user_id = 7 AND order_id = 1
- sql: SELECT missing FROM t_order WHERE user_id = 7 AND order_id = 1
- {sql: SELECT random(), compare: false}
]]))
    assert.matches("one database, %+ shards%)\n.-  %- [^\n]*t_order%f[^%w_].-  %+ [^\n]*t_order_1", outcome.stdout)
    assert.matches("failure when run.*42703%)\n1 passed, 2 failed\n$", outcome.stdout)
  end)

  it("names a mistake's place, without a traceback", function()
    for _, case in ipairs {
      { "a.yaml", "tests:\n- sql: SELECT 1\n  node: [x]\n", 'a.yaml:3: unknown key "node".*nodes' },
      { "b.yaml", "tests: []", "has no tests" },
      { "c.yaml", "tests: [", "c.yaml:%d: invalid YAML" },
      { "d.lua", "return {", "d.lua:1:" },
      { "e.lua", "return { tests = { { sql = 1 } } }", "sql must be a string" },
    } do
      local outcome = test(ORDERS, write(case[1], case[2]))
      assert.equal(1, outcome.status)
      assert.matches("^moonshard: [^\n]*" .. case[3] .. "[^\n]*\n$", outcome.stderr)
    end
    assert.matches("there is no spec/fixtures/rules_test.yaml", test("spec/fixtures/rules.yaml").stderr)
    assert.equal(2, test(ORDERS, "-", "--update").status)
  end)
end)
