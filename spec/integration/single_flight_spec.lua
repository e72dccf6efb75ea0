local cqueues = require "cqueues"
local dispatchers = require "moonshard.exec.dispatcher"
local queries = require "moonshard.exec.catalog.introspect_sql"
local world = require "spec.support.world"

describe("sessions that all need a table's definition at once", function()
  it("ask the server for it once", function()
    local w = world.new()
    local Dispatcher, asked = getmetatable(dispatchers.new(w.engine.pools)), 0
    local run, host = Dispatcher.run, w.engine.pools.host
    local now, frozen = host.now, host.now()
    finally(function()
      Dispatcher.run, host.now = run, now
      w:close()
    end)
    function Dispatcher:run(units, ...)
      if units[1].sql == queries.relation then asked = asked + 1 end
      return run(self, units, ...)
    end
    w.engine.schema_cache:forget()
    -- On a slow machine the others would otherwise lose patience.
    host.now = function() return asked == 1 and frozen or now() end
    local controller, answered = cqueues.new(), 0
    for _ = 1, 20 do
      controller:wrap(function()
        assert(w.engine:query("SELECT * FROM customer WHERE id = 1"))
        answered = answered + 1
      end)
    end
    assert(controller:loop())
    assert.same({ 1, 20 }, { asked, answered })
  end)
end)
