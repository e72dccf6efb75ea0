-- `moonshard serve`: lets PostgreSQL's clients reach the engine.
local sandbox = require "moonshard.cli.sandbox"
local terminal = require "moonshard.cli.terminal"

local command = { name = "serve" }

local LOOPBACK, DEFAULT_PORT = "127.0.0.1", 6432
local NO_USERS = [[
the rules name no user who can log in, and nobody gets in without a password. Add:
  authority:
    users:
    - {user: app, password: "$${APP_PASSWORD}"}]]

-- PORT, HOST:PORT, [IPV6]:PORT or /DIRECTORY:PORT. In a directory the socket gets the name that libpq looks for.
local function address_of(text)
  local place, digits = text:match "^(.*):(%d+)$"
  if text:find "^%d+$" then place, digits = "", text end
  if not place and text:find "^/" then place, digits = text:match "^(.*)/%.s%.PGSQL%.(%d+)$" end
  local port = tonumber(digits or DEFAULT_PORT)
  place = place or text
  local host = place:match "^%[(.*)%]$" or place
  if port > 65535 or not place:find "^[/[]" and place:find ":" then
    return nil, ("'%s' is not PORT, HOST:PORT, [IPV6]:PORT or /DIRECTORY:PORT"):format(text)
  end
  if place:find "^/" then return { text = text, port = port, path = ("%s/.s.PGSQL.%d"):format(place, port) } end
  return { text = text, port = port, host = host == "" and LOOPBACK or host == "*" and "0.0.0.0" or host }
end

local function whole_option(parser, name, description, default, least, most)
  parser:option(name, description, default):argname("<n>"):convert(function(text)
    local number = text:find "^%d+$" and tonumber(text)
    if number and number >= least and number <= most then return number end
    return nil, ("%s must be a whole number from %d to %d"):format(name, least, most)
  end)
end

---@param parser table
function command.declare(parser)
  parser:summary("Let psql and any PostgreSQL driver connect.")
  parser:description("Speaks PostgreSQL's protocol to the users that the rules list under authority.\n"
    .. "SIGHUP reloads the rules. SIGTERM lets transactions finish, and SIGINT does not.")
  parser:epilog([[
Examples:
   moonshard serve rules.yaml --sandbox
   moonshard serve rules.yaml --listen 127.0.0.1:6432 --listen /run/postgresql:6432
   moonshard serve rules.yaml --listen 0.0.0.0:6432 --tls-cert cert.pem --tls-key key.pem --workers 4]])
  parser:argument("rules", "The rules file.")
  parser:option("--listen", "HOST:PORT, or /DIRECTORY:PORT for a Unix socket. May be repeated. (default: "
    .. LOOPBACK .. ":" .. DEFAULT_PORT .. ")"):argname("<address>"):count("*"):convert(address_of)
  parser:option("--metrics", "Serve Prometheus metrics on this PORT or HOST:PORT."):argname("<address>")
    :convert(address_of)
  parser:option("--tls-cert", "Require TLS over TCP, with this PEM certificate."):argname "<file>"
  parser:option("--tls-key", "The certificate's private key."):argname "<file>"
  whole_option(parser, "--workers", "How many processes serve.", "1", 1, 256)
  whole_option(parser, "--max-clients", "How many clients may be logged in.", "2000", 1, 1000000)
  whole_option(parser, "--max-message-size", "The largest message from a client, in MB.", "256", 1, 1000)
  whole_option(parser, "--login-timeout", "Seconds in which a client must log in.", "60", 1, 3600)
  whole_option(parser, "--shutdown-timeout", "Seconds that transactions get after SIGTERM.", "30", 0, 86400)
  sandbox.declare(parser)
end

---@param options moonshard.ServeOptions
---@return string? fault
function command.misuse(options)
  return (not options.tls_cert) ~= (not options.tls_key) and "--tls-cert and --tls-key go together" or nil
end

local function url_of(address, port)
  local host = address.host or ""
  return address.path or ("%s:%d"):format(host:find ":" and "[" .. host .. "]" or host, port)
end

local function announce(service, database)
  local options = service.options
  for i, address in ipairs(options.listen) do print("Listening on " .. url_of(address, service.listeners[i].port)) end
  if service.metrics then
    print(("Metrics on http://%s/metrics"):format(url_of(options.metrics, service.metrics.port)))
  end
  local user, first = service.sandbox_users and service.sandbox_users[1], options.listen[1]
  if user then
    print(("Connect with: psql 'host=%s port=%d user=%s password=%s dbname=%s'"):format(
      first.host or assert(first.path):match "^(.*)/", service.listeners[1].port or first.port, user.name,
      user.password, database or "sandbox"))
  end
  io.stdout:flush()
end

local function serve(engine, options)
  local rules, made_up = engine.rules, nil
  for _, warning in ipairs(rules.warnings) do
    terminal.say(("moonshard: %s:%d: %s"):format(rules.path, warning.line, warning.message))
  end
  if not (rules.users and rules.users[1]) then
    if not options.sandbox then return nil, NO_USERS end
    made_up = { { name = "sandbox", password = require("moonshard.ffi.random").uuid(4, false), vars = {} } }
  end
  require("moonshard.server.service").run(engine, options, made_up, function(service)
    announce(service, rules.database_name)
  end)
  return true
end

---@param options moonshard.ServeOptions
---@return boolean? ok
---@return string? message
function command.run(options)
  options.listen[1] = options.listen[1] or address_of(tostring(DEFAULT_PORT))
  return sandbox.with_engine(options, function(engine) return serve(engine, options) end)
end

return command
