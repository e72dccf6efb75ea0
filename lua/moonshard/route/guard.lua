-- Checks that rows whose sharding columns were set still belong on their node.
local canonical = require "moonshard.key.canonical"
local errors = require "moonshard.errors"
local keys = require "moonshard.route.keys"

local guard = {}

local PLAIN = {}

local function is_key(key)
  return key ~= nil and type(key) ~= "table" and type(key) ~= "userdata"
end

-- `read` gives a column's new key, or false if the column is unchanged.
local function belongs(plan, node, read)
  local logical = plan.target.table
  for _, level in ipairs({ "database", "table" }) do
    local strategy = logical[level]
    local column = strategy and plan.target.keys[strategy.columns[1]]
    local key, type_name = false, ""
    if column then key, type_name = read(column) end
    if key ~= false then
      if not is_key(key) or not canonical.fits(key, type_name, column.typmod) then return false, column end
      local target = level == "table" and node.table or node.source
      if strategy.exact(key, type_name) ~= target then return false, column end
    end
  end
  return true
end

---Whether the rows must be checked. They need not be when constants keep them where they are.
---@param call moonshard.Call
---@param plan moonshard.Guard
---@param list moonshard.Place[]
---@return boolean
function guard.is_needed(call, plan, list)
  if plan.kinship then return true end
  local function read(column)
    local value = plan.assigned[column.name]
    if value == nil then return false end
    if value then return keys.read(call, value, column) end
  end
  for _, place in ipairs(list) do
    if not belongs(plan, place[plan.target.index], read) then return true end
  end
  return false
end

---@param plan moonshard.Guard
---@param place moonshard.Place
---@param row any[] the guard's columns of a written row
function guard.check(plan, place, row)
  if not plan.columns[1] then return end
  local text_of = {}
  for i, name in ipairs(plan.columns) do
    text_of[name] = row[i]
  end
  local ok, column = belongs(plan, place[plan.target.index], function(column)
    if plan.assigned[column.name] == nil then return false end
    return keys.given(text_of[column.name], PLAIN, column)
  end)
  if ok or not column then return end
  local text = text_of[column.name]
  errors.refuse("setting %s.%s to %s would leave a row on the wrong node: delete the row and insert it again",
    plan.target.table.name, column.name, type(text) == "string" and text or "NULL")
end

return guard
