-- An engine's connection pools, one for each data source.
local pool = require "moonshard.pg.pool"
local stream = require "moonshard.exec.stream"

local pools = {}

---@class moonshard.Pools
---@field host moonshard.Host
---@field named table<string, moonshard.Pool>
---@field streams moonshard.Stream[] those that hold a connection
local Pools = {}
Pools.__index = Pools

---Opens nothing.
---@param rules { sources: moonshard.Source[] }
---@param host moonshard.Host
---@return moonshard.Pools
function pools.new(rules, host)
  local self = setmetatable({ host = host, named = {}, streams = {} }, Pools)
  local function reclaim() stream.reclaim(self) end
  for _, source in ipairs(rules.sources) do self.named[source.name] = pool.new(source, host, reclaim) end
  return self
end

---@param source string
---@return moonshard.Pool
function Pools:of(source)
  return self.named[source] or error(("there is no data source %q"):format(tostring(source)))
end

function Pools:close()
  stream.reclaim(self)
  for _, each in pairs(self.named) do each:close() end
end

return pools
