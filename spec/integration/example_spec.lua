local process = require "spec.support.process"

describe("the demo", function()
  it("answers its statements and leaves nothing behind", function()
    local folder = process.make_folder()
    finally(function() process.remove_folder(folder) end)
    process.run { "chmod", "755", folder }
    local outcome = process.run {
      "env", "TMPDIR=" .. folder, "build/moonshard", "lua", "--sandbox", "rules/orders/rules.yaml",
      "demo/demo.lua",
    }
    assert.same({ 0, "" }, { outcome.status, outcome.stderr })
    assert.matches("paid +| teapot | 73.50", outcome.stdout)
    assert.equal("", process.run({ "ls", "-A", folder }).stdout)
  end)
end)
