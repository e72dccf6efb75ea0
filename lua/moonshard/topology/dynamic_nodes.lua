-- Adds nodes that the rules do not list.
-- With INTERVAL and no datetime-upper, t_event_202504 is a node once it exists.
local errors = require "moonshard.util.errors"
local layout = require "moonshard.topology.layout"
local placement = require "moonshard.topology.placement"
local registry = require "moonshard.registry"
local strategy = require "moonshard.topology.strategy"

local dynamic_nodes = {}

---What an algorithm says of the targets after those that it was given.
---@class moonshard.Later
---@field prefix string of their names
---@field first string the next one's suffix
---@field suffix fun(text: string): string? the suffix as written, if the text is one in any case
---@field of fun(key: any, type_name: string): string? the suffix of the later target that would take a key

---@class moonshard.DynamicNodes
---@field later moonshard.Later
---@field rule moonshard.StrategyRule with the targets so far
---@field strategy moonshard.Strategy
---@field spell fun(name: string): string
---@field group moonshard.Table[] the tables bound to it, itself included

---@param logical moonshard.Table
---@param rule moonshard.StrategyRule|nil of its table strategy
---@param spell fun(name: string): string
function dynamic_nodes.allow(logical, rule, spell)
  if not (rule and rule.kind == "standard" and rule.algorithm.later) then return end
  local own = setmetatable({ targets = table.move(rule.targets, 1, #rule.targets, 1, {}) }, { __index = rule })
  logical.dynamic = { later = rule.algorithm.later, rule = own, strategy = logical.table, spell = spell, group = {} }
end

---@param logical moonshard.Table
---@param suffix string
---@return string name of that dynamic node
local function name_of(logical, suffix)
  return logical.dynamic.spell(logical.dynamic.later.prefix .. suffix)
end
dynamic_nodes.name_of = name_of

-- Cached plans refer to the strategy, so it is changed in place. Its signature stays, because no key changes target.
local function retarget(state)
  local rule = state.rule
  rule.algorithm = registry.instantiate(rule.definition.plugin, rule.definition.props,
    table.move(rule.targets, 1, #rule.targets, 1, {}), strategy.columns(rule, tostring), rule.kind)
  local fresh = strategy.wrap(rule, state.spell, state.spell)
  for _, field in ipairs { "algorithm", "targets", "exact", "attempt", "range" } do
    state.strategy[field] = fresh[field]
  end
end

-- Bound tables get the node together, which keeps partners at one index.
local function add_node(logical, source, suffix, changed)
  for _, member in ipairs(logical.dynamic.group) do
    local name, state = name_of(member, suffix), member.dynamic
    if not member.nodes_named[name] then
      table.insert(state.rule.targets, state.later.prefix .. suffix)
      changed[state] = true
    end
    local node = layout.add_node(member, source, name)
    node.dynamic, node.absent = true, true
  end
end

local function add_nodes(logical, places, changed)
  local names_decide = not logical.database and placement.of(logical).source_key
  for _, place in ipairs(places) do
    local name = name_of(logical, place.suffix)
    if not logical.node_at[place.source][name] then
      local twin = names_decide and logical.nodes_named[name]
      if twin then return twin[1], place.source end
      add_node(logical, place.source, place.suffix, changed)
    end
  end
end

---@param logical moonshard.Table
---@param places { source: string, suffix: string }[]
function dynamic_nodes.add(logical, places)
  local changed = {}
  local twin, source = add_nodes(logical, places, changed)
  for state in pairs(changed) do retarget(state) end
  if twin then
    errors.refuse("%s has been found on both %s and %s, and %s has no database strategy: drop one and reload the rules",
      twin.table, twin.source, source, logical.name)
  end
end

---@param logical moonshard.Table
---@param name string of a physical table
---@return string? suffix if that is one of its dynamic nodes
function dynamic_nodes.suffix_of(logical, name)
  local later = logical.dynamic.later
  local suffix = later.suffix(name:sub(#logical.dynamic.spell(later.prefix) + 1))
  return suffix and name_of(logical, suffix) == name and suffix or nil
end

---Call it once the tables are bound.
---@param all moonshard.Table[]
function dynamic_nodes.settle(all)
  local groups = {}
  for _, logical in ipairs(all) do
    if logical.dynamic then
      groups[logical.binding] = groups[logical.binding] or {}
      logical.dynamic.group = groups[logical.binding]
      table.insert(logical.dynamic.group, logical)
    end
  end
  for _, logical in ipairs(all) do
    -- A plan for a one-node table has no routing, and would be wrong once a second appears. So start with two.
    if logical.dynamic and not logical.nodes[2] then
      dynamic_nodes.add(logical, { { source = logical.sources[1], suffix = logical.dynamic.later.first } })
    end
  end
end

return dynamic_nodes
