-- Timers that keep nothing alive. They have a controller of their own, which runs only while something else
-- waits for a socket, so they work without an event loop and end with the program's.
local condition = require "cqueues.condition"
local cqueues = require "cqueues"
local now = require "moonshard.ffi.now"

local timers = {}

-- A program that seldom waits would starve a timer's work, so the wait that starts it gives it this long.
local HEAD_START = 0.2

local controller
-- Wakes `timers.run`, if that has been called.
local rescheduled
local waiting, next_due, running = {}, math.huge, 0

---@param seconds number
---@param fn fun()
---@return boolean
function timers.after(seconds, fn)
  local due = now() + seconds
  waiting[#waiting + 1] = { due = due, fn = fn }
  if rescheduled and due < next_due then rescheduled:signal() end
  next_due = math.min(next_due, due)
  return true
end

local function limit_of(timeout)
  if running > 0 then
    if cqueues.running() == controller then return timeout end
    return next_due < math.huge and math.min(timeout or math.huge, math.max(0, next_due - now()))
      or timeout, true
  end
  if next_due == math.huge then return timeout end
  local left = next_due - now()
  if left <= 0 then return timeout, true end
  return math.min(timeout or left, left)
end

---Shortens a wait so that it ends when a timer is due. A server's waits need not, as it calls `timers.run`.
---@param timeout? number
---@return number? timeout
---@return boolean? has_work the wait must go through `timers.poll`
function timers.limit(timeout)
  if rescheduled then return timeout end
  return limit_of(timeout)
end

-- A timer's fault is not that of the statement that happens to be waiting.
local function run(fn)
  pcall(fn)
  running = running - 1
end

local function start_due()
  local moment, all, before = now(), waiting, running
  if moment < next_due then return false end
  controller = controller or cqueues.new()
  waiting, next_due = {}, math.huge
  for _, timer in ipairs(all) do
    if timer.due <= moment then
      running = running + 1
      controller:wrap(run, timer.fn)
    else
      waiting[#waiting + 1], next_due = timer, math.min(next_due, timer.due)
    end
  end
  return running > before
end

---Waits for a socket as `cqueues.poll` does, but may return early. Call it in a controller.
---@param socket any
---@param timeout? number
function timers.poll(socket, timeout)
  -- Work that was already running has had its head start, and may be waiting for a stuck server.
  local before = running
  if start_due() then
    local stop = now() + math.min(HEAD_START, (timeout or math.huge) / 4)
    repeat
      controller:step(math.max(0, stop - now()))
    until running <= before or now() >= stop
  elseif running > 0 then
    cqueues.poll(socket, controller, timeout)
    controller:step(0)
  end
end

---Runs each timer when it is due, and never returns.
function timers.run()
  rescheduled = condition.new()
  while true do
    local limit, have_work = limit_of()
    if have_work then timers.poll(rescheduled, limit) else cqueues.poll(rescheduled, limit) end
  end
end

---For a child process: the timers and their controller are its parent's.
function timers.forget()
  controller, waiting, next_due, running = nil, {}, math.huge, 0
end

return timers
