local world = require "spec.support.world"

describe("the directory example", function()
  local w
  setup(function() w = world.new { rules = "rules/directory/rules.yaml" } end)
  teardown(function() w:close() end)

  it("stores and finds each tenant where the directory says", function()
    w:same "INSERT INTO invoice VALUES ('acme', 1, 10), ('birch', 1, 20), ('cedar', 1, 30), ('acme', 2, 5)"
    assert.same({ { "acme" } }, w:on("dedicated", "SELECT DISTINCT tenant FROM invoice").rows)
    assert.same({ { "birch" }, { "cedar" } }, w:on("shared", "SELECT tenant FROM invoice ORDER BY 1").rows)
    w:same "SELECT tenant, sum(total) FROM invoice GROUP BY 1"
    w:same("SELECT * FROM invoice WHERE tenant = $1", { "acme" })
    local units = w.engine:plan("SELECT * FROM invoice WHERE tenant = $1", "acme").units
    assert.same({ 1, "dedicated" }, { #units, units[1].source })
  end)

  it("has no rows and no room for an unlisted tenant", function()
    assert.same({}, w:same("SELECT * FROM invoice WHERE tenant = 'elm'").rows)
    assert.equal("23514", select(3, w.session:query "INSERT INTO invoice VALUES ('elm', 1, 1)"))
  end)
end)
