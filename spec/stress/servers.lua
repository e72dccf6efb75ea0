-- Three data sources on two servers that can be crashed. ds_1 has the second server to itself.
local sandbox = require "moonshard.sandbox.postgres"

local servers = {}

-- Returns the two servers, and the URLs of ds_0, ds_1 and ds_2.
function servers.start(settings)
  local first, second = sandbox.start { settings = settings }, sandbox.start { settings = settings }
  first:create_database("bank")
  second:create_database("bank")
  first:create_database("annex")
  return { first, second }, { first:url("bank"), second:url("bank"), first:url("annex") }
end

return servers
