-- Debian's PgBouncer on loopback, pooling by transaction in front of a throwaway server.
local nginx = require "spec.support.nginx"
local process = require "spec.support.process"

local pgbouncer = {}

local Pooler = {}
Pooler.__index = Pooler

local CONFIGURATION = [[
[databases]
* = host=%s port=%d
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %d
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users
pool_mode = transaction
%s
]]

local COMMAND = "/usr/sbin/pgbouncer pgbouncer.ini </dev/null >>log 2>&1"

-- `settings` are more lines for its configuration.
function pgbouncer.start(server, settings)
  local self = setmetatable({ server = server, folder = process.make_folder(), port = nginx.free_port() }, Pooler)
  process.write_file(self.folder .. "/pgbouncer.ini",
    CONFIGURATION:format(server.host, server.port, self.port, settings or ""))
  process.write_file(self.folder .. "/users", ('"%s" "%s"\n'):format(server.user, server.password))
  local log = process.write_file(self.folder .. "/log", "")
  process.run { "chmod", "-R", "a+rX", self.folder }
  -- Since version 1.23, SIGTERM waits for the clients to leave.
  self.stop = process.supervise(self.folder, server.as_owner .. COMMAND, "KILL")
  nginx.eventually("PgBouncer started", function()
    local said = process.read_file(log)
    assert(not said:find "FATAL" and not said:find "not found", said)
    return said:find "process up"
  end)
  return self
end

function Pooler:url(database)
  return ("postgresql://%s:%s@127.0.0.1:%d/%s"):format(self.server.user, self.server.password, self.port, database)
end

return pgbouncer
