-- The host inside nginx: cosockets, light threads and timers.
local clock = require "moonshard.nginx.clock"
local context = require "moonshard.nginx.context"
local environment = require "moonshard.nginx.environment"
local semaphore = require "ngx.semaphore"
local shared_metrics = require "moonshard.nginx.shared_metrics"
local socket = require "moonshard.nginx.socket"
local watcher = require "moonshard.nginx.watcher"

-- An exiting worker fires its timers early. Those without delay were due anyway.
local function on_timer(premature, fn, seconds)
  if not premature or seconds == 0 then fn() end
end

local function after(seconds, fn)
  return context.address() ~= nil and ngx.timer.at(seconds, on_timer, fn, seconds) ~= nil
end

-- nginx would log a thread's error, and turn it into a string.
local function run_task(fn, ...)
  return pcall(fn, ...)
end

---@class moonshard.nginx.Semaphore: moonshard.Semaphore
---@field count integer
---@field raw? any
local Semaphore = {}
Semaphore.__index = Semaphore

function Semaphore:wait(timeout)
  -- Not made earlier, since rules are loaded in the master process.
  self.raw = self.raw or assert(semaphore.new(self.count))
  return self.raw:wait(math.min(timeout, 2 ^ 21)) == true
end

function Semaphore:waiting()
  return self.raw and math.max(0, -self.raw:count()) or 0
end

function Semaphore:post()
  self.raw:post(1)
end

---@type moonshard.Host
return {
  connect = socket.connect,
  now = clock.now,
  sleep = function(seconds) ngx.sleep(math.max(seconds, 0.001)) end,
  pause = function() if not context.obstacle() then ngx.sleep(0.001) end end,
  after = after,
  spawn = function(fn, ...) return ngx.thread.spawn(run_task, fn, ...) end,
  wait = function(task) return select(2, assert(ngx.thread.wait(task))) end,
  semaphore = function(count) return setmetatable({ count = count }, Semaphore) end,
  warn = function(line) ngx.log(ngx.WARN, line) end,
  getenv = environment.get,
  obstacle = context.obstacle,
  request = context.request,
  has_ended = context.has_ended,
  watch = watcher.watch,
  shared_metrics = shared_metrics.new,
}
