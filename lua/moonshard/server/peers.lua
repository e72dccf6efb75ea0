-- What the workers ask of each other, over Unix sockets in a private directory: to cancel, and for their metrics.
-- A request is a letter and a key of eight bytes. The answer ends with the connection.
local buffer = require "string.buffer"
local host = require "moonshard.standalone.host"
local listener = require "moonshard.standalone.listener"

local peers = {}

local CANCEL, METRICS, REQUEST_BYTES, PATIENCE = "C", "M", 9, 5

local function ask(service, number, request)
  local inbox = service.inboxes and service.inboxes[number]
  local stream = inbox and listener.connect(inbox.path)
  if not stream then return "" end
  local bytes, deadline = buffer.new():put(request), host.now() + PATIENCE
  local is_open = stream:send(bytes, deadline)
  bytes:reset()
  while is_open do is_open = stream:receive(bytes, deadline) end
  stream:close()
  return bytes:get()
end

---Returns once that worker has acted on it.
---@param service moonshard.Service
---@param number integer
---@param key string
function peers.cancel(service, number, key)
  ask(service, number, CANCEL .. key)
end

local function own_samples(worker)
  local samples = worker.engine.current.meter:read()
  samples.clients = worker.service.client_counts[worker.number]
  return samples
end

---@param worker moonshard.Worker
---@return moonshard.Samples? sums over all the workers; nil if one did not answer, since counters must not dip
function peers.samples(worker)
  local sums = own_samples(worker)
  for number = 1, worker.service.options.workers do
    if number ~= worker.number then
      local ok, samples = pcall(buffer.decode, ask(worker.service, number, METRICS .. ("\0"):rep(8)))
      if not ok then return nil end
      for series, value in pairs(samples --[[@as table]]) do sums[series] = (sums[series] or 0) + value end
    end
  end
  return sums
end

---Answers another worker.
---@param worker moonshard.Worker
---@param stream moonshard.standalone.Stream
function peers.serve(worker, stream)
  local bytes, deadline, is_open = buffer.new(), host.now() + PATIENCE, true
  while is_open and #bytes < REQUEST_BYTES do is_open = stream:receive(bytes, deadline) end
  local kind, key = bytes:get(1, REQUEST_BYTES - 1)
  if kind == CANCEL then worker:cancel(key) end
  if kind == METRICS then stream:send(bytes:reset():encode(own_samples(worker)), deadline) end
  stream:close()
end

return peers
