-- Sends much on a cosocket while reading from it, since a server whose answers pile up stops reading.
local context = require "moonshard.nginx.context"

local duplex = {}

local CHUNK_SIZE = 65536
local WATCH_PAUSE, PAUSES_PER_SECOND = 0.05, 20

local function write(transfer, bytes)
  transfer.sent, transfer.why = transfer.raw:send(bytes)
  transfer.done = true
end

local function read(transfer)
  -- A server that is only busy catches up by itself.
  if transfer.one_way then ngx.sleep(WATCH_PAUSE) end
  transfer.is_reading = true
  while not transfer.done do
    local bytes, why = transfer.raw:receiveany(CHUNK_SIZE)
    if bytes then
      transfer.early = transfer.early or {}
      table.insert(transfer.early, bytes)
    elseif why ~= "timeout" then
      return
    end
  end
end

-- Returns once the caller has ended, or has given up.
local function watch(transfer, caller)
  for pauses = 1, math.huge do
    ngx.sleep(WATCH_PAUSE)
    if context.has_ended(caller) then return end
    local why = pauses % PAUSES_PER_SECOND == 0 and transfer.gives_up and transfer.gives_up()
    if why then
      transfer.sent, transfer.why = nil, why
      return
    end
  end
end

-- Only its parent can kill a thread, and the caller may be killed itself, so this one stands between them.
-- Killing a thread closes the cosocket that it waits for, so after a send that worked the reader must end by itself.
-- It does, because a server answers every pipeline. In a one-way send, its read times out.
local function supervise(transfer, bytes, caller)
  local writer = ngx.thread.spawn(write, transfer, bytes)
  if transfer.done then return ngx.thread.wait(writer) end
  local reader, watcher = ngx.thread.spawn(read, transfer), ngx.thread.spawn(watch, transfer, caller)
  ngx.thread.wait(writer, watcher)
  if transfer.sent and transfer.is_reading then ngx.thread.wait(reader, watcher) end
  for _, thread in ipairs { writer, reader, watcher } do ngx.thread.kill(thread) end
end

---@param raw any the cosocket
---@param bytes string
---@param early? string[] what has arrived so far
---@param gives_up? fun(): string? as for a socket's `send`
---@param one_way? boolean the server may not answer, and the caller has set a short timeout for reading
---@return integer? sent
---@return string? why
---@return string[]? early with what arrived meanwhile
function duplex.send(raw, bytes, early, gives_up, one_way)
  local transfer = { raw = raw, early = early, gives_up = gives_up, one_way = one_way }
  assert(ngx.thread.wait(ngx.thread.spawn(supervise, transfer, bytes, coroutine.running())))
  return transfer.sent, transfer.why, transfer.early
end

return duplex
