-- One engine for each rules file, which all the clients of a process share.
local moonshard = require "moonshard"

local engines = {}

local loaded = {}

---@param path string
---@param options? moonshard.Options count only in the call that loads the rules
---@return moonshard.Engine? engine
---@return string? message
function engines.of(path, options)
  if loaded[path] then return loaded[path] end
  local engine, message = moonshard.load(path, options)
  loaded[path] = engine
  return engine, message
end

return engines
