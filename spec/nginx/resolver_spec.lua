local nginx = require "spec.support.nginx"
local socket = require "cqueues.socket"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://nobody@shard.test/none", maxPoolSize: 1, connectionTimeout: 5000}
]]

describe("in nginx, a thread that is killed while a host name is resolved", function()
  it("gives its slot to its request's next statement", function()
    local silent = assert(socket.listen({ host = "127.0.0.1", port = 0, type = socket.SOCK_DGRAM }):listen())
    local resolver = ("resolver 127.0.0.1:%d; resolver_timeout 300ms;"):format(select(3, silent:localname()))
    local server = nginx.start { rules = RULES, http = resolver }
    finally(function()
      server:stop()
      silent:close()
    end)
    local message, sqlstate = server:run(function()
      assert(ngx.thread.kill(ngx.thread.spawn(function() engine:query("SELECT 1") end)))
      return select(2, engine:query("SELECT 1"))
    end)
    assert.equal("08001", sqlstate, message)
    assert.matches("could not be resolved", message)
  end)
end)
