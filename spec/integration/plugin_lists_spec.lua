-- The engine plans a plain list from its first item. A plugin that edits items must still reach every one.
local cjson = require "cjson"
local moonshard = require "moonshard"
local process = require "spec.support.process"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://u@127.0.0.1/a"}
  ds_1: {url: "postgresql://u@127.0.0.1/b"}
plugins: [p.lua]
rules:
- !SHARDING
  tables:
    t:
      actualDataNodes: ds_${0..1}.t_0
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: two}}
  shardingAlgorithms:
    two: {type: MOD, props: {sharding-count: 2}}
]]

local WALKER = [[
local function visit(ctx, node)
  %s
  for _, child in ipairs(node) do visit(ctx, child) end
end
return { kind = "parameter_rewriter", name = "p", %s generate = function(ctx) visit(ctx, ctx.statement.root) end }
]]

local LOWERS_TEXT = [[
  if node.tag == "A_Const" and node.sval or node.tag == "ParamRef" then
    local read = ctx:constant(node)
    local function lowered(call)
      local text = read(call)
      return type(text) == "string" and text:lower() or text
    end
    ctx:replace(node, ctx:hole(lowered, { as = node.sval and "literal" or "parameter" }))
  end
]]

describe("a plugin that walks the tree", function()
  local folder
  lazy_setup(function() folder = process.make_folder() end)
  lazy_teardown(function() process.remove_folder(folder) end)

  local function rules(visit, fields)
    process.write_file(folder .. "/p.lua", WALKER:format(visit, fields or ""))
    return process.write_file(folder .. "/rules.yaml", RULES)
  end

  local function texts(engine, sql)
    local found = {}
    for i, unit in ipairs(assert(engine:plan(sql)).units) do found[i] = unit.sql end
    return found
  end

  for _, stage in ipairs { { "before", "" }, { "after", 'after = "sharding",' } } do
    it(("replaces every item of a list, %s sharding"):format(stage[1]), function()
      local w = world.new { rules = rules(LOWERS_TEXT, stage[2]), setup = { "CREATE TABLE t (id int, a text)" } }
      finally(function() w:close() end)
      for _, case in ipairs {
        { "INSERT INTO t VALUES (1, 'A') RETURNING *" },
        { "INSERT INTO t VALUES (2, 'B'), (3, 'C'), (4, 'D') RETURNING *" },
        { "INSERT INTO t VALUES (5, NULL), (6, DEFAULT), (7, 'G'), (8, $1) RETURNING *", "H" },
        { "INSERT INTO t VALUES (9, $2), (10, $1) RETURNING *", "J", "I" },
        { "SELECT id FROM t WHERE a IN ('A', 'B') ORDER BY id" },
        { "SELECT id FROM t WHERE a IN ('C', 'D', 'G') ORDER BY id" },
        { "SELECT id FROM t WHERE a IN (NULL, $1, 'I') AND id IN (8, 9, 10) ORDER BY id", "H" },
        { "SELECT id FROM t WHERE (id, a) IN ((1, 'A'), (2, 'X'), (4, 'D')) ORDER BY id" },
        { "SELECT count(*) FROM t WHERE a = ANY (ARRAY['A', 'B', 'J'])" },
        { "SELECT id, v FROM t JOIN (VALUES ('A'), ('B')) x (v) ON a = v ORDER BY id" },
        { "DELETE FROM t WHERE id IN (1, 3) AND a IN ('X', 'C') RETURNING id" },
      } do
        local params, lowered = { unpack(case, 2) }, {}
        for i, text in ipairs(params) do lowered[i] = text:lower() end
        local expected = assert(w:reference(case[1]:lower(), lowered)).rows
        assert.is_not_nil(expected[1])
        assert.same(expected, assert(w.session:raw(case[1], params)).rows, case[1])
      end
    end)

    it(("leaves the rest as typed and the lists split, %s sharding"):format(stage[1]), function()
      local engine = assert(moonshard.load(rules(LOWERS_TEXT, stage[2])))
      local unit = "SELECT a FROM t_0 WHERE id IN (%s) AND a IN ( 'x','y' )"
      assert.same({ unit:format "2", unit:format "1, 3" },
        texts(engine, "SELECT a FROM t WHERE id IN (1, 2, 3) AND a IN ( 'X','Y' )"))
    end)
  end

  it("reaches a kind of item that the list does not start with", function()
    local engine = assert(moonshard.load(rules 'if node.isnull then ctx:append(node, "::bigint") end'))
    assert.same({ "SELECT 1 IN (2, NULL::bigint)" }, texts(engine, "SELECT 1 IN (2, NULL)"))
    engine = assert(moonshard.load(rules 'if node.fval then ctx:prepend(node, "+") end'))
    assert.same({ "SELECT 1 IN (2, +3000000000)" }, texts(engine, "SELECT 1 IN (2, 3000000000)"))
  end)

  it("checks every item", function()
    local engine = assert(moonshard.load(rules [[
      local read = node.tag == "A_Const" and ctx:constant(node)
      if read then
        ctx:check(function(call) return read(call) == "13" and require("moonshard.plugin").refuse "unlucky" end)
      end
    ]]))
    assert.equal(2, #texts(engine, "SELECT a FROM t WHERE id IN (11, 12, 14)"))
    assert.same({ nil, "unlucky", "0A000" }, { engine:plan "SELECT a FROM t WHERE id IN (11, 12, 13)" })
  end)

  it("is not run again for another length of a list that it leaves alone", function()
    local engine = assert(moonshard.load(rules [[
      if node == ctx.statement.root then
        package.loaded.walks = package.loaded.walks + 1
        ctx:append(ctx.statement:whole(), " RETURNING id")
      end
    ]]))
    package.loaded.walks = 0
    finally(function() package.loaded.walks = nil end)
    texts(engine, "INSERT INTO t (id, a) VALUES (1, NULL), (3, 'c')")
    local walks = package.loaded.walks
    assert.same({ "INSERT INTO t_0 (id, a) VALUES (1, 'a'), (3, NULL), (5, 'e') RETURNING id" },
      texts(engine, "INSERT INTO t (id, a) VALUES (1, 'a'), (3, NULL), (5, 'e')"))
    assert.equal(walks, package.loaded.walks)
  end)

  it("has a token for each item in explain", function()
    local sql = "SELECT a FROM t WHERE id = 1 AND a IN ('X', 'Y')"
    local outcome = process.run { "build/moonshard", "explain", rules(LOWERS_TEXT), sql, "--json" }
    local pass = cjson.decode(outcome.stdout).passes[1]
    assert.same({ "p", sql, "'X'", "'Y'" }, { pass.decorator, pass.sql, pass.tokens[1].at, pass.tokens[2].at })
  end)
end)
