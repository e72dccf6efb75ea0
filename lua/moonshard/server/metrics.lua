-- Answers Prometheus's GET /metrics.
local buffer = require "string.buffer"
local host = require "moonshard.standalone.host"
local peers = require "moonshard.server.peers"
local prometheus = require "moonshard.metrics.prometheus"

local metrics = {}

local MAX_REQUEST_BYTES, PATIENCE = 8192, 5
local RESPONSE = "HTTP/1.1 %s\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: %d\r\n"
  .. "Connection: close\r\n\r\n%s"

local function answer(worker, request)
  if not request:find "^GET /metrics[ ?]" then return "404 Not Found", "Try GET /metrics.\n" end
  local samples = peers.samples(worker)
  if not samples then return "503 Service Unavailable", "A worker does not answer.\n" end
  return "200 OK", prometheus.text(samples)
end

---@param worker moonshard.Worker
---@param stream moonshard.standalone.Stream
function metrics.serve(worker, stream)
  local bytes, deadline = buffer.new(), host.now() + PATIENCE
  while #bytes <= MAX_REQUEST_BYTES and stream:receive(bytes, deadline) do
    if bytes:tostring():find "\n\r?\n" then
      local status, body = answer(worker, bytes:get())
      stream:send(bytes:put(RESPONSE:format(status, #body, body)), host.now() + PATIENCE)
      break
    end
  end
  stream:close()
end

return metrics
