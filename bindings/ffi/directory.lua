-- The working directory, which plain Lua cannot ask for.
local errors = require "moonshard.util.errors"
local ffi = require "ffi"

-- Under a name of its own, so that it cannot clash with another library's declaration.
ffi.cdef [[char *ms_libc_getcwd(char *buffer, size_t size) __asm__("getcwd");]]

local directory = {}

local PATH_MAX = 4096

---@return string
function directory.current()
  local buffer = ffi.new("char[?]", PATH_MAX)
  if ffi.C.ms_libc_getcwd(buffer, PATH_MAX) == nil then errors.raise("system", "cannot find the working directory") end
  return ffi.string(buffer)
end

return directory
