-- Makes long-lived objects that all keep each field in the same place.
--
-- LuaJIT compiles a field's lookup for the place where it found that field. The place depends on the order in which a
-- table got its keys. Objects that gain optional fields as they are used would differ, and each kind would need its
-- own copy of every trace that touches it.
local new_table = require "table.new"

---@param names string all the fields, with spaces between them
---@param metatable? table
---@return fun(fields: table): any new
return function(names, metatable)
  local keys = {}
  for name in names:gmatch "%S+" do keys[#keys + 1] = name end
  return function(fields)
    local object = new_table(0, #keys)
    for _, key in ipairs(keys) do object[key] = true end
    -- A key keeps its place when its value becomes nil.
    for _, key in ipairs(keys) do object[key] = nil end
    for key, value in pairs(fields) do object[key] = value end
    return setmetatable(object, metatable)
  end
end
