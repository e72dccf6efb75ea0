-- The host outside nginx. It yields inside a cqueues controller and blocks outside one.
local cqueues = require "cqueues"
local now = require "moonshard.ffi.now"
local socket = require "moonshard.standalone.socket"
local tasks = require "moonshard.standalone.tasks"
local timers = require "moonshard.standalone.timers"

---@type moonshard.Host
return {
  connect = socket.connect,
  now = now,
  sleep = function(seconds) tasks.await(cqueues.sleep, seconds) end,
  pause = function() if cqueues.running() then cqueues.sleep(0) end end,
  after = timers.after,
  spawn = tasks.spawn,
  wait = tasks.wait,
  semaphore = tasks.semaphore,
  warn = function(line) io.stderr:write(line .. "\n") end,
}
