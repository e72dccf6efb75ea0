-- A client with pgmoon's interface, so that an application moves by changing only how it connects.
local Client = require "moonshard.pgmoon.client"
local engines = require "moonshard.pgmoon.engines"

local HELPERS = {
  ["pgmoon.arrays"] = require "moonshard.pgmoon.arrays",
  ["pgmoon.hstore"] = require "moonshard.pgmoon.hstore",
  ["pgmoon.json"] = require "moonshard.pgmoon.json",
}

-- In pgmoon, `new` and `Postgres` are one class: it can be called, and it has the methods and `NULL`.
local function module_with(new)
  local class = setmetatable({ __base = Client }, {
    __index = Client, __newindex = Client, __call = function(_, config) return new(config) end,
  })
  return { new = class, Postgres = class, VERSION = "1.17.0" }
end

local pgmoon = module_with(Client.new)

pgmoon.engine = engines.of

---Makes `require "pgmoon"` and its helper modules give these ones. A configuration that names neither `rules` nor an
---`engine` is for some other database, and still gets the real pgmoon.
---@param new? fun(config: moonshard.pgmoon.Config): moonshard.pgmoon.Client internal: makes the clients
function pgmoon.install(new)
  for name, helper in pairs(HELPERS) do package.loaded[name] = helper end
  package.loaded.pgmoon = module_with(function(config)
    if config and (config.rules or config.engine) then return (new or Client.new)(config) end
    local is_installed, real = pcall(require, "pgmoon.init")
    if is_installed then return real.new(config) end
    -- Its `connect` says that the rules are missing.
    return Client.new(config)
  end)
end

return pgmoon
