-- LIST: each listed value has its target, and the others a default.
local keys = require "moonshard.key"
local plugin = require "moonshard.plugin"

local function target_named(text, targets)
  for _, name in ipairs(targets) do
    if name == text then return name end
  end
  return text:find "^%d+$" and targets[tonumber(text) + 1]
    or plugin.refuse("%q is neither a target nor an index from 0 to %d", text, #targets - 1)
end

local function read_value(text, at)
  at = text:match("^%s*()", at)
  if text:sub(at, at) ~= "'" then return text:match("^([^=,]-)%s*=()", at) end
  local parts = {}
  repeat
    parts[#parts + 1], at = text:match("^'([^']*)'()", at)
  until not at or text:sub(at, at) ~= "'"
  return table.concat(parts, "'"), at and text:match("^%s*=()", at)
end

local function read_entries(text, targets)
  local entries, at = {}, 1
  while text:find("%S", at) do
    local value, after = read_value(text, at)
    if not after then
      plugin.refuse("sharding-values must be written value=target, ...; see %q", text:sub(at, at + 30))
    end
    local target, rest = text:match("^([^,]*),?()", after)
    entries[#entries + 1], at = { value = value, target = target_named(target:match "^%s*(.-)%s*$", targets) }, rest
  end
  return entries
end

-- Listed values are read as the column's type: 007 and 7 are one key for an integer column, and two for text.
local function targets_by_key(entries, type_name)
  local found = {}
  for _, entry in ipairs(entries) do
    local key = keys.parse(entry.value, type_name)
    if key == nil then plugin.refuse("%q is not certainly a value of type %s", entry.value, type_name) end
    local text = keys.text(key --[[@as moonshard.Key]])
    if (found[text] or entry.target) ~= entry.target then
      plugin.refuse("the value %q has two targets", entry.value)
    end
    found[text] = entry.target
  end
  return found
end

return {
  kind = "algorithm",
  name = "LIST",
  props = { ["sharding-values"] = { type = "string", required = true }, ["default-target"] = { type = "string" } },
  new = function(props, targets)
    local entries = read_entries(props["sharding-values"], targets)
    local default = props["default-target"] and target_named(props["default-target"], targets)
    local by_type = { text = targets_by_key(entries, "text") }
    return {
      by_value = true,
      exact = function(key, type_name)
        by_type[type_name] = by_type[type_name] or targets_by_key(entries, type_name)
        return by_type[type_name][keys.text(key)] or default
      end,
    }
  end,
}
