-- Starts busted inside the interpreter, so that specs find modules as users' scripts do.
local ffi = require "ffi"

-- Under root, servers run as nobody and must read the specs' files. The specs also expect the usual error reports.
ffi.cdef "unsigned umask(unsigned mask); int unsetenv(const char *name);"
ffi.C.umask(tonumber("022", 8))
ffi.C.unsetenv("MOONSHARD_TRACEBACK")

local passed, caught = pcall(require "busted.runner", { standalone = false })
-- Busted signals failed specs, which it has already reported, by raising nil.
if caught ~= nil then error(caught, 0) end
os.exit(passed and 0 or 1, true)
