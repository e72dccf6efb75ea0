-- Cosocket objects and their timeouts. Making, setting up and collecting an object costs a tenth of a point read, so
-- one that has given up its connection is used again.
local cosockets = {}

-- nginx lets an object connect again in the request that it last served, which it knows by its address. Requests come
-- and go at a few addresses, so the next one there can have the object too.
---@type table<number, any>
local spare_at = setmetatable({}, { __mode = "v" })

---@param address number of the running request
---@return any cosocket with no connection
function cosockets.take(address)
  local raw = spare_at[address]
  if not raw then return ngx.socket.tcp() end
  spare_at[address] = nil
  return raw
end

---@param address number of the running request
---@param raw any after its `setkeepalive`. The caller must forget it.
function cosockets.give_back(address, raw)
  spare_at[address] = raw
end

---@param raw any
---@param send_ms integer also for connecting
---@param read_ms integer
function cosockets.set_timeouts(raw, send_ms, read_ms)
  if raw.send_ms == send_ms and raw.read_ms == read_ms then return end
  raw.send_ms, raw.read_ms = send_ms, read_ms
  raw:settimeouts(send_ms, send_ms, read_ms)
end

return cosockets
