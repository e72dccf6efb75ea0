local parse = require "moonshard.ffi.parse"
local quote = require "moonshard.sql.quote"

describe("quoting", function()
  it("leaves bare only names that are safe anywhere", function()
    for _, name in ipairs { "t_0", "_a", "name", "abort", "zone" } do assert.equal(name, quote.name(name)) end
    for _, name in ipairs { "order", "user", "int", "left", "system_user", "json", "T", "0a", "a b", "a$", "é" } do
      assert.equal('"' .. name .. '"', quote.name(name))
    end
  end)

  it("gives the parser back the same text", function()
    for _, text in ipairs { "a", "'", "\\", "\\'; --", '"', "a'\n'b", "%1", "é$$" } do
      local stmts = parse.statement(("SELECT %s AS %s"):format(quote.string(text), quote.name(text)))
      local target = stmts[1].stmt.SelectStmt.targetList[1].ResTarget
      assert.same({ text, text }, { target.val.A_Const.sval.sval, target.name })
    end
  end)

  it("rejects NUL and invalid UTF-8", function()
    for _, write in ipairs { quote.name, quote.string } do
      for _, text in ipairs { "a\0", "\195" } do assert.equal("22021", select(2, pcall(write, text)).sqlstate) end
    end
  end)
end)
