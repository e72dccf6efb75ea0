-- Finds the targets of a strategy on several columns, from the values that a condition allows for each.
local keys = require "moonshard.route.keys"

local combinations = {}

-- Beyond this, asking the algorithm costs more than the nodes that it could save.
local MAX_COMBINATIONS = 4096

-- NULL matches no row, so it adds nothing. Gives false for a value that is not certain.
local function add(values, key, type_name)
  if key == nil or type(key) == "table" then return false end
  if type(key) ~= "userdata" then values[#values + 1] = { key = key, type = type_name } end
  return true
end

local function allowed_by(call, test, column)
  local values = {}
  if test.op == "equal" and test.key == column then
    return add(values, keys.read(call, test.value, column)) and values or nil
  end
  local cell = test.list and test.cells[column.name]
  local count = cell and keys.count(call, test.list)
  if not count or count > MAX_COMBINATIONS then return nil end
  for i = 0, count - 1 do
    if not add(values, keys.item(call, test.list, i, cell, column)) then return nil end
  end
  return values
end

local function fewest_values(call, group, column)
  local fewest
  for _, test in ipairs(group) do
    local values = allowed_by(call, test, column)
    if values and (not fewest or #values < #fewest) then fewest = values end
  end
  return fewest
end

---@param call moonshard.Execution
---@param found moonshard.Conditions
---@param strategy moonshard.Strategy
---@param group moonshard.Test[]
---@return table<string, true>? targets nil for all
function combinations.targets(call, found, strategy, group)
  local choices, total, targets = {}, 1, {}
  for i, name in ipairs(strategy.columns) do
    choices[i] = fewest_values(call, group, found.keys[name])
    if not choices[i] then return nil end
    total = total * #choices[i]
  end
  if total > MAX_COMBINATIONS then return nil end
  local chosen, types = {}, {}
  for number = 0, total - 1 do
    local rest = number
    for i, values in ipairs(choices) do
      local value = values[rest % #values + 1]
      chosen[i], types[i], rest = value.key, value.type, math.floor(rest / #values)
    end
    local target = strategy.exact(chosen, types)
    if target then targets[target] = true end
  end
  return targets
end

return combinations
