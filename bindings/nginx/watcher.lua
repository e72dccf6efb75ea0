-- One timer per worker that keeps looking at the pools in use, since nginx tells nobody when a request has ended.
local clock = require "moonshard.nginx.clock"

local watcher = {}

local PAUSE = 0.05
-- nginx frees some of a timer's memory only when it ends.
local ROUNDS_PER_TIMER = 100
-- nginx drops a timer without a word to its owner when too many are running.
local PRESUMED_LOST_AFTER = 1

---@type table<moonshard.Pool, true>
local watched = {}
local last_seen = -math.huge

local function look()
  for pool in pairs(watched) do
    if not pool:sweep() then watched[pool] = nil end
  end
end

-- It sleeps and uses timers without delay, because an exiting worker allows no others, yet still serves requests.
local function run()
  for _ = 1, ROUNDS_PER_TIMER do
    last_seen = clock.now()
    ngx.sleep(PAUSE)
    look()
    if not next(watched) then
      last_seen = -math.huge
      return
    end
  end
  ngx.timer.at(0, run)
end

---Calls the pool's `sweep` again and again, until that returns false.
---@param pool moonshard.Pool
---@param now number
function watcher.watch(pool, now)
  watched[pool] = true
  if now - last_seen > PRESUMED_LOST_AFTER and ngx.timer.at(0, run) then last_seen = now end
end

return watcher
