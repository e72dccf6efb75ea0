-- The time that all units of a statement take for `now()`.
local result = require "moonshard.exec.result"

local clock = {}

-- JSON has ISO form whatever DateStyle says.
local ASK = "SELECT pg_catalog.to_json(pg_catalog.now()) #>> '{}'"

---@param call moonshard.Call
---@param place moonshard.Place
---@return string? time nil when the one server's own clock will do
function clock.shared_time(call, place)
  if place.alone then return nil end
  if not call.time then
    call.time = result.raw(call.session.link:run({ { source = place.source, sql = ASK } })[1]).rows[1][1]
  end
  return call.time
end

return clock
