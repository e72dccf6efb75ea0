-- A monotonic clock. `ngx.now` can step back, and stands still while Lua runs.
local ffi = require "ffi"

-- A private name cannot clash with an application's own declaration.
ffi.cdef 'int moonshard_clock_gettime(int, long *) __asm__("clock_gettime");'

local clock = {}

local CLOCK_MONOTONIC = 1
local LONGEST_WAIT_MS = 2 ^ 31 - 1

local time = ffi.new("long[2]")

---@return number seconds
function clock.now()
  ffi.C.moonshard_clock_gettime(CLOCK_MONOTONIC, time)
  return tonumber(time[0]) + tonumber(time[1]) * 1e-9
end

---@param deadline? number
---@return integer timeout for a cosocket, to which 0 would mean its default
function clock.milliseconds_until(deadline)
  if not deadline then return LONGEST_WAIT_MS end
  -- nginx counts from the time that it last read.
  ngx.update_time()
  return math.max(1, math.min(math.ceil((deadline - clock.now()) * 1000) + 1, LONGEST_WAIT_MS))
end

return clock
