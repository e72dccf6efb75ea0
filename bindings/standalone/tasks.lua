-- Concurrency on cqueues, for callers inside a controller and outside any.
local condition = require "cqueues.condition"
local cqueues = require "cqueues"
local index_of = require("moonshard.util.collections").index_of

local tasks = {}

-- Runs what is spawned outside any controller, whenever the spawner waits for something.
local background

---@class moonshard.Task
---@field finished any a condition
---@field results? table

local function pack(...)
  return { n = select("#", ...), ... }
end

local function run(task, fn, ...)
  task.results = pack(pcall(fn, ...))
  task.finished:signal()
end

---@param fn function
---@param ... any
---@return moonshard.Task
function tasks.spawn(fn, ...)
  local controller = cqueues.running()
  if not controller then
    background = background or cqueues.new()
    controller = background
  end
  local task = { finished = condition.new() }
  controller:wrap(run, task, fn, ...)
  return task
end

---@param task moonshard.Task
---@return boolean ok
---@return any ... as `pcall` does
function tasks.wait(task)
  while not task.results do
    if cqueues.running() then task.finished:wait() else assert(background:step()) end
  end
  return unpack(task.results, 1, task.results.n)
end

---Whether nothing else could run while the caller waits, so that it may block the process.
---@return boolean
function tasks.alone()
  return not cqueues.running() and (not background or background:empty())
end

---@return any controller the caller's, unless that is the one which stands in where the program has none
function tasks.event_loop()
  local controller = cqueues.running()
  return controller ~= background and controller or nil
end

---Calls a function that polls, letting the other tasks run meanwhile.
---@param fn function
---@param ... any
---@return any ...
function tasks.await(fn, ...)
  if cqueues.running() then return fn(...) end
  return select(2, assert(tasks.wait(tasks.spawn(fn, ...))))
end

---@class moonshard.standalone.Semaphore: moonshard.Semaphore
---@field free integer
---@field queue { granted: boolean, wake: any }[]
local Semaphore = {}
Semaphore.__index = Semaphore

---@param count integer
---@return moonshard.Semaphore
function tasks.semaphore(count)
  return setmetatable({ free = count, queue = {} }, Semaphore)
end

local function await_grant(waiter, deadline)
  while not waiter.granted and cqueues.monotime() < deadline do
    waiter.wake:wait(math.max(0, deadline - cqueues.monotime()))
  end
end

function Semaphore:wait(timeout)
  if self.free > 0 then
    self.free = self.free - 1
    return true
  end
  if tasks.alone() then return false end
  local waiter = { granted = false, wake = condition.new() }
  table.insert(self.queue, waiter)
  tasks.await(await_grant, waiter, cqueues.monotime() + timeout)
  if waiter.granted then return true end
  table.remove(self.queue, assert(index_of(self.queue, waiter)))
  return false
end

function Semaphore:waiting()
  return #self.queue
end

-- The unit goes straight to the oldest waiter, so that a newcomer cannot overtake it.
function Semaphore:post()
  if #self.queue == 0 then
    self.free = self.free + 1
    return
  end
  local waiter = table.remove(self.queue, 1)
  waiter.granted = true
  waiter.wake:signal()
end

return tasks
