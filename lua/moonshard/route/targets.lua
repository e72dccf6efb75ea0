-- Chooses where a piece of SQL runs: for each unit, a data source and one node of every table.
local candidate_nodes = require "moonshard.route.candidate_nodes"
local nodes = require "moonshard.route.nodes"
local placement = require "moonshard.topology.placement"

local targets = {}

local NONE = {}

---@class moonshard.Place
---@field source string
---@field [integer] moonshard.DataNode by the table's place in the statement
---@field alone? boolean the whole statement runs here
---@field rows? integer[] of an INSERT: the rows that go there, from 0

-- Gives each table that has no node yet its first one on the place's source. It is a broadcast table, or no row of it
-- can match, so any node will do. Gives nil if the source has no node of some table.
local function fill(place, tables)
  for _, found in ipairs(tables) do
    if not place[found.index] then
      local there = found.table.nodes_on[place.source]
      if not there then return nil end
      place[found.index] = there[1]
    end
  end
  return place
end

---The one place that can run the SQL whole, if there is one.
---@param call moonshard.Execution
---@param tables moonshard.Conditions[]
---@param default_source string
---@param place? moonshard.Place with the nodes that are already chosen
---@return moonshard.Place?
function targets.single(call, tables, default_source, place)
  local fallback
  place = place or { alone = true, source = call.hint and call.hint.source }
  for _, found in ipairs(tables) do
    if found.table.kind ~= "broadcast" and not place[found.index] then
      local chosen = nodes.of(call, found)
      local node = chosen[1]
      if chosen[2] or (node and node.source ~= (place.source or node.source)) then return nil end
      place[found.index], place.source = node, node and node.source or place.source
      fallback = fallback or found.table.sources[1]
    end
  end
  place.source = place.source or fallback or default_source
  return fill(place, tables)
end

local function beside(plan, node)
  local place = { source = node.source }
  for _, found in ipairs(plan.tables) do
    if placement.of(found.table).by_node then place[found.index] = found.table.nodes[node.index] end
  end
  return fill(place, plan.tables)
end

local function routed_sets(call, plan)
  local sets
  for _, found in ipairs(plan.deciding) do
    local chosen = nodes.of(call, found)
    if found ~= plan.driver and chosen ~= found.table.nodes then
      sets = sets or {}
      sets[found.index] = {}
      for _, node in ipairs(chosen) do
        sets[found.index][node] = true
      end
    end
  end
  return sets or NONE
end

-- For a driver that may have no rows where its partners have some.
local function nodes_of_any(call, plan)
  local hinted, list = candidate_nodes.hinted(call, plan.driver.table), {}
  if not plan.driver.table.dynamic then return hinted end
  for _, node in ipairs(hinted) do
    local exists = false
    for _, found in ipairs(plan.tables) do
      exists = exists or found.table.dynamic ~= nil and candidate_nodes.exists(call, found.table.nodes[node.index])
    end
    list[#list + 1] = exists and node or nil
  end
  return list
end

---One place for each node that can yield rows. With none, one place still gives the columns or the error.
---@param call moonshard.Execution
---@param plan moonshard.Scatter
---@return moonshard.Place[]
function targets.scattered(call, plan)
  local driver, sets, list = plan.driver, routed_sets(call, plan), {}
  for _, node in ipairs(plan.driver_decides and nodes.of(call, driver) or nodes_of_any(call, plan)) do
    local place = beside(plan, node)
    local wanted = true
    for index, set in pairs(sets) do
      wanted = wanted and place ~= nil and set[place[index]]
    end
    if wanted then list[#list + 1] = place end
  end
  list[1] = list[1] or beside(plan, candidate_nodes.hinted(call, driver.table)[1])
  return list
end

---One place on each source that holds a copy of a broadcast table.
---@param logical moonshard.Table
---@param tables moonshard.Conditions[]
---@return moonshard.Place[]
function targets.copies(logical, tables)
  local list = {}
  for i, source in ipairs(logical.sources) do
    list[i] = fill({ source = source }, tables)
  end
  return list
end

---A place for SQL that is only described, or that reads no node of its target.
---@param target moonshard.Conditions
---@param tables moonshard.Conditions[]
---@return moonshard.Place
function targets.any(target, tables)
  return assert(fill({ source = target.table.sources[1] }, tables))
end

targets.fill = fill

return targets
