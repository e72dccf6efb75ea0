local process = require "spec.support.process"

local RULES = "rules/orders/rules.yaml"

local function explain(...)
  return process.run { "build/moonshard", "explain", ... }
end

describe("moonshard explain", function()
  it("shows the route and the rewritten statement", function()
    local outcome = explain(RULES, "SELECT * FROM t_order WHERE user_id = $1 AND order_id = 4", "--param", "7")
    assert.same({ 0, "" }, { outcome.status, outcome.stderr })
    assert.matches("^relay, 1 unit[^\n]*\n  ds_1  SELECT %* FROM t_order_0 .+\n +$1 = '7'\n", outcome.stdout)
  end)

  it("shows the tree of operators", function()
    local sql = "SELECT count(*) FROM t_order"
    assert.matches("\noperators\n  Finish (1 unit)\n    Spool: rows of t_order\n      Append\n"
      .. "        Scatter (4 units)\n", explain(RULES, sql).stdout, 1, true)
    local root = require("cjson").decode(explain(RULES, sql, "--json").stdout).operators[1]
    assert.same({ "Finish", { "ds_0" }, "Spool" }, { root.name, root.sources, root.inputs[1].name })
  end)

  it("reads the statement from standard input", function()
    local outcome = process.run({ "build/moonshard", "explain", RULES, "-" }, "SELECT * FROM t_order")
    assert.matches("^concat, 4 units", outcome.stdout)
  end)

  it("reports a syntax error at its place", function()
    local message = 'moonshard: syntax error at or near "SELEC" (SQLSTATE 42601)\nLINE 1: SELEC 1\n        ^\n'
    assert.same({ status = 1, stdout = "", stderr = message }, explain(RULES, "SELEC 1"))
  end)

  it("reports a missing rules file in one line", function()
    local outcome = explain("rules/none.yaml", "SELECT 1")
    assert.equal(1, outcome.status)
    assert.matches("^moonshard: [^\n]*rules/none.yaml[^\n]*\n$", outcome.stderr)
  end)
end)
