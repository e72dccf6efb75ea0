-- The protocol's unsigned integers of four bytes, high byte first.
local int32 = {}

---@param number integer
---@return string
function int32.encode(number)
  local band, rshift = bit.band, bit.rshift
  return string.char(rshift(number, 24), band(rshift(number, 16), 255), band(rshift(number, 8), 255), band(number, 255))
end

---@param bytes string at least four
---@return integer
function int32.decode(bytes)
  local a, b, c, d = bytes:byte(1, 4)
  return ((a * 256 + b) * 256 + c) * 256 + d
end

return int32
