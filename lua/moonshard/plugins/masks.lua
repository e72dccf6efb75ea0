-- The built-in masks. Positions count UTF-16 units from 0, as ShardingSphere's do.
local plugin = require "moonshard.plugin"

local crypto = plugin.crypto

local CHARACTER = "[^\128-\191][\128-\191]*"
local COUNT = { type = "integer", min = 0, required = true }
local TEXT = { type = "string", required = true }

local function length_of(text)
  return select(2, text:gsub("[^\128-\191]", "")) + select(2, text:gsub("[\240-\247]", ""))
end

-- `hider(props, text, length)` gives a test of whether a position is hidden.
local function by_position(name, props, hider)
  props["replace-char"] = TEXT
  local function new(given)
    local replacement = given["replace-char"]
    if length_of(replacement) ~= 1 then plugin.refuse("replace-char must be one character") end
    if (given["from-x"] or 0) > (given["to-y"] or 0) then plugin.refuse("from-x must not exceed to-y") end
    local function mask(text)
      local hides, position = hider(given, text, length_of(text)), -1
      return (text:gsub(CHARACTER, function(character)
        local units = #character == 4 and 2 or 1
        position = position + units
        return (hides(position) or hides(position - units + 1)) and replacement:rep(units) or nil
      end))
    end
    return { mask = mask }
  end
  return { kind = "mask", name = name, props = props, new = new }
end

local function within(first, last, inside)
  return function(position)
    return (position >= first and position <= last) == inside
  end
end

local function middle(inside)
  return function(props, _, length)
    local first, last = props["first-n"], length - props["last-m"] - 1
    -- Text too short to have a middle would otherwise be shown whole.
    if inside and last < first then return within(0, length, true) end
    return within(first, last, inside)
  end
end

local function stretch(inside)
  return function(props)
    return within(props["from-x"], props["to-y"], inside)
  end
end

local function beside_marker(is_before)
  return function(props, text, length)
    local first, last = text:find(props["special-chars"], 1, true)
    -- Text without the marker is not in the expected form, so any part of it may be the secret.
    if not first then return within(0, length, true) end
    if is_before then return within(0, length_of(text:sub(1, first - 1)) - 1, true) end
    return within(length_of(text:sub(1, last)), length, true)
  end
end

local md5 = {
  kind = "mask",
  name = "MD5",
  props = { salt = { type = "string", default = "" } },
  new = function(props)
    return {
      mask = function(text)
        return crypto.to_hex(crypto.digest("MD5", text .. props.salt))
      end,
    }
  end,
}

local CLASSES = {
  { "uppercase-letter-codes", "^[A-Z]", "ABCDEFGHIJKLMNOPQRSTUVWXYZ" },
  { "lowercase-letter-codes", "^[a-z]", "abcdefghijklmnopqrstuvwxyz" },
  { "digital-codes", "^%d", "0123456789" },
  { "special-codes", "", "~!@#$%^&*:<>|" },
}

local random_replace = { kind = "mask", name = "GENERIC_TABLE_RANDOM_REPLACE", props = {} }
for _, class in ipairs(CLASSES) do
  random_replace.props[class[1]] = { type = "string", default = class[3] }
end

function random_replace.new(props)
  local choices = {}
  for i, class in ipairs(CLASSES) do
    choices[i] = {}
    for character in props[class[1]]:gsub("[, ]", ""):gmatch(CHARACTER) do
      table.insert(choices[i], character)
    end
    if not choices[i][1] then plugin.refuse("%s lists no character", class[1]) end
  end
  local function replace(character)
    for i, class in ipairs(CLASSES) do
      if character:find(class[2]) then return choices[i][math.random(#choices[i])] end
    end
  end
  return {
    mask = function(text)
      return (text:gsub(CHARACTER, replace))
    end,
  }
end

return {
  md5,
  random_replace,
  by_position("KEEP_FIRST_N_LAST_M", { ["first-n"] = COUNT, ["last-m"] = COUNT }, middle(true)),
  by_position("MASK_FIRST_N_LAST_M", { ["first-n"] = COUNT, ["last-m"] = COUNT }, middle(false)),
  by_position("KEEP_FROM_X_TO_Y", { ["from-x"] = COUNT, ["to-y"] = COUNT }, stretch(false)),
  by_position("MASK_FROM_X_TO_Y", { ["from-x"] = COUNT, ["to-y"] = COUNT }, stretch(true)),
  by_position("MASK_BEFORE_SPECIAL_CHARS", { ["special-chars"] = TEXT }, beside_marker(true)),
  by_position("MASK_AFTER_SPECIAL_CHARS", { ["special-chars"] = TEXT }, beside_marker(false)),
}
