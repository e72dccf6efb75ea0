local host = require "moonshard.standalone.host"
local lfs = require "lfs"
local postgres = require "spec.support.postgres"
local sandbox = require "moonshard.sandbox.postgres"

describe("the throwaway server", function()
  it("says why it cannot start", function()
    local failure = postgres.failure_of(sandbox.start, { settings = { no_such_setting = 1 } })
    assert.matches("no_such_setting", failure.message)
  end)

  it("leaves nothing behind when its owner is killed", function()
    local owner = assert(io.popen([[exec build/moonshard lua /dev/stdin <<'LUA'
      local ffi = require "ffi"
      ffi.cdef "int raise(int);"
      local server = require("moonshard.sandbox.postgres").start()
      print(server.directory, io.open(server.directory .. "/data/postmaster.pid"):read())
      io.stdout:flush()
      ffi.C.raise(9)
LUA]]))
    local directory, pid = owner:read("*a"):match("^(.+)\t(%d+)\n$")
    owner:close()
    local function is_left()
      return lfs.attributes(directory) ~= nil or lfs.attributes("/proc/" .. pid .. "/cwd") ~= nil
    end
    for _ = 1, 1000 do
      if is_left() then host.sleep(0.02) end
    end
    assert.is_false(is_left())
  end)
end)
