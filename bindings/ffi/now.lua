-- The clock of `cqueues.monotime`. LuaJIT cannot compile a call of that function, and a statement asks many times.
local read = require("moonshard.ffi.core").ms_clock_monotonic

---@return number seconds
return function() return read() end
