-- Small operations on lists, sets and maps.
local collections = {}

---@param words string separated by white space
---@return table<string, true>
function collections.word_set(words)
  local set = {}
  for word in words:gmatch "%S+" do set[word] = true end
  return set
end

---@param list any[]
---@param wanted any
---@return integer? index of its first occurrence
function collections.index_of(list, wanted)
  for i, item in ipairs(list) do
    if item == wanted then return i end
  end
end

---@param original table a list or a map
---@return table copy shallow, and without a metatable
function collections.copy(original)
  local copy = {}
  for key, value in pairs(original) do copy[key] = value end
  return copy
end

---@param map table<string, any>
---@return string[]
function collections.sorted_keys(map)
  local keys = {}
  for key in pairs(map) do keys[#keys + 1] = key end
  table.sort(keys)
  return keys
end

return collections
