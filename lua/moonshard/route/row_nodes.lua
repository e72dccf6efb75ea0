-- Finds the node of a row whose values are at hand as text, as opposed to written in a statement (route/rows.lua).
local candidate_nodes = require "moonshard.route.candidate_nodes"
local canonical = require "moonshard.key.canonical"
local keys = require "moonshard.route.keys"
local nodes = require "moonshard.route.nodes"

local row_nodes = {}

local PLAIN = {}

local function is_key(key)
  return key ~= nil and type(key) ~= "table" and type(key) ~= "userdata"
end

---@param target moonshard.Conditions
---@param strategy moonshard.Strategy
---@param read fun(column: moonshard.KeyColumn): any, string? gives a column's key and its type
---@return string? name of a data source or a physical table; nil if a key is not certain, or nothing takes it
function row_nodes.target_of(target, strategy, read)
  local found, types = {}, {}
  for i, name in ipairs(strategy.columns) do
    local column = target.keys[name]
    found[i], types[i] = read(column)
    if not is_key(found[i]) or not canonical.fits(found[i], types[i] or "", column.typmod) then return nil end
  end
  if found[2] then return strategy.exact(found, types) end
  return strategy.exact(found[1], types[1])
end

---@param text_of table<string, any> a row's sharding columns, by name
---@return fun(column: moonshard.KeyColumn): any, string?
function row_nodes.reader(text_of)
  return function(column) return keys.given(text_of[column.name], PLAIN, column) end
end

---@param call moonshard.Execution
---@param target moonshard.Conditions
---@param text_of table<string, any> the row's sharding columns, by name
---@param current? moonshard.DataNode where it is now, which settles what the columns leave open, such as a hinted level
---@return moonshard.DataNode? node nil if no one node takes it
function row_nodes.find(call, target, text_of, current)
  local logical, read, chosen = target.table, row_nodes.reader(text_of), {}
  for level, field in pairs { database = "source", table = "table" } do
    local strategy = logical[level]
    if strategy then
      chosen[field] = strategy.columns[1] and row_nodes.target_of(target, strategy, read)
        or not strategy.columns[1] and current and current[field]
      if not chosen[field] then return nil end
    end
  end
  local found = nodes.at(logical, chosen.source, chosen.table)
  ---@type moonshard.DataNode?
  local node = found[1]
  if found[2] then
    node = current and logical.node_at[chosen.source or current.source][chosen.table or current.table]
  end
  return node and candidate_nodes.exists(call, node) and node or nil
end

return row_nodes
