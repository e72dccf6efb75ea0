-- Loads the C core. Internal.
local ffi = require "ffi"

ffi.cdef(require "moonshard.cdef")

-- The module table keeps the library referenced: once collected, its functions would crash.
return ffi.load(assert(package.searchpath("moonshard.libcore", package.cpath)))
