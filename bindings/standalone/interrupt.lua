-- Lets Ctrl-C cancel the statement that a session is waiting for. Only the interpreter has it.
local condition = require "cqueues.condition"
local cqueues = require "cqueues"
local sigint = require "moonshard.standalone.sigint"
local tasks = require "moonshard.standalone.tasks"

local interrupt = { pressed = sigint.pressed, clear = sigint.clear, pcall = sigint.pcall }

local ctrl_c

---From now on Ctrl-C no longer ends the process.
function interrupt.catch()
  ctrl_c = ctrl_c or { pollfd = sigint.catch(), events = "r" }
end

---Lets Ctrl-C end the process again.
function interrupt.release()
  sigint.release()
  ctrl_c = nil
end

local function watch(work, session)
  while not work.is_over do
    if cqueues.poll(ctrl_c, work.ended) == ctrl_c then
      sigint.drain()
      if session then session:cancel() end
    end
  end
end

local function conclude(work, watcher, ...)
  work.is_over = true
  work.ended:signal()
  assert(tasks.wait(watcher))
  return ...
end

---Calls `fn`, which must not raise. While it waits, Ctrl-C cancels the session's statement on the servers.
---@param session moonshard.Session?
---@param fn function
---@param ... any
---@return any ... what `fn` returns
function interrupt.cancelling(session, fn, ...)
  if not ctrl_c then return fn(...) end
  local work = { ended = condition.new() }
  return conclude(work, tasks.spawn(watch, work, session), fn(...))
end

return interrupt
