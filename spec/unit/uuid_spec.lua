local plugin = require "moonshard.plugins.keys.uuid"
local process = require "spec.support.process"
local registry = require "moonshard.registry"

local function layout(template)
  return "^" .. template:gsub("%-", "%%-"):gsub("x", "[0-9a-f]"):gsub("v", "[89ab]") .. "$"
end

describe("UUID keys", function()
  it("are version 4 by default, with every other digit random", function()
    local next_key, digits = registry.instantiate(plugin, {}).next, {}
    local template = "xxxxxxxx-xxxx-4xxx-vxxx-xxxxxxxxxxxx"
    for _ = 1, 1000 do
      local key = next_key()
      assert.matches(layout(template), key)
      for at = 1, #key do digits[at .. key:sub(at, at)] = true end
    end
    assert.equal(30 * 16 + 4 + 5, require("table.nkeys")(digits))
  end)

  it("of version 7 begin with the time and rise", function()
    local next_key, before = registry.instantiate(plugin, { version = 7 }).next, os.time()
    local key = next_key()
    assert.matches(layout("xxxxxxxx-xxxx-7xxx-vxxx-xxxxxxxxxxxx"), key)
    local second = math.floor(tonumber(key:sub(1, 8) .. key:sub(10, 13), 16) / 1000)
    assert.is_true(second >= before and second <= os.time() + 1)
    for _ = 1, 20000 do
      local previous = key
      key = next_key()
      assert(key > previous, key)
    end
  end)

  it("can go without dashes", function()
    local key = registry.instantiate(plugin, { dashes = false }).next()
    assert.matches(layout("xxxxxxxxxxxx4xxxvxxxxxxxxxxxxxxx"), key)
  end)

  it("have no other versions", function()
    assert.error_matches(function() plugin.new { version = 5 } end, "4 or 7")
  end)

  it("differ on the two sides of a fork", function()
    local outcome = process.run({ "build/moonshard", "lua", "-" }, [[
      local ffi, random = require "ffi", require "moonshard.ffi.random"
      ffi.cdef "int fork(void); int wait(int *status);"
      random.uuid(4, false)
      if ffi.C.fork() ~= 0 then ffi.C.wait(nil) end
      print(random.uuid(4, false))
    ]])
    local child, parent = assert(outcome.stdout:match("^(%x+)\n(%x+)\n$"))
    assert.not_equal(child, parent)
  end)
end)
