-- The whole of `moonshard serve`: opens the sockets, and then serves in this process or supervises several.
local errors = require "moonshard.util.errors"
local host = require "moonshard.standalone.host"
local listener = require "moonshard.standalone.listener"
local moonshard = require "moonshard"
local process = require "moonshard.standalone.process"
local tls = require "moonshard.standalone.tls"
local worker = require "moonshard.server.worker"

local services = {}

local MAX_LOGGING_IN, RESTART_SECONDS = 1000, 1

---@alias moonshard.ListenAddress { text: string, host?: string, port: integer, path?: string }

---@class moonshard.ServeOptions
---@field rules string
---@field sandbox? boolean
---@field listen moonshard.ListenAddress[]
---@field metrics? moonshard.ListenAddress
---@field workers integer
---@field tls_cert? string
---@field tls_key? string
---@field max_clients integer
---@field max_message_size integer in MB
---@field login_timeout number
---@field shutdown_timeout number

---What all the workers share.
---@class moonshard.Service
---@field options moonshard.ServeOptions
---@field listeners moonshard.standalone.Listener[] for clients
---@field metrics? moonshard.standalone.Listener
---@field inboxes? moonshard.standalone.Listener[] by worker, if there are several
---@field client_counts integer[] by worker, in shared memory
---@field max_logging_in integer for each worker
---@field tls_context? any
---@field sandbox_users? moonshard.User[] in place of the rules' users
---@field private files string[] to remove at the end, last first
local Service = {}
Service.__index = Service

function Service:listen(address)
  local opened, failure = listener.open(address)
  if not opened then errors.raise("system", "cannot listen on %s: %s", address.text or address.path, failure) end
  self.files[#self.files + 1] = address.path
  return opened
end

function Service:open()
  local options = self.options
  if options.tls_cert then
    local context, failure = tls.server_context(options.tls_cert, assert(options.tls_key))
    self.tls_context = context or errors.raise("system", "%s", failure)
  end
  for i, address in ipairs(options.listen) do self.listeners[i] = self:listen(address) end
  self.metrics = options.metrics and self:listen(options.metrics)
  if options.workers == 1 then return end
  local directory, complaint = process.private_directory()
  if not directory then errors.raise("system", "%s", complaint) end
  self.files[#self.files + 1], self.inboxes = assert(directory), {}
  for number = 1, options.workers do self.inboxes[number] = self:listen { path = directory .. "/" .. number } end
end

function Service:remove_files()
  for i = #self.files, 1, -1 do os.remove(self.files[i]) end
end

local function run_child(self, number)
  local ok, failure = pcall(function() worker.run(self, number, assert(moonshard.load(self.options.rules))) end)
  if not ok then host.warn(("moonshard: worker %d failed: %s"):format(number, tostring(failure))) end
  return ok and 0 or 1
end

-- Passes signals on, and replaces a worker that has died. Its clients are lost, and no others.
local function supervise(self)
  local pids, started_at, is_stopping = {}, {}, false
  repeat
    for number = 1, self.options.workers do
      if pids[number] and process.has_ended(pids[number]) then
        pids[number], self.client_counts[number] = nil, 0
        if not is_stopping then host.warn(("moonshard: worker %d has ended; starting another"):format(number)) end
      end
      if not (pids[number] or is_stopping) and host.now() >= (started_at[number] or -math.huge) + RESTART_SECONDS then
        local pid, failure = process.fork(function() return run_child(self, number) end)
        if not pid then host.warn("moonshard: cannot start a worker: " .. tostring(failure)) end
        pids[number], started_at[number] = pid, host.now()
      end
    end
    local name = process.take_signal(0.1)
    if name then
      for _, pid in pairs(pids) do process.signal(pid, name) end
    end
    if name and name ~= "HUP" then
      is_stopping = true
      for _, each in ipairs(self.listeners) do each:close() end
    end
  until is_stopping and not next(pids)
end

local function serve(self, engine, on_ready)
  process.hold_signals()
  self:open()
  on_ready(self)
  if self.options.workers == 1 then return worker.run(self, 1, engine) end
  -- Each worker loads an engine of its own, so that none shares a connection or a lease with another.
  engine:close()
  supervise(self)
end

---Serves until SIGTERM or SIGINT. It raises if it cannot start.
---@param engine moonshard.Engine
---@param options moonshard.ServeOptions
---@param sandbox_users? moonshard.User[]
---@param on_ready fun(service: moonshard.Service) called once the sockets are open
function services.run(engine, options, sandbox_users, on_ready)
  -- Half of a worker's descriptors are for clients, and a quarter for log-ins. The pools need the rest.
  local files = process.allow_many_files()
  local most_clients = math.floor(files / 2) * options.workers
  if most_clients < options.max_clients then
    options.max_clients = most_clients
    host.warn(("moonshard: the limit of %d open files allows only %d clients; raise it with ulimit -n")
      :format(files, most_clients))
  end
  local self = setmetatable({
    options = options, listeners = {}, files = {}, sandbox_users = sandbox_users,
    client_counts = process.shared_counters(options.workers),
    max_logging_in = math.min(MAX_LOGGING_IN, math.floor(files / 4)),
  }, Service)
  local ok, failure = pcall(serve, self, engine, on_ready)
  self:remove_files()
  if not ok then error(failure, 0) end
end

return services
