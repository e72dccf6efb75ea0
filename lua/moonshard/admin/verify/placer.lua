-- Works out again, from a stored row's keys, the node that the rules put it on.
local canonical = require "moonshard.key.canonical"
local errors = require "moonshard.util.errors"
local filter = require("moonshard.util.collections").filter

---@class moonshard.Placer
---@field columns string[] those whose text a row must begin with; none if only hints or parents place the rows
---@field private table moonshard.Table
---@field private levels { strategy: moonshard.Strategy, is_table: boolean, types: string[], skip: integer }[]
---@field private keys any[]
local Placer = {}
Placer.__index = Placer

---@param logical moonshard.Table
---@param relation moonshard.Relation it has the sharding columns
---@param placed_as? string of a child: the type of the key at the top of its parents
---@return moonshard.Placer
function Placer.new(logical, relation, placed_as)
  local levels, columns = {}, {}
  for _, level in ipairs { "database", "table" } do
    local strategy = logical[level]
    if strategy and strategy.kind ~= "hint" then
      local found = { strategy = strategy, is_table = level == "table", types = {}, skip = #columns }
      for i, name in ipairs(strategy.columns) do
        local definition = relation.column_named[name]
        -- An enum is placed by its label.
        found.types[i] = canonical.placing_type(definition.enum and "text" or definition.type, placed_as)
        columns[#columns + 1] = name
      end
      levels[#levels + 1] = found
    end
  end
  return setmetatable({ table = logical, levels = levels, columns = columns, keys = {} }, Placer)
end

---@return string? target
---@return string? why there is none
local function target_of(level, row, keys)
  local types = level.types
  for i = 1, #types do
    local text = row[level.skip + i]
    if type(text) ~= "string" then return nil, "its key is NULL" end
    keys[i] = canonical.reader(types[i]).text(text)
    if keys[i] == nil then return nil, "no node takes its key" end
  end
  local ok, target = pcall(level.strategy.exact, types[2] and keys or keys[1], types[2] and types or types[1])
  if not ok then return nil, (select(2, errors.report(target))) end
  return target, not target and "no node takes its key" or nil
end

-- What no key decides stays as it is, where that leaves a choice.
local function node_for(logical, source, name, current)
  local found = filter(logical.nodes, function(node)
    return node.source == (source or node.source) and node.table == (name or node.table)
  end)
  if not found[2] then return found[1] end
  return (logical.node_at[source or current.source] or {})[name or current.table]
end

---@param row any[]
---@param node moonshard.DataNode where it is
---@return string? fault nil if it belongs there
---@return moonshard.DataNode? home where it belongs instead, if that is certain
function Placer:fault(row, node)
  local levels, source, name = self.levels, nil, nil
  for i = 1, #levels do
    local target, why = target_of(levels[i], row, self.keys)
    if not target then return why end
    if levels[i].is_table then name = target else source = target end
  end
  if (source or node.source) == node.source and (name or node.table) == node.table then return nil end
  local place = source and name and "in " .. source .. "." .. name or name and "in " .. name or "on " .. source
  return "it belongs " .. place, node_for(self.table, source, name, node)
end

return Placer
