local hostile = require "spec.support.hostile_texts"
local parse = require "moonshard.ffi.parse"

local function first_target(text)
  return parse.statement(text)[1].stmt.SelectStmt.targetList[1].ResTarget.val
end

describe("parsing", function()
  it("shows a list's first item only, at true offsets", function()
    local stmts, tokens = parse.statement 'SELECT a IN (-1, 2, 3), /*c*/ "b"::t, $1'
    local targets = stmts[1].stmt.SelectStmt.targetList
    assert.equal(1, #targets[1].ResTarget.val.A_Expr.rexpr.List.items)
    assert.equal(30, targets[2].ResTarget.location)
    assert.same({
      n = 13,
      kind = { "word", "word", "word", "(", "operator", "number", ")", ",", "quoted", "::", "word", ",", "param" },
      start = { 0, 7, 9, 12, 13, 14, 21, 22, 30, 33, 35, 36, 38 },
      stop = { 6, 8, 11, 13, 14, 15, 22, 23, 33, 35, 36, 37, 40 },
      slot = { false, false, false, false, 1, 1, false, false, false, false, false, false, 3 },
    }, tokens)
  end)

  it("reads comments as PostgreSQL does", function()
    assert.equal("AEXPR_IN", first_target("SELECT a NOT /*c*/ IN (b)").A_Expr.kind)
    assert.equal("a--b", first_target("SELECT 'a-' --c\n --d\n'-b'").A_Const.sval.sval)
    assert.has_error(function() parse.statement "SELECT 'a' /*c*/\n'b'" end)
    assert.same({}, (parse.statement "; --c"))
  end)

  it("places a syntax error by characters", function()
    local _, failure = pcall(parse.statement, "SELECT /*é*/ 'é' IN (1, 'é') FROM FROM")
    assert.same({ sqlstate = "42601", message = 'syntax error at or near "FROM"', position = 35 }, failure)
  end)

  it("decodes a deep tree whole", function()
    local node, depth = first_target([[SELECT '{["\']] .. (" || '}\\\"'"):rep(3000)), 0
    while node.A_Expr do
      assert.equal('}\\"', node.A_Expr.rexpr.A_Const.sval.sval)
      node, depth = node.A_Expr.lexpr, depth + 1
    end
    assert.same({ 3000, '{["\\' }, { depth, node.A_Const.sval.sval })
  end)

  it("has a bare form that only says whether the text parses", function()
    assert.same({ true, false }, { parse.bare "SELECT 1", parse.bare "SELECT FROM FROM" })
  end)

  for _, case in ipairs(hostile.cases) do
    it(("answers %s with %s"):format(case[1], case[2]), function()
      assert.equal(case[2], coroutine.wrap(hostile.outcome)(case))
    end)
  end
end)
