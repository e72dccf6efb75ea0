-- The process that the crash test breaks: runs one statement, and stops at one step of its commit for an order.
-- Usage: coordinator.lua RULES STEP SQL. A step is a moment before or after bytes cross a socket.
local ffi = require "ffi"
local host = require "moonshard.standalone.host"
local moonshard = require "moonshard"

ffi.cdef "int getpid(void);"

local rules, stop_at, sql = arg[1], tonumber(arg[2]), arg[3]
local PHASES = { "SET CONSTRAINTS", "pg_control_system", "INSERT INTO moonshard", "PREPARE TRANSACTION",
  "COMMIT PREPARED", "COMMIT" }

local steps, committing = 0, false
io.stdout:setvbuf("line")

-- True if the connection is to be cut here.
local function step(moment, phase)
  if not committing then return false end
  steps = steps + 1
  if stop_at == 0 then print(("step %s %s"):format(moment, phase)) end
  if steps ~= stop_at then return false end
  print("stopped " .. ffi.C.getpid())
  return io.read("*l") == "cut"
end

local function phase_of(bytes)
  for _, phase in ipairs(PHASES) do
    if bytes:find(phase, 1, true) then return phase end
  end
end

local function watch(socket)
  local send, receive, awaited = socket.send, socket.receive, nil
  local is_cut = false
  local function cut_at(moment, phase)
    if phase and not is_cut and step(moment, phase) then
      is_cut = true
      socket:close()
    end
    return is_cut
  end
  function socket.send(_, bytes, deadline)
    awaited = phase_of(bytes)
    committing = committing or awaited == PHASES[1]
    if cut_at("before", awaited) then return nil, "cut" end
    local sent, why = send(socket, bytes, deadline)
    cut_at("during", awaited)
    return sent, why
  end
  function socket.receive(_, deadline)
    if is_cut then return nil, "cut" end
    local bytes, why = receive(socket, deadline)
    local phase = awaited
    awaited = nil
    if cut_at("after", phase) then return nil, "cut" end
    return bytes, why
  end
  return socket
end

local connect = host.connect
function host.connect(...)
  local socket, why = connect(...)
  return socket and watch(socket), why
end

local rows, _, sqlstate = assert(moonshard.load(rules)):query(sql)
print("outcome " .. (rows and "ok" or sqlstate))
