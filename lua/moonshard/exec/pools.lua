-- An engine's connection pools, one for each data source.
local pool = require "moonshard.pg.pool"

local pools = {}

---@class moonshard.Pools
---@field host moonshard.Host
---@field named table<string, moonshard.Pool>
local Pools = {}
Pools.__index = Pools

---Opens nothing.
---@param rules { sources: moonshard.Source[] }
---@param host moonshard.Host
---@return moonshard.Pools
function pools.new(rules, host)
  local named = {}
  for _, source in ipairs(rules.sources) do named[source.name] = pool.new(source, host) end
  return setmetatable({ host = host, named = named }, Pools)
end

---@param source string
---@return moonshard.Pool
function Pools:of(source)
  return self.named[source] or error(("there is no data source %q"):format(tostring(source)))
end

function Pools:close()
  for _, each in pairs(self.named) do each:close() end
end

return pools
