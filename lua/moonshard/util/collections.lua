-- Small operations on lists, sets and maps.
-- LuaJIT cannot compile code that makes a closure, so what runs for every statement or row keeps its own loops.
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

---@generic T
---@param list T[]
---@param test fun(item: T): any
---@return boolean
function collections.any(list, test)
  for _, item in ipairs(list) do
    if test(item) then return true end
  end
  return false
end

---@generic T
---@param list T[]
---@param test fun(item: T): any
---@return boolean
function collections.all(list, test)
  return not collections.any(list, function(item) return not test(item) end)
end

---@generic T
---@param list T[]
---@param test fun(item: T): any
---@return T[] passed
function collections.filter(list, test)
  local passed = {}
  for _, item in ipairs(list) do
    if test(item) then passed[#passed + 1] = item end
  end
  return passed
end

---@param list any[]
---@param change fun(item: any, index: integer): any
---@return any[] changed
function collections.map(list, change)
  local changed = {}
  for i, item in ipairs(list) do changed[i] = change(item, i) end
  return changed
end

---Adds values to the end of a list, leaving out nil and false.
---@param list any[]
---@param ... any
---@return any[] list
function collections.add(list, ...)
  local values = { ... }
  for i = 1, select("#", ...) do list[#list + 1] = values[i] or nil end
  return list
end

---Adds the items of `more` to the end of a list.
---@param list any[]
---@param more any[]
---@return any[] list
function collections.add_all(list, more)
  return table.move(more, 1, #more, #list + 1, list)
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
