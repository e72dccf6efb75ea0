-- Checks that rows whose sharding columns were set still belong on their node.
local canonical = require "moonshard.key.canonical"
local errors = require "moonshard.util.errors"
local keys = require "moonshard.route.keys"
local protection = require "moonshard.topology.protection"

local shard_key_check = {}

local PLAIN = {}

local function is_key(key)
  return key ~= nil and type(key) ~= "table" and type(key) ~= "userdata"
end

local function assigned_column(plan, strategy)
  for _, name in ipairs(strategy and strategy.columns or PLAIN) do
    if plan.assigned[name] ~= nil then return plan.target.keys[name] end
  end
end

local function target_of(plan, strategy, read)
  local found, types = {}, {}
  for i, name in ipairs(strategy.columns) do
    local column = plan.target.keys[name]
    found[i], types[i] = read(column)
    if not is_key(found[i]) or not canonical.fits(found[i], types[i], column.typmod) then return nil end
  end
  if found[2] then return strategy.exact(found, types) end
  return strategy.exact(found[1], types[1])
end

-- `read` gives a column's key after the write, if that is known.
local function belongs(plan, node, read)
  for _, level in ipairs({ "database", "table" }) do
    local strategy = plan.target.table[level]
    local column = assigned_column(plan, strategy)
    if column and target_of(plan, strategy, read) ~= (level == "table" and node.table or node.source) then
      return false, column
    end
  end
  return true
end

---Whether the rows must be checked. They need not be when constants keep them where they are.
---@param call moonshard.Execution
---@param plan moonshard.ShardKeyCheck
---@param list moonshard.Place[]
---@return boolean
function shard_key_check.is_needed(call, plan, list)
  if plan.always then return true end
  local function read(column)
    local value = plan.assigned[column.name]
    if value then return keys.read(call, value, column) end
  end
  for _, place in ipairs(list) do
    if not belongs(plan, place[plan.target.index], read) then return true end
  end
  return false
end

---@param plan moonshard.ShardKeyCheck
---@param place moonshard.Place
---@param row any[] the sharding columns of a written row
function shard_key_check.check(plan, place, row)
  local text_of = {}
  for i, name in ipairs(plan.columns) do
    text_of[name] = row[i]
  end
  local ok, column = belongs(plan, place[plan.target.index], function(column)
    return keys.given(text_of[column.name], PLAIN, column)
  end)
  if ok or not column then return end
  local text = text_of[column.name]
  local way_out = plan.has_trigger and ". If a BEFORE trigger set it, give that value in the statement" or ""
  errors.refuse("setting %s.%s to %s would leave a row on the wrong node: delete the row and insert it again%s",
    plan.target.table.name, column.name,
    type(text) == "string" and protection.shown(plan.target.table, column.name, text) or "NULL", way_out)
end

return shard_key_check
