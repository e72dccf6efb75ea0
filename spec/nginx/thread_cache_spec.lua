local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"
local shop = require "spec.support.shop"

describe("a request that is stopped while closures refer to its stack", function()
  it("keeps that stack, which no later request is given", function()
    local rules = shop.new({ postgres.shared(), postgres.shared() }, "maxPoolSize: 1")
    local server = nginx.start { rules = rules, init = "kept = {}" }
    finally(function() server:stop() end)
    server:begin(function()
      assert(engine:query("SELECT 1"))
      local own = "the first request's"
      function kept.read() return own end
      ngx.exit(200)
    end):response()
    assert.equal("the first request's", server:run(function() return tostring(kept.read()) end))
  end)
end)

describe("the Lua module's private configuration", function()
  it("is looked at only in a version whose layout is known", function()
    local function is_looked_at(version)
      local modules = {
        ffi = { cdef = function() end },
        ["moonshard.nginx.context"] = { address = function() error("looked at", 0) end },
      }
      local globals = {
        ngx = { config = { subsystem = "http", ngx_lua_version = version } },
        require = function(name) return modules[name] end,
      }
      local thread_cache = setfenv(assert(loadfile "bindings/nginx/thread_cache.lua"), globals)()
      return select(2, pcall(thread_cache.disable)) == "looked at"
    end
    assert.same({ false, true, false }, { is_looked_at(10020), is_looked_at(10028), is_looked_at(11000) })
  end)
end)
