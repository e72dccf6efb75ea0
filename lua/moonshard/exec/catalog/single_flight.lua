-- Lets one session read something from the catalog while the others wait for its answer. Without this, a new worker
-- with 200 requests would send the same costly query 200 times, and all of them might time out.
local single_flight = {}

-- The reader may wait for a lock, or nginx may have stopped it. After this long the others ask for themselves.
local PATIENCE, PAUSE = 1, 0.002
-- A session that has a connection may hold what the reader is waiting for, so it waits no longer than a read takes.
local HOLDERS_PATIENCE = 0.05

---When each read that is under way began, by cache and key.
---@type table<table, table<string, number>>
local under_way = setmetatable({}, { __mode = "k" })

---@generic T
---@param dispatcher moonshard.Dispatcher
---@param cache table where `load` keeps its answer
---@param key string
---@param cached fun(): T? looks in the cache
---@param load fun(): T
---@return T
function single_flight.run(dispatcher, cache, key, cached, load)
  local found = cached()
  if found ~= nil then return found end
  local host, deadline, reads = dispatcher.pools.host, dispatcher.deadline, under_way[cache] or {}
  under_way[cache] = reads
  local gives_up_at = (reads[key] or -math.huge) + (deadline.connections == 0 and PATIENCE or HOLDERS_PATIENCE)
  local may_wait = not (host.obstacle and host.obstacle())
  while may_wait and reads[key] and host.now() < gives_up_at and not deadline:failure() do
    host.sleep(PAUSE)
    found = cached()
    if found ~= nil then return found end
  end
  local began = host.now()
  reads[key] = began
  local ok, outcome = pcall(load)
  if reads[key] == began then reads[key] = nil end
  if not ok then error(outcome, 0) end
  return outcome
end

return single_flight
