-- Tells whether the `for` loop over an iterator has been left, which LuaJIT does not signal.
-- While such a loop runs, a hidden local of its function holds the iterator.
local loop = {}

local HIDDEN_LOCAL = "(for generator)"

---Its references are weak, so that it delays no collection.
---@class moonshard.Loop
---@field iterator? function set only if a `for` loop, and no variable, holds it
---@field thread? thread|false false for the main one
local Loop = { __mode = "v" }
Loop.__index = Loop

---@return moonshard.Loop
function loop.new()
  return setmetatable({}, Loop)
end

---@param thread thread|false false for the running one
---@return boolean in_loop
---@return boolean in_variable
local function find(thread, iterator)
  local in_loop, in_variable = false, false
  -- On the running thread, the first levels are this module's own.
  local level = thread and 0 or 3
  while thread and debug.getinfo(thread, level, "") or not thread and debug.getinfo(level, "") do
    for index = 1, math.huge do
      local name, held
      if thread then
        name, held = debug.getlocal(thread, level, index)
      else
        name, held = debug.getlocal(level, index)
      end
      if not name then break end
      if rawequal(held, iterator) then
        in_loop = in_loop or name == HIDDEN_LOCAL
        in_variable = in_variable or name:sub(1, 1) ~= "("
      end
    end
    level = level + 1
  end
  return in_loop, in_variable
end

local function running()
  local thread, is_main = coroutine.running()
  return not is_main and thread or false
end

---Call from the iterator's first step. One that is called by hand or kept in a variable never counts as left.
---@param iterator function
function Loop:enter(iterator)
  local in_loop, in_variable = find(false, iterator)
  if in_loop and not in_variable then self.iterator, self.thread = iterator, running() end
end

---@return boolean
function Loop:is_in_this_coroutine()
  return self.thread == running()
end

---@return boolean left false when in doubt
function Loop:was_left()
  local iterator, thread = self.iterator, self.thread
  if not iterator then return false end
  local is_here = self:is_in_this_coroutine()
  if not is_here then
    -- A coroutine has no way to name the main thread.
    if not thread then return false end
    if coroutine.status(thread) == "dead" then return true end
  end
  local in_loop = find(not is_here and thread or false, iterator)
  return not in_loop
end

return loop
