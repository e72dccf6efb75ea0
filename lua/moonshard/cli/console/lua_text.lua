-- Writes a Lua value for people to read, with a table's keys in order.
local null = require "moonshard.util.null"
local terminal = require "moonshard.cli.terminal"

local LINE_WIDTH, DEEPEST = 100, 5

local function is_name(key)
  return type(key) == "string" and key:find "^[%a_][%w_]*$" ~= nil and loadstring("local " .. key) ~= nil
end

local function before(a, b)
  if type(a) ~= type(b) then return type(a) < type(b) end
  if type(a) == "number" then return a < b end
  return tostring(a) < tostring(b)
end

local function scalar(value)
  if rawequal(value, null) then return "moonshard.null" end
  if type(value) == "string" then return '"' .. terminal.safe((value:gsub('[\\"]', "\\%0"))) .. '"' end
  if type(value) == "number" and tonumber(tostring(value)) ~= value then return ("%.17g"):format(value) end
  return terminal.safe_lines(tostring(value))
end

-- An object, such as an engine or a session, is only named: its fields are internal, and hold passwords.
local function text_of(value, depth, open)
  local class = getmetatable(value)
  if type(value) ~= "table" or type(class) == "table" and (class.__index or class.__tostring) then
    return scalar(value)
  end
  if open[value] or depth == DEEPEST then return "{...}" end
  open[value] = true
  local items, keys = {}, {}
  for i, item in ipairs(value) do items[i] = text_of(item, depth + 1, open) end
  for key in pairs(value) do
    if not items[key] then keys[#keys + 1] = key end
  end
  table.sort(keys, before)
  for _, key in ipairs(keys) do
    local label = is_name(key) and key or "[" .. scalar(key) .. "]"
    items[#items + 1] = label .. " = " .. text_of(value[key], depth + 1, open)
  end
  open[value] = nil
  if not items[1] then return "{}" end
  local line, margin = "{ " .. table.concat(items, ", ") .. " }", "\n" .. ("  "):rep(depth)
  if #margin + #line <= LINE_WIDTH and not line:find "\n" then return line end
  return "{" .. margin .. "  " .. table.concat(items, "," .. margin .. "  ") .. margin .. "}"
end

---@param value any
---@return string
return function(value)
  return text_of(value, 0, {})
end
