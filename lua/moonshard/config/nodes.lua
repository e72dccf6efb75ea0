-- Works out where a sharded table's physical tables are, from actualDataNodes or for an auto table.
local all = require("moonshard.util.collections").all
local groovy = require "moonshard.compat.groovy"
local layout = require "moonshard.topology.layout"
local names = require "moonshard.topology.names"

local nodes = {}

local function expand(record, key, report)
  local line = record.lines[key]
  local list = report:attempt(line, key, groovy.expand, record[key])
  if list and #list == 0 then return report:problem(line, "%s is empty", key) end
  return list
end

---Reports only the first fault, because one mistake in an expression repeats in every node.
local function checked(places, line, rules, report)
  local seen = {}
  for _, place in ipairs(places) do
    if not rules:check_source(place.source, line, report) then return nil end
    local fault = names.fault(place.table)
    if fault then return report:problem(line, 'the physical name "%s" %s', place.table, fault) end
    local node = place.source .. "." .. names.fold(place.table)
    if seen[node] then return report:problem(line, 'the node "%s" is listed twice', node) end
    seen[node] = true
  end
  return places
end

---@param name string the logical name, without a schema
---@param record moonshard.Record
---@param rules moonshard.Builder
---@param report moonshard.Report
---@return moonshard.NodeName[]|nil places nil after a problem
function nodes.listed(name, record, rules, report)
  if not record.actualDataNodes then
    if record.faulty or #rules.sources == 0 then return nil end
    return rules:reserve_nodes(#rules.sources, record.line, report) and layout.everywhere(rules.source_names, name)
      or nil
  end
  local line, list, places = record.lines.actualDataNodes, expand(record, "actualDataNodes", report), {}
  if not (list and rules:reserve_nodes(#list, line, report)) then return nil end
  for i, text in ipairs(list) do
    local source, physical = text:match "^(.+)%.([^.]+)$"
    if not source or (not rules.source_named[source] and rules.source_named[source:match "^[^.]*"]) then
      return report:problem(line, 'the node "%s" must be written source.table, without a schema', text)
    end
    places[i] = { source = source, table = physical }
  end
  return checked(places, line, rules, report)
end

local function table_count(definition, line, report)
  local plugin, subject = definition.plugin, ('algorithm "%s"'):format(definition.name)
  if not plugin.count then
    return report:problem(line, "%s: %s does not say how many tables to make, so it cannot lay out an auto table; "
      .. "list the table under tables, with actualDataNodes", subject, plugin.name)
  end
  return report:attempt(definition.line, subject, function()
    local count = plugin.count(definition.props)
    if type(count) ~= "number" or count < 1 or count % 1 ~= 0 then error("count must return a positive integer", 0) end
    return count
  end)
end

---Deals tables `name_0`, `name_1`, ... to the sources in turn.
---@param name string the logical name, without a schema
---@param record moonshard.Record
---@param definition moonshard.Definition|nil of its algorithm
---@param rules moonshard.Builder
---@param report moonshard.Report
---@return moonshard.NodeName[]|nil places nil after a problem
function nodes.dealt(name, record, definition, rules, report)
  local line, sources = record.lines.actualDataSources or record.line, rules.source_names
  if record.actualDataSources then sources = expand(record, "actualDataSources", report) or {} end
  if not all(sources, function(source) return rules:check_source(source, line, report) end) then return nil end
  local count = definition and #sources > 0 and table_count(definition, record.line, report)
  if not (count and rules:reserve_nodes(count, line, report)) then return nil end
  local places = {}
  for i = 0, count - 1 do places[i + 1] = { source = sources[i % #sources + 1], table = name .. "_" .. i } end
  return checked(places, line, rules, report)
end

return nodes
