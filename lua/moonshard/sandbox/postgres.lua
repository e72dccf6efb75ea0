-- A throwaway PostgreSQL server on loopback, for the demo, the tests and the benchmarks.
local errors = require "moonshard.util.errors"

local postgres = {}

-- Not "moonshard": "$user" in search_path would then name the schema of the commit decisions.
local USER = "sandbox"
local PORT_ATTEMPTS = 10
-- Below the ephemeral range, so that no outgoing connection holds the port.
local FIRST_PORT, PORT_COUNT = 15000, 15000

local DEFAULT_SETTINGS = {
  listen_addresses = "127.0.0.1",
  unix_socket_directories = "",
  fsync = "off",
  full_page_writes = "off",
  max_prepared_transactions = 100,
  shared_buffers = "64MB",
  timezone = "UTC",
  log_timezone = "UTC",
}

---@class moonshard.Sandbox
---@field host string
---@field port integer
---@field user string a superuser
---@field password string
---@field directory string holds `data/` and `log`
---@field bin string the folder of PostgreSQL's programs
---@field as_owner string a command prefix that runs a program as the server's system user
---@field watcher? file*
local Server = {}
Server.__index = Server

local function quote(word)
  return "'" .. word:gsub("'", [['\'']]) .. "'"
end

---@return boolean succeeded
---@return string output
local function shell(command)
  local pipe = assert(io.popen("(" .. command .. ") 2>&1 </dev/null; printf '\\n%s' $?"))
  local output, status = pipe:read("*a"):match("^(.*)\n(%d+)$")
  pipe:close()
  return status == "0", ((output or ""):gsub("\n+$", ""))
end

local function must(action, command)
  local succeeded, output = shell(command)
  if not succeeded then errors.raise("system", "the throwaway PostgreSQL could not %s: %s", action, output) end
  return output
end

local function write_file(path, mode, text)
  local file = assert(io.open(path, mode))
  assert(file:write(text))
  assert(file:close())
end

local function random_hex(bytes)
  local file = assert(io.open("/dev/urandom", "rb"))
  local random = file:read(bytes)
  file:close()
  return (random:gsub(".", function(byte) return ("%02x"):format(byte:byte()) end))
end

local function find_programs()
  local chosen = os.getenv("MOONSHARD_PG_BIN")
  if chosen then return chosen end
  local found, folder = shell [[
    for bin in "$(pg_config --bindir 2>/dev/null)" $(ls -dvr /usr/lib/postgresql/*/bin 2>/dev/null); do
      if [ -x "$bin/initdb" ]; then echo "$bin"; exit 0; fi
    done
    exit 1]]
  if not found then errors.raise("system", "initdb was not found: install PostgreSQL, or set MOONSHARD_PG_BIN") end
  return folder
end

local function configuration(settings)
  local merged, lines = {}, {}
  for name, value in pairs(DEFAULT_SETTINGS) do merged[name] = value end
  for name, value in pairs(settings) do merged[name] = value end
  for name, value in pairs(merged) do
    lines[#lines + 1] = ("%s = '%s'\n"):format(name, (tostring(value):gsub("['\\]", "%0%0")))
  end
  table.sort(lines)
  return table.concat(lines)
end

---@param server moonshard.Sandbox
local function server_command(server, program, arguments)
  return ("cd %s && %s%s -D data %s"):format(
    quote(server.directory), server.as_owner, quote(server.bin .. "/" .. program), arguments)
end

-- The watcher cleans up when it reads a line, or when the pipe closes because the owner died. It has its
-- own session, so that a signal to the owner's process group does not take it too.
local function start_watcher(server)
  local script = ("read -r line; (%s); rm -rf %s"):format(
    server_command(server, "pg_ctl", "-m immediate -w stop"), quote(server.directory))
  ---@type any
  local write_close_on_exec = "we"
  return assert(io.popen("exec setsid -w sh -c " .. quote(script) .. " >/dev/null 2>&1", write_close_on_exec))
end

local function listen(server)
  local log = ""
  for _ = 1, PORT_ATTEMPTS do
    server.port = FIRST_PORT + tonumber(random_hex(2), 16) % PORT_COUNT
    write_file(server.directory .. "/data/postgresql.conf", "a", ("port = %d\n"):format(server.port))
    if shell(server_command(server, "pg_ctl", "-l log -w start")) then return end
    log = select(2, shell(("cd %s && cat log && rm log"):format(quote(server.directory))))
    if not log:find("could not bind", 1, true) then break end
  end
  errors.raise("system", "the throwaway PostgreSQL could not start: %s", log)
end

local function initialise(server, options)
  write_file(server.directory .. "/password", "w", server.password .. "\n")
  if server.as_owner ~= "" then must("own its folder", "chown -R nobody " .. quote(server.directory)) end
  local arguments = "--no-sync -A scram-sha-256 --pwfile=password -E UTF8 --locale=C.UTF-8 -U " .. USER
  if options.icu_locale then
    arguments = arguments .. " --locale-provider=icu --icu-locale=" .. quote(options.icu_locale)
  end
  must("be created", server_command(server, "initdb", arguments))
  write_file(server.directory .. "/data/postgresql.conf", "a", configuration(options.settings or {}))
  listen(server)
end

local function follow(server, options)
  local primary = options.replica_of
  server.password = primary.password
  if server.as_owner ~= "" then must("own its folder", "chown -R nobody " .. quote(server.directory)) end
  local arguments = ("-R -w --no-sync -c fast -h %s -p %d -U %s"):format(primary.host, primary.port, primary.user)
  must("be copied", ('export PGPASSWORD="$(cat %s)"; %s'):format(
    quote(primary.directory .. "/password"), server_command(server, "pg_basebackup", arguments)))
  listen(server)
end

---Starts a server that lasts until `server:stop()` or the end of this process.
---@param options? { settings?: table<string, string|number>, icu_locale?: string, replica_of?: moonshard.Sandbox }
---@return moonshard.Sandbox
function postgres.start(options)
  local is_root = must("tell who runs it", "id -u") == "0"
  local server = setmetatable({
    host = "127.0.0.1",
    user = USER,
    password = random_hex(16),
    bin = find_programs(),
    -- PostgreSQL refuses to run as root.
    as_owner = is_root and 'setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups ' or "",
    directory = must("make its folder", "mktemp -d -t moonshard-postgres.XXXXXXXX"),
  }, Server)
  server.watcher = start_watcher(server)
  local started, failure = pcall(options and options.replica_of and follow or initialise, server, options or {})
  if not started then
    server:stop()
    error(failure, 0)
  end
  return server
end

---@param database string
---@return string
function Server:url(database)
  local path = database:gsub("[^%w_.-]", function(byte) return ("%%%02X"):format(byte:byte()) end)
  return ("postgresql://%s:%s@%s:%d/%s"):format(self.user, self.password, self.host, self.port, path)
end

---@param name string
function Server:create_database(name)
  must("create a database", ('PGPASSWORD="$(cat %s)" %s -w -h %s -p %d -U %s --maintenance-db=postgres -- %s'):format(
    quote(self.directory .. "/password"), quote(self.bin .. "/createdb"), self.host, self.port, self.user, quote(name)))
end

---@param action "stop"|"start" a stop is abrupt, and keeps the files
function Server:control(action)
  must(action, server_command(self, "pg_ctl", "-l log -m immediate -w " .. action))
end

---Stops the server and deletes its files.
function Server:stop()
  local watcher = self.watcher
  if not watcher then return end
  self.watcher = nil
  watcher:write("stop\n")
  watcher:close()
end

return postgres
