-- The key of a citext value. Equal values get one key under every locale and every version of Unicode.
--
-- citext compares lower(a) with lower(b), and lower() depends on the database: Turkish lowers I to ı, and each version
-- of Unicode pairs more letters. So the common alphabets are lowered by the table below, and any other character that
-- has a case, or may get one, is left out. Two different values may then share a key, and so merely share a node.
-- Rows are placed by this key: the tables must never change.
local citext = {}

-- First and last code point, and what to add for lower case.
local LOWERED = {
  { 0xC0, 0xD6, 32 }, { 0xD8, 0xDE, 32 }, { 0xDF, 0xFF, 0 }, -- Latin-1
  { 0x391, 0x3A9, 32 }, { 0x3B1, 0x3C9, 0 }, -- Greek
  { 0x400, 0x40F, 80 }, { 0x410, 0x42F, 32 }, { 0x430, 0x45F, 0 }, -- Cyrillic
  { 0x531, 0x556, 48 }, { 0x561, 0x586, 0 }, -- Armenian
  { 0x1C90, 0x1CBF, -3008 }, { 0x10D0, 0x10FF, 0 }, -- Georgian
  -- Scripts without case: from Hebrew to Myanmar, Ethiopic, Khmer, Chinese, Japanese and Korean.
  { 0x590, 0x109F, 0 }, { 0x1100, 0x139F, 0 }, { 0x1780, 0x17FF, 0 }, { 0x2E80, 0xA4CF, 0 }, { 0xAC00, 0xD7FF, 0 },
  { 0x20000, 0x3FFFF, 0 },
}

-- Characters that some locale lowers into those ranges, or makes equal to a letter in them.
local EXCEPTIONS = {
  ["İ"] = "i", ["ı"] = "i", ["Ì"] = "i", ["ì"] = "i", ["Í"] = "i", ["í"] = "i", ["Ĩ"] = "i", ["ĩ"] = "i",
  ["Ÿ"] = "ÿ", ["ẞ"] = "ß", ["ς"] = "σ", ["ϴ"] = "θ",
  ["\u{2126}"] = "ω", ["\u{212A}"] = "k", ["\u{212B}"] = "å", -- the signs for ohm, kelvin and angstrom
}

local function code_point(character)
  local point = character:byte() % 2 ^ (7 - #character)
  for i = 2, #character do point = point * 64 + character:byte(i) % 64 end
  return point
end

-- Every lowered letter takes two or three bytes.
local function utf8_of(point)
  local last, rest = 128 + point % 64, math.floor(point / 64)
  if point < 0x800 then return string.char(192 + rest, last) end
  return string.char(224 + math.floor(rest / 64), 128 + rest % 64, last)
end

local function fold(character)
  if EXCEPTIONS[character] then return EXCEPTIONS[character] end
  local point = code_point(character)
  for _, range in ipairs(LOWERED) do
    if point >= range[1] and point <= range[2] then return range[3] == 0 and character or utf8_of(point + range[3]) end
  end
  return ""
end

---@param text string
---@return string key
function citext.key(text)
  return (text:lower():gsub("[\194-\244][\128-\191]+", fold))
end

return citext
