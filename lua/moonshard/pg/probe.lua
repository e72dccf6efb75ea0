-- Asks a server, on a new connection, whether it is alive and still working for the connections that wait for it.
-- It can be alive and not be: after a failover, or when a firewall has dropped a connection without telling either end.
local startup = require "moonshard.pg.startup"
local wire = require "moonshard.ffi.wire"

local probe = {}

-- A shorter silence may be a statement or an answer that is still on its way.
local LEAST_SILENCE = 5

-- Has a row if that backend is gone or has long been idle. Behind a pooler the process ids are made up, and a
-- standby's address may be shared by several servers, so there it has none.
local NOT_WORKING = [[
SELECT WHERE pg_catalog.pg_backend_pid() = %d AND NOT pg_catalog.pg_is_in_recovery() AND NOT EXISTS (
  SELECT FROM pg_catalog.pg_stat_activity WHERE pid = %d AND (state LIKE 'idle%%' AND wait_event = 'ClientRead'
    AND state_change < pg_catalog.now() - interval '%d s') IS NOT TRUE)]]

---@type table<moonshard.Connection, number>
local silent_since = setmetatable({}, { __mode = "k" })
---@type table<moonshard.Connection, number>
local found_idle_at = setmetatable({}, { __mode = "k" })

local function process_id(cancel_key)
  local a, b, c, d = cancel_key:byte(1, 4)
  return ((a * 256 + b) * 256 + c) * 256 + d
end

local function has_row(channel, sql)
  channel:send("Q", sql .. "\0")
  local found = false
  repeat
    local type = channel:receive(0)
    found = found or type == "D"
  until type == "Z"
  return found
end

local function check_backends(pool, channel, own_key)
  local now, waiting = pool.host.now(), {}
  for _, lease in ipairs(pool.leases) do
    local connection = lease.connection
    if connection and connection.channel.waiting and now - (silent_since[connection] or now) >= LEAST_SILENCE then
      waiting[#waiting + 1] = connection
    end
  end
  for _, connection in ipairs(waiting) do
    local sql = NOT_WORKING:format(process_id(own_key), process_id(connection.cancel_key), LEAST_SILENCE - 1)
    if has_row(channel, sql) then found_idle_at[connection] = now end
  end
end

---@param pool moonshard.Pool
---@param deadline number
---@return boolean answered even a refusal, such as "too many clients", is an answer
function probe.run(pool, deadline)
  local answered, channel, cancel_key = startup.ping(pool.source, pool.host, deadline)
  if not channel then return answered end
  channel.deadline = deadline
  if not pool.source.pgbouncer then pcall(check_backends, pool, channel, cancel_key) end
  if not channel.closed then channel.socket:send(wire.TERMINATE, deadline) end
  channel:close()
  return true
end

---Notes a connection's silence for the next probe.
---@param connection moonshard.Connection
---@param now number
---@param seconds number the length of the silence
---@return boolean cut_off a probe during this silence found that the server was not working for it
function probe.is_cut_off(connection, now, seconds)
  silent_since[connection] = now - seconds
  return (found_idle_at[connection] or -math.huge) > now - seconds + 1
end

return probe
