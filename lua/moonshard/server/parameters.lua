-- Keeps a client informed of its settings with ParameterStatus, and keeps those that it gave at start-up in force.
local introspect = require "moonshard.exec.catalog.introspect"
local replies = require "moonshard.server.replies"
local settings = require "moonshard.pg.settings"

local parameters = {}

---@class moonshard.ClientParameters
---@field defaults table<string, string> what a server reports to a new connection
---@field first moonshard.Settings the session's after start-up
---@field reported table<string, string> where the client was last told something other than the default
---@field settings moonshard.Settings the session's at that time

local defaults_of = setmetatable({}, { __mode = "k" })

local function server_defaults(session)
  local dispatcher = session.dispatcher
  local pools = dispatcher.pools
  defaults_of[pools] = defaults_of[pools]
    or introspect.on_any(dispatcher, introspect.all_sources(session.generation.rules), function(source)
      local pool, copy = pools:of(source), {}
      local connection = pool:acquire(false, nil, dispatcher.deadline)
      for name, value in pairs(connection.channel.settings) do copy[name] = value end
      pool:release(connection)
      return copy
    end)
  return defaults_of[pools]
end

---Reports all parameters to a client that has just logged in. It raises if no data source answers.
---@param client moonshard.Client
---@return moonshard.ClientParameters
function parameters.start(client)
  local current, defaults, reported = client.session.dispatcher.settings, {}, {}
  for name, value in pairs(server_defaults(client.session)) do defaults[name] = value end
  defaults.application_name = client.parameters.application_name or ""
  defaults.client_encoding = client.parameters.client_encoding or defaults.client_encoding
  for name, default in pairs(defaults) do
    reported[name] = current.value_of[name:lower()]
    replies.parameter_status(client.output, name, reported[name] or default)
  end
  return { defaults = defaults, reported = reported, first = current, settings = current }
end

local function set(session, name, value)
  if not session.dispatcher.settings.value_of[name] then session:cursor(settings.call(name, value, false), false) end
end

---Call after a statement that has changed the session's settings: RESET goes back to those of start-up.
---@param self moonshard.ClientParameters
---@param session moonshard.Session
function parameters.restore(self, session)
  for _, entry in ipairs(self.first) do set(session, entry.name, entry.value) end
end

---A setting costs each statement some time, so the start-up application_name is set only once a statement asks for it.
---@param self moonshard.ClientParameters
---@param session moonshard.Session
function parameters.name_application(self, session)
  set(session, "application_name", self.defaults.application_name)
end

---Reports what has changed since the last call.
---@param self moonshard.ClientParameters
---@param current moonshard.Settings
---@param output string.buffer
function parameters.report(self, current, output)
  self.settings = current
  for name, default in pairs(self.defaults) do
    local value = current.value_of[name:lower()]
    if (value or default) ~= (self.reported[name] or default) then
      replies.parameter_status(output, name, value or default)
    end
    self.reported[name] = value
  end
end

return parameters
