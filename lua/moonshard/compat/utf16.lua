-- Lengths and positions in UTF-8 text, counted in UTF-16 units as Java counts them.
local utf16 = {}

local function is_ascii(text)
  for i = 1, #text do
    if text:byte(i) > 127 then return false end
  end
  return true
end

local function surrogate(unit)
  return string.char(0xED, 0x80 + math.floor(unit / 64) % 64, 0x80 + unit % 64)
end

-- The characters from unit `from` up to unit `to`, and the number of units in the text.
local function slice_units(text, from, to)
  local out, at = {}, 0
  for char in text:gmatch("[^\128-\191][\128-\191]*") do
    local first = at >= from and at < to
    if #char == 4 then
      at = at + 1
      local second = at >= from and at < to
      if first ~= second then -- half a pair still has a hash
        local a, b, c, d = char:byte(1, 4)
        local point = ((a % 8 * 64 + b % 64) * 64 + c % 64) * 64 + d % 64 - 0x10000
        char, first = surrogate(first and 0xD800 + math.floor(point / 1024) or 0xDC00 + point % 1024), true
      end
    end
    if first then out[#out + 1] = char end
    at = at + 1
  end
  return table.concat(out), at
end

---@param text string
---@return integer
function utf16.length(text)
  if is_ascii(text) then return #text end
  return (select(2, slice_units(text, 0, 0)))
end

---@param text string
---@param from integer 0-based
---@param to integer exclusive
---@return string
function utf16.slice(text, from, to)
  if to <= from then return "" end
  if is_ascii(text) then return text:sub(from + 1, to) end
  return (slice_units(text, from, to))
end

return utf16
