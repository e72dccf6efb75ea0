-- Gives a client that has logged in its session: variables for plugins, and the settings of its start-up packet.
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"
local sorted_keys = require("moonshard.util.collections").sorted_keys

local startup = {}

local NOT_SETTINGS = { user = true, database = true, options = true, replication = true }
-- With SQL_ASCII PostgreSQL converts nothing, and neither do we.
local ENCODINGS = { utf8 = "UTF8", unicode = "UTF8", sqlascii = "SQL_ASCII" }
local IS_OFF = { ["false"] = true, off = true, no = true, ["0"] = true }

-- Splits at white space, unless a backslash precedes it.
local function words_of(text)
  local words, is_new = {}, true
  for escape, character in text:gmatch "(\\?)(.)" do
    local is_gap = escape == "" and character:find "%s" ~= nil
    if is_new and not is_gap then words[#words + 1] = "" end
    if not is_gap then words[#words] = words[#words] .. character end
    is_new = is_gap
  end
  return words
end

-- `options` holds `-c name=value`, `-cname=value` or `--name=value`.
local function settings_in(options)
  local found, words, i = {}, words_of(options), 1
  while words[i] do
    local word = words[i]
    if word == "-c" and words[i + 1] then word, i = word .. words[i + 1], i + 1 end
    local name, value = word:match "^%-[-c]([^=]+)=(.*)$"
    if not name then
      errors.raise("syntax", "invalid command-line argument for server process: %s; write -c name=value", word)
    end
    found[#found + 1], i = { name = name:gsub("%-", "_"):lower(), value = value }, i + 1
  end
  return found
end

-- As in PostgreSQL, a parameter of its own wins over one in `options`.
local function settings_of(parameters)
  local list = settings_in(parameters.options or "")
  for _, name in ipairs(sorted_keys(parameters)) do
    if not NOT_SETTINGS[name] then list[#list + 1] = { name = name:lower(), value = parameters[name] } end
  end
  return list
end

local function apply(client, name, value)
  if name == "client_encoding" then
    client.parameters[name] = ENCODINGS[value:lower():gsub("%W", "")]
      or errors.refuse('client_encoding "%s" is not supported: use UTF8', value)
  elseif name == "application_name" then
    -- Nearly every client sends one, and a session with a setting pays for it in each statement.
    client.parameters[name] = value
  else
    local ok, message, sqlstate = client.session:query(("SELECT pg_catalog.set_config(%s, %s, false)")
      :format(quote.string(name), quote.string(value)))
    if not ok then error(errors.new(sqlstate, message), 0) end
  end
end

---Sets `client.session`. It raises if the database or a setting is refused.
---@param client moonshard.Client
---@param engine moonshard.Engine
---@param user moonshard.User
function startup.open_session(client, engine, user)
  local parameters, database = client.parameters, engine.rules.database_name
  if database and parameters.database ~= database then
    error(errors.new("3D000", ('database "%s" does not exist'):format(parameters.database)), 0)
  end
  if parameters.replication and not IS_OFF[parameters.replication:lower()] then
    errors.refuse "replication connections are not supported: connect to a data source itself"
  end
  local settings = settings_of(parameters)
  -- What the client chose is kept apart, so that it cannot pass for a variable that a plugin trusts.
  local chosen = { user = user.name, database = parameters.database }
  for _, setting in ipairs(settings) do
    if not NOT_SETTINGS[setting.name] then chosen[setting.name] = setting.value end
  end
  client.session = engine:session()
  local vars = client.session.vars
  for name, value in pairs(user.vars) do vars[name] = value end
  vars.user, vars.startup = user.name, chosen
  for _, setting in ipairs(settings) do apply(client, setting.name, setting.value) end
end

return startup
