-- The clock of `cqueues.monotime`. LuaJIT cannot compile a call of that function, and a statement asks several times.
local ffi = require "ffi"

ffi.cdef [[ int moonshard_standalone_clock(int, void *) __asm__("clock_gettime"); ]]

local CLOCK_MONOTONIC = 1
local read = ffi.C.moonshard_standalone_clock
local time = ffi.new("struct { long seconds, nanoseconds; }") --[[@as any]]

---@return number seconds
return function()
  read(CLOCK_MONOTONIC, time)
  return tonumber(time.seconds) + tonumber(time.nanoseconds) * 1e-9
end
