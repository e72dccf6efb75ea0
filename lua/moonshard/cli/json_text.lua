-- Writes JSON with its keys in order and its empty arrays as arrays, neither of which cjson does.
local json = require "cjson"

local function encode(value)
  if type(value) ~= "table" then return json.encode(value) end
  local parts = {}
  for i, item in ipairs(value) do parts[i] = encode(item) end
  if parts[1] or next(value) == nil then return "[" .. table.concat(parts, ",") .. "]" end
  for name in pairs(value) do parts[#parts + 1] = name end
  table.sort(parts)
  for i, name in ipairs(parts) do parts[i] = json.encode(name) .. ":" .. encode(value[name]) end
  return "{" .. table.concat(parts, ",") .. "}"
end

return encode
