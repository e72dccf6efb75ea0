-- What a table's rule says about where a row lies, in the terms that the planner compares.
local any = require("moonshard.util.collections").any

local placement = {}

---Columns that decide where a row is. Two keys with equal signatures put rows with equal values in the same place.
---@class moonshard.PlaceKey
---@field signature any
---@field columns string[]
---@field by_value boolean integers of different widths agree

---@class moonshard.Placement
---@field columns string[] every column that routing reads
---@field by_node boolean some data source has several of its nodes
---@field sources string the data sources, as one comparable value
---@field node_key? moonshard.PlaceKey nil when no columns decide the node
---@field source_key? moonshard.PlaceKey nil when no columns decide the data source

local function columns_of(strategies)
  local columns, listed = {}, {}
  for _, strategy in ipairs(strategies) do
    for _, name in ipairs(strategy.columns) do
      if not listed[name] then columns[#columns + 1], listed[name] = name, true end
    end
  end
  return columns
end

local function key_of(signature, strategies)
  local columns, by_value = {}, true
  for _, strategy in ipairs(strategies) do
    by_value = by_value and strategy.by_value == true
    if not strategy.columns[1] then return nil end
    table.move(strategy.columns, 1, #strategy.columns, #columns + 1, columns)
  end
  return { signature = signature, columns = columns, by_value = by_value }
end

local function names_decide_source(logical)
  return not any(logical.nodes, function(node) return logical.nodes_named[node.table][2] end)
end

local function describe(logical)
  local strategies = {}
  strategies[#strategies + 1] = logical.database
  strategies[#strategies + 1] = logical.table
  local sources = table.move(logical.sources, 1, #logical.sources, 1, {})
  table.sort(sources)
  local found = { columns = columns_of(strategies), by_node = #logical.nodes > #sources or logical.dynamic ~= nil }
  found.sources = table.concat(sources, "\0")
  local link = logical.parent_link
  if link and link.looked_up then
    -- Writes keep all children of one key on their parent's source, so equal join keys mean the same source.
    local signature = table.concat({ "\0parent", link.parent.schema or "", link.parent.name, link.parent_key }, "\0")
    found.columns = { link.join_key }
    found.source_key = { signature = signature, columns = found.columns, by_value = true }
  elseif logical.database then
    found.source_key = key_of(logical.database.signature, { logical.database })
  elseif logical.table and names_decide_source(logical) then
    found.source_key = key_of(logical.binding, { logical.table })
  end
  if found.by_node and logical.table and (logical.database or found.source_key) then
    found.node_key = key_of(logical.binding, strategies)
  end
  return found
end

---@param logical moonshard.Table
---@return moonshard.Placement
function placement.of(logical)
  logical.placement = logical.placement or describe(logical)
  return logical.placement
end

return placement
