local process = require "spec.support.process"

local function lua(source, ...)
  return process.run({ "build/moonshard", "lua", "-", ... }, source)
end

describe("the moonshard command", function()
  local folder
  before_each(function() folder = process.make_folder() end)
  after_each(function() process.remove_folder(folder) end)

  it("prints its version", function()
    local expected = { status = 0, stdout = "moonshard " .. require("moonshard.version") .. "\n", stderr = "" }
    assert.same(expected, process.run { "build/moonshard", "--version" })
  end)

  it("exits with 2 and the usage when it is called wrongly", function()
    for _, words in ipairs { {}, { "nonsense" }, { "--nonsense" }, { "shell" }, { "explain", "rules.yaml" } } do
      local outcome = process.run { "build/moonshard", unpack(words) }
      assert.same({ 2, "" }, { outcome.status, outcome.stdout })
      assert.matches("^Usage: moonshard", outcome.stderr)
    end
  end)

  describe("lua", function()
    it("hands the script its arguments untouched", function()
      local script = process.write_file(folder .. "/s.lua", "#!/bin/false\nprint(arg[0], #arg, arg[1], ...)")
      local outcome = process.run { "build/moonshard", "lua", script, "--help", "", "--", "a b" }
      assert.same({ status = 0, stdout = script .. "\t4\t--help\t--help\t\t--\ta b\n", stderr = "" }, outcome)
    end)

    it("keeps the script's exit status and ignores what it returns", function()
      assert.equal(7, lua("os.exit(7)").status)
      assert.equal(0, lua("return false").status)
    end)

    it("reports a mistake with its line and no traceback", function()
      assert.same({ status = 1, stdout = "", stderr = "moonshard: stdin:2: no\n" }, lua("\nerror('no')"))
      assert.equal("moonshard: stdin:1: no\n", lua("require('moonshard.util.errors').refuse('no')").stderr)
      assert.matches("^moonshard: stdin:1: [^\n]+\n$", lua("x = = 1").stderr)
      assert.matches("^moonshard: cannot open", process.run({ "build/moonshard", "lua", folder .. "/none" }).stderr)
    end)

    it("gives a traceback on request", function()
      local outcome = process.run({ "env", "MOONSHARD_TRACEBACK=1", "build/moonshard", "lua", "-" }, "error('no')")
      assert.matches("stack traceback", outcome.stderr)
    end)

    local WHERE = [[
      require "cjson"
      require "moonshard.ffi.core"
      print(package.searchpath("moonshard.util.errors", package.path))
      print(package.searchpath("moonshard.libcore", package.cpath))
    ]]

    it("finds its modules from any folder, through a link", function()
      local checkout = require("lfs").currentdir()
      process.run { "ln", "-s", checkout .. "/build/moonshard", folder .. "/link" }
      assert.equal(checkout .. "/lua/moonshard/util/errors.lua\n" .. checkout .. "/build/lib/moonshard/libcore.so\n",
        process.run({ "env", "-C", folder, "./link", "lua", "-" }, WHERE).stdout)
    end)

    it("finds its modules under a prefix", function()
      local share, lib = folder .. "/share/lua/5.1", folder .. "/lib/lua/5.1"
      process.run { "mkdir", "-p", folder .. "/bin", share, lib }
      process.run { "cp", "build/moonshard", folder .. "/bin" }
      process.run { "cp", "-rL", "lua/.", "build/lua/.", share }
      process.run { "cp", "-r", "build/lib/.", lib }
      assert.equal(share .. "/moonshard/util/errors.lua\n" .. lib .. "/moonshard/libcore.so\n",
        process.run({ folder .. "/bin/moonshard", "lua", "-" }, WHERE).stdout)
    end)
  end)
end)
