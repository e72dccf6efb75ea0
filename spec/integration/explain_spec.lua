local json = require "cjson"
local process = require "spec.support.process"
local world = require "spec.support.world"

local EXTRA_RULES = [[
- !ENCRYPT
  tables:
    line: {columns: {sku: {cipher: {name: sku_c, encryptorName: aes}}}}
  encryptors:
    aes: {type: AES, props: {aes-key-value: secret-key}}
- !MASK
  tables:
    customer: {columns: {name: {maskAlgorithm: ends}}}
  maskAlgorithms:
    ends: {type: KEEP_FIRST_N_LAST_M, props: {first-n: 1, last-m: 1, replace-char: "*"}}
]]
local JOIN = "SELECT a.id FROM customer a JOIN customer b ON a.name = b.name AND a.id <> b.id"
local CONTENTS = { "SELECT id, town FROM customer", "SELECT state, label FROM state", "SELECT * FROM word" }

describe("EXPLAIN", function()
  local w

  local function text(sql, params)
    local lines = {}
    for i, row in ipairs(assert(w.session:raw(sql, params)).rows) do lines[i] = row[1] end
    return table.concat(lines, "\n")
  end

  local function state(sql)
    return (select(3, w.session:raw(sql)))
  end

  local function same_contents()
    for _, sql in ipairs(CONTENTS) do w:same(sql) end
  end

  -- Each operator as "Name rows", from the root down.
  local function outline(node, into)
    into[#into + 1] = node["Node Type"] .. (node["Actual Rows"] and (" %d"):format(node["Actual Rows"]) or "")
    for _, input in ipairs(node.Plans or {}) do outline(input, into) end
    return table.concat(into, ", ")
  end

  local function analyzed(sql)
    return json.decode(text("EXPLAIN (ANALYZE, FORMAT JSON) " .. sql))[1]
  end

  lazy_setup(function()
    local file = assert(io.open "spec/fixtures/rules.yaml")
    w = world.new { rules = file:read "*a" .. EXTRA_RULES, setup = {
      "INSERT INTO customer VALUES (1, 'secret-a', 'York'), (2, 'secret-a', 'York'), (3, 'secret-b', 'Leeds')",
      "INSERT INTO line VALUES (1, 1, 1, 'secret-sku', 1), (2, 2, 2, 'secret-sku', 1)",
      "ALTER TABLE state ADD made timestamptz DEFAULT now()",
      "INSERT INTO state VALUES ('open', 'Open')",
    } }
    file:close()
  end)

  lazy_teardown(function() w:close() end)

  it("gives PostgreSQL's own output for one node", function()
    assert.matches("^Index Only Scan.* on customer_1.*loops=1",
      text("EXPLAIN ANALYZE SELECT id FROM customer WHERE id = $1", { 1 }))
    assert.matches("^<explain", text "EXPLAIN (FORMAT XML) SELECT 1")
  end)

  it("shows the operators, with each server's plan under the Scatter", function()
    local shown = text("EXPLAIN (ANALYZE, COSTS OFF, TIMING OFF, SUMMARY OFF) SELECT id FROM customer WHERE town <> $1",
      { "x" })
    assert.equal([[
Append (actual rows=3)
  ->  Scatter (actual rows=3)
        Unit 1 of 2, on ds_0 (actual rows=1):
          Seq Scan on customer_0
            Filter: (town <> 'x'::text)
        Unit 2 of 2, on ds_1 (actual rows=2):
          Seq Scan on customer_1
            Filter: (town <> 'x'::text)]], shown)
  end)

  it("counts and times each operator", function()
    assert.equal("Limit 1, Merge Sort 1, Scatter 2",
      outline(analyzed("SELECT id FROM customer ORDER BY id LIMIT 1").Plan, {}))
    assert.equal("Finish 1, Spool 2, Append 2, Scatter 2", outline(analyzed("SELECT count(*) FROM customer").Plan, {}))
    local slow = analyzed "SELECT pg_sleep(0.02) FROM customer"
    local scatter = slow.Plan.Plans[1]
    assert.is_true(scatter["Actual Total Time"] >= 20)
    assert.is_true(slow["Execution Time"] >= scatter["Actual Total Time"])
    assert.equal("customer_0", scatter.Units[1]["Server Plan"][1].Plan["Relation Name"])
  end)

  for _, sql in ipairs {
    JOIN,
    "SELECT a.sku FROM line a JOIN line b ON a.sku = b.sku",
    "SELECT DISTINCT town FROM customer ORDER BY town",
    "SELECT id FROM customer ORDER BY id LIMIT (SELECT count(*) - 1 FROM customer)",
    "SELECT id FROM customer WHERE name = (SELECT name FROM customer ORDER BY id LIMIT 1)",
    "SELECT id FROM customer WHERE name IN (SELECT name FROM customer WHERE town = 'York')",
    "WITH c AS (SELECT id, town FROM customer) SELECT a.id FROM c a JOIN c b USING (town)",
    "SELECT count(*) FROM (SELECT id FROM customer UNION ALL SELECT uses FROM word) u",
    "INSERT INTO word VALUES ('a', 1), ('b', 1), ('c', 1), ('d', 1)",
    "INSERT INTO customer (id) VALUES (5 + 5), (5 + 6)",
    "INSERT INTO word SELECT 'w' || id, 1 FROM customer",
    "UPDATE word SET uses = uses + 1",
    "UPDATE word SET uses = uses + (SELECT count(*) FROM customer)",
    "UPDATE customer SET id = id + 0, town = town || 'x' RETURNING id",
    "UPDATE state SET label = label || '!'",
    "INSERT INTO state VALUES ('n' || 1, 'New')",
    "WITH gone AS (DELETE FROM word WHERE word < 'c' RETURNING word) SELECT word FROM gone",
    "WITH t AS (SELECT town FROM customer), w AS (UPDATE word SET uses = 7 WHERE word NOT IN (SELECT 'x' FROM t) "
      .. "RETURNING 1) SELECT * FROM w, t",
    "DELETE FROM word WHERE word IN (SELECT 'w' || id FROM customer)",
  } do
    it("changes nothing, and under ANALYZE runs once: " .. sql, function()
      local planned = text("EXPLAIN VERBOSE " .. sql)
      assert.not_matches("actual", planned)
      same_contents()
      local shown = text("EXPLAIN (ANALYZE, VERBOSE, FORMAT JSON) " .. sql)
      assert.equal(assert(w:reference(sql)).count, json.decode(shown)[1].Plan["Actual Rows"])
      same_contents()
      assert.equal(planned:match "^[^:\n]*", json.decode(shown)[1].Plan["Node Type"])
      assert.not_matches("Never Executed", shown)
      assert.not_matches("secret", planned .. shown)
    end)
  end

  it("keeps a write's checks under ANALYZE, and undoes all of it on a failure", function()
    assert.equal("23505", state "EXPLAIN ANALYZE INSERT INTO sale (sale_id, customer_id) VALUES (9001, 1), (9001, 2)")
    assert.equal("23505", state "EXPLAIN ANALYZE UPDATE customer SET id = 2 WHERE id = 1")
    assert.equal("22012", state "EXPLAIN ANALYZE UPDATE customer SET town = 1 / (id - 1)")
    same_contents()
  end)

  it("can be read as a stream", function()
    local first
    for row in w.session:rows("EXPLAIN ANALYZE SELECT id FROM customer WHERE id < 4 ORDER BY id") do
      first = first or row["QUERY PLAN"]
    end
    assert.matches("^Merge Sort .* rows=3%)$", first)
  end)

  it("is undone with its transaction", function()
    assert(w.session:raw "BEGIN")
    assert.matches("^Modify: customer %(actual time=[%d.]+ ms rows=3%).*\nExecution Time: [%d.]+ ms$",
      text "EXPLAIN ANALYZE DELETE FROM customer WHERE id < 4")
    assert(w.session:raw "ROLLBACK")
    same_contents()
  end)

  it("runs nothing when an option is wrong", function()
    assert.equal("0A000", state "EXPLAIN (ANALYZE, FORMAT YAML) DELETE FROM customer")
    assert.equal("42601", state "EXPLAIN (ANALYZE, SPEED) DELETE FROM customer")
    assert.equal("42601", state "EXPLAIN (ANALYZE perhaps) DELETE FROM customer")
    assert.equal("22023", state "EXPLAIN (TIMING) DELETE FROM customer")
    same_contents()
  end)
end)

-- The golden plans have every kind of operator.
for name, fixture in pairs {
  reads = { setup = require "spec.fixtures.rows" },
  writes = { setup = require "spec.fixtures.rows" },
  children = { rules = "spec/fixtures/family/rules.yaml", setup = {
    "INSERT INTO sale VALUES (1, 1), (4, 2), (5, 1)", "INSERT INTO shipment VALUES (1, 1, 'a')" } },
} do
  describe("EXPLAIN of the golden " .. name, function()
    local w

    local function undone(sql)
      assert(w.session:raw "BEGIN")
      local answer, message, sqlstate = w.session:raw(sql)
      assert(w.session:raw "ROLLBACK")
      return answer, sqlstate, message
    end

    lazy_setup(function() w = world.new(fixture) end)
    lazy_teardown(function() w:close() end)

    for sql in ("\n" .. process.read_file(("spec/plans/golden/%s.txt"):format(name))):gmatch "\n(%u[^\n]*)" do
      it("has the outcome of " .. sql, function()
        local answer, sqlstate = undone(sql)
        local shown, shown_state, message = undone("EXPLAIN (ANALYZE, FORMAT JSON) " .. sql)
        assert.equal(sqlstate, shown_state, message)
        if not answer then return end
        assert(undone("EXPLAIN " .. sql))
        local root = json.decode(shown.rows[1][1])[1].Plan
        -- PostgreSQL's own plan of a write counts only the rows of RETURNING.
        if root["Node Type"] ~= "ModifyTable" then assert.equal(answer.count, root["Actual Rows"]) end
      end)
    end
  end)
end
