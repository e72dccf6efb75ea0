-- The settings that a client gives at start-up, and the ParameterStatus messages that keep it informed.
local errors = require "moonshard.util.errors"
local introspect = require "moonshard.exec.catalog.introspect"
local replies = require "moonshard.server.replies"
local settings = require "moonshard.pg.settings"

local parameters = {}

local NOT_SETTINGS = { user = true, database = true, options = true, replication = true }
-- SQL_ASCII asks for no conversion.
local ENCODINGS = { utf8 = true, unicode = true, sqlascii = true }

---@class moonshard.ClientParameters
---@field defaults table<string, string> what a server reports to a new connection
---@field given { name: string, value: string }[] the start-up settings that differ from those
---@field reported table<string, string> where the client was last told something other than the default
---@field settings? moonshard.Settings the session's at that time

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
      copy.application_name = ""
      return copy
    end)
  return defaults_of[pools]
end

-- `options` is a command line, such as `-c search_path=a --work-mem=8MB`, where a backslash escapes a space.
local function read_options(options, wanted)
  for word in options:gsub("\\(.)", { [" "] = "\0", ["\\"] = "\\" }):gmatch "%S+" do
    local name, value = word:gsub("%z", " "):gsub("^%-[c-]", ""):match "^([^=]+)=(.*)$"
    if name then
      wanted[name:lower():gsub("%-", "_")] = value
    elseif word ~= "-c" then
      errors.raise("syntax", 'invalid start-up option "%s": write -c name=value', word)
    end
  end
end

local function settings_given(startup, defaults)
  local wanted, given = {}, {}
  read_options(startup.options or "", wanted)
  for name, value in pairs(startup) do
    if not (NOT_SETTINGS[name] or name:find "^_pq_%.") then wanted[name:lower()] = value end
  end
  local encoding = wanted.client_encoding
  if encoding and not ENCODINGS[encoding:lower():gsub("%W", "")] then
    errors.refuse("client_encoding must be UTF8, not %s", encoding)
  end
  wanted.client_encoding = nil
  for name, default in pairs(defaults) do
    local value = wanted[name:lower()]
    if value == default or value == "ISO" and default:find "^ISO," then wanted[name:lower()] = nil end
  end
  for name, value in pairs(wanted) do given[#given + 1] = { name = name, value = value } end
  table.sort(given, function(a, b) return a.name < b.name end)
  return given
end

-- RESET goes back to the start-up value, so this also runs whenever the settings have changed.
local function apply_given(self, session)
  local dispatcher = session.dispatcher
  for _, each in ipairs(self.given) do
    local name, value = each.name, each.value
    if not dispatcher.settings.value_of[name] then
      if name == "application_name" and not session.block then
        -- Nearly every client gives one, and any text will do, so no server is asked.
        local entry = { name = name, value = value, command = settings.command(name, value) }
        dispatcher.settings = settings.with(dispatcher.settings, name, entry)
      else
        session:cursor(settings.call(name, value, false), false)
      end
    end
  end
end

---Applies the start-up settings, and reports all parameters. It raises if a setting is not accepted.
---@param client moonshard.Client
---@return moonshard.ClientParameters
function parameters.start(client)
  local session = client.session
  local defaults = server_defaults(session)
  local self = { defaults = defaults, given = settings_given(client.parameters, defaults), reported = {} }
  apply_given(self, session)
  self.settings = session.dispatcher.settings
  for name, default in pairs(defaults) do
    self.reported[name] = self.settings.value_of[name:lower()]
    replies.parameter_status(client.output, name, self.reported[name] or default)
  end
  return self
end

---Call after a statement that has changed the session's settings.
---@param self moonshard.ClientParameters
---@param session moonshard.Session
parameters.restore = apply_given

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
