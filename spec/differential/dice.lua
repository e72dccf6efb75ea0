-- Seeded choices that form a tree, so that one branch can be made simplest without disturbing the others.
local bit = require "bit"

local Dice = {}
Dice.__index = Dice

local function mix(a, b)
  local x = (a + 0ULL) * 0x9E3779B97F4A7C15ULL + b
  x = bit.bxor(x, bit.rshift(x, 30)) * 0xBF58476D1CE4E5B9ULL
  x = bit.bxor(x, bit.rshift(x, 27)) * 0x94D049BB133111EBULL
  return tonumber(bit.rshift(bit.bxor(x, bit.rshift(x, 31)), 12))
end

-- `variant` changes only what `value` picks. A choice or a branch in the set `muted` takes its first option.
function Dice.new(seed, number, variant, muted)
  return setmetatable({ at = mix(seed, number), drawn = 0, variant = variant, muted = muted or {}, trail = {} }, Dice)
end

function Dice:next_choice()
  self.drawn = self.drawn + 1
  local id = mix(self.at, self.drawn)
  local quiet = self.quiet or self.muted[id]
  if not quiet then self.trail[#self.trail + 1] = id end
  return id, quiet
end

function Dice:branch(fn, ...)
  local id, quiet = self:next_choice()
  local at, drawn, was_quiet = self.at, self.drawn, self.quiet
  self.at, self.drawn, self.quiet = id, 0, quiet
  local first, second = fn(self, ...)
  self.at, self.drawn, self.quiet = at, drawn, was_quiet
  return first, second
end

function Dice:between(low, high)
  local id, quiet = self:next_choice()
  return quiet and low or low + id % (high - low + 1)
end

function Dice:chance(percent)
  return self:between(1, 100) > 100 - percent
end

function Dice:pick(list)
  return list[self:between(1, #list)]
end

function Dice:value(list)
  self.drawn = self.drawn + 1
  return list[1 + mix(mix(self.at, self.drawn), self.variant) % #list]
end

return Dice
