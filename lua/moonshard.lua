-- moonshard: a sharding engine for PostgreSQL that runs inside your process.
local Engine = require "moonshard.engine"
local config = require "moonshard.config"
local environment = require "moonshard.config.environment"
local errors = require "moonshard.util.errors"
local registry = require "moonshard.registry"
local value_options = require "moonshard.values.options"
local wrappers = require "moonshard.values.wrappers"

local host = require(package.loaded.ngx and "moonshard.nginx.host" or "moonshard.standalone.host")
environment.read_with(host.getenv or os.getenv)

local moonshard = {
  null = require "moonshard.util.null",
  version = require "moonshard.version",
  register = registry.register,
  json = wrappers.json,
  from_json = wrappers.from_json,
  bytes = wrappers.bytes,
  array = wrappers.array,
  object = wrappers.object,
  number = wrappers.number,
}

local function load(path, options)
  return Engine.new(config.load(path), host, options)
end

---Checks a rules file and its plugins. It opens no connection.
---@param path string
---@param options? moonshard.Options
---@return moonshard.Engine? engine
---@return string? message
---@return string? sqlstate
function moonshard.load(path, options)
  if type(path) ~= "string" then error("the path of the rules file must be a string", 2) end
  local on_notice = (options or {}).on_notice
  if on_notice ~= nil and type(on_notice) ~= "function" then error("the option on_notice must be a function", 2) end
  local ok, engine = pcall(load, path, value_options.of_engine(options or {}))
  if ok then return engine end
  return errors.report(engine)
end

return moonshard
