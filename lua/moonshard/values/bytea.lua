-- Converts between bytes and the text of a bytea.
local binary = require "moonshard.ffi.binary"

local bytea = {}

local BYTEA = 17

---@param text string as a server prints it, under either `bytea_output`
---@return string bytes
function bytea.decode(text)
  return (assert(binary.from_text(BYTEA, text)))
end

---@param bytes string
---@return string text such as `\x00ff`
function bytea.encode(bytes)
  return (assert(binary.to_text(BYTEA, bytes)))
end

return bytea
