-- The process that the crash test breaks: runs one transfer, and stops at one step of its commit for an order.
-- Usage: coordinator.lua RULES STEP (SQL | TRANSFER AMOUNT FROM TO).
-- A step is a moment before or after bytes cross a socket.
local ffi = require "ffi"
local host = require "moonshard.standalone.host"
local moonshard = require "moonshard"
local trust = require "moonshard.exec.trust"

ffi.cdef "int getpid(void);"

local rules, stop_at, sql = arg[1], tonumber(arg[2]), arg[3]
local PHASES = { "pg_control_system", "INSERT INTO moonshard", "PREPARE TRANSACTION", "COMMIT PREPARED", "COMMIT",
  "SET CONSTRAINTS", "ROW EXCLUSIVE" }
local PAY = "UPDATE account SET seen = seen || $1::int[], balance = balance + $2 WHERE id = $3"

local steps, committing, is_rehearsal = 0, false, false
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
  socket.send_at_once = false
  local function cut_at(moment, phase)
    if phase and not is_cut and step(moment, phase) then
      is_cut = true
      socket:close()
    end
    return is_cut
  end
  function socket.send(_, bytes, deadline)
    awaited = phase_of(bytes)
    committing = committing or not is_rehearsal and bytes:find("SET CONSTRAINTS", 1, true) ~= nil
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

local engine = assert(moonshard.load(rules))

local function pay(seen, amount)
  return engine:transaction(function(session)
    assert(session:query(PAY, seen, -amount, tonumber(arg[5])))
    assert(session:query(PAY, seen, amount, tonumber(arg[6])))
  end)
end

-- The short commit needs cached plans, checks that have not expired, and connections that have committed before.
local function pay_as_points()
  function trust.holds(verified_at) return verified_at ~= nil and verified_at > -math.huge end
  function trust.is_late(verified_at) return not trust.holds(verified_at) end
  is_rehearsal = true
  for _ = 1, 2 do assert(pay({}, 0)) end
  is_rehearsal = false
  return pay({ tonumber(arg[3]) }, tonumber(arg[4]))
end

local rows, _, sqlstate
if arg[4] then rows, _, sqlstate = pay_as_points() else rows, _, sqlstate = engine:query(sql) end
print("outcome " .. (rows and "ok" or sqlstate))
