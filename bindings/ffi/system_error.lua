-- Describes why the core's last system call failed.
local ffi = require "ffi"

ffi.cdef [[const char *ms_strerror(int code) __asm__("strerror");]]

---@return string
return function()
  local code = ffi.errno()
  return ffi.string(ffi.C.ms_strerror(code))
end
