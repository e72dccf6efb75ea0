-- The protocol's integers of four bytes, for the few messages of a log-in.
local int32 = {}

---@param number integer
---@return string
function int32.encode(number)
  return (bit.tohex(number):gsub("..", function(digits) return string.char(tonumber(digits, 16)) end))
end

---@param bytes string at least four
---@return integer
function int32.decode(bytes)
  local a, b, c, d = bytes:byte(1, 4)
  return ((a * 256 + b) * 256 + c) * 256 + d
end

return int32
