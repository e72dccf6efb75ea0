-- Finds the nodes of one table that can hold the rows that a call needs.
local candidate_nodes = require "moonshard.route.candidate_nodes"
local canonical = require "moonshard.key.canonical"
local combinations = require "moonshard.route.combinations"
local errors = require "moonshard.util.errors"
local keys = require "moonshard.route.keys"
local layout = require "moonshard.topology.layout"
local lists = require "moonshard.route.lists"

local nodes = {}

local NOTHING = {}
local ANY = lists.ANY
---@type table<string, any>
local WHICHEVER = { [ANY] = true }

---@param logical moonshard.Table
---@param source? string nil for whichever
---@param name? string a physical table; nil for whichever
---@return moonshard.DataNode[] not to be changed
function nodes.at(logical, source, name)
  if source and name then
    local node = logical.node_at[source][name]
    return node and layout.alone(node) or NOTHING
  end
  return source and logical.nodes_on[source] or name and logical.nodes_named[name] or logical.nodes
end

-- Sets of targets: nil stands for all of them.
local function narrow(chosen, list)
  local both = {}
  for _, target in ipairs(list) do
    both[target] = not chosen or chosen[target] or nil
  end
  return both
end

local function bound(test, key, type_name, current)
  local direction = test.op == "above" and 1 or -1
  key = test.strict and canonical.step(key, type_name, direction) or key
  if current == nil or type(key) == "string" or type(current) == "string" then return current or key end
  return (direction > 0) == (key > current) and key or current
end

local function targets_of(call, found, strategy, group)
  if not strategy or not strategy.columns[1] then return nil end
  if strategy.columns[2] then return combinations.targets(call, found, strategy, group) end
  local chosen, low, high, range_type
  for _, test in ipairs(group) do
    if test.key and test.key.name == strategy.columns[1] then
      local key, type_name = keys.read(call, test.value, test.key)
      if type(key) == "userdata" then return NOTHING end
      if key ~= nil and type(key) ~= "table" then
        if test.op == "equal" then
          local target = strategy.exact(key, type_name)
          chosen = target and (not chosen or chosen[target]) and { [target] = true } or NOTHING
        elseif test.op == "above" then
          low, range_type = bound(test, key, type_name, low), type_name
        else
          high, range_type = bound(test, key, type_name, high), type_name
        end
      end
    end
  end
  if not range_type or canonical.family(range_type) == "text" then return chosen end
  if low and high and type(low) ~= "string" and type(high) ~= "string" and low > high then return NOTHING end
  local spanned = strategy.range(low, high, range_type)
  return spanned and narrow(chosen, spanned) or chosen
end

local function passes(node, sources, names, sorted)
  for _, buckets in ipairs(sorted) do
    if not lists.bucket_of(buckets, node) then return false end
  end
  return (not sources or sources[node.source]) and (not names or names[node.table])
end

-- Adds the group's nodes, or returns false if it allows all. It starts from the sources and tables that the call
-- names, so that the cost does not grow with the number of nodes.
local function add_group(call, found, group, chosen, listed)
  local logical, sorted = found.table, {}
  local sources, names = targets_of(call, found, logical.database, group), targets_of(call, found, logical.table, group)
  for _, test in ipairs(group) do
    local buckets = test.list and lists.buckets(call, found, test)
    if buckets then sorted[#sorted + 1] = buckets end
  end
  if not (sorted[1] or sources or names) then return false end
  for source, of_source in pairs(sorted[1] or sources or WHICHEVER) do
    for name in pairs(sorted[1] and of_source or names or WHICHEVER) do
      for _, node in ipairs(nodes.at(logical, source ~= ANY and source or nil, name ~= ANY and name or nil)) do
        if not (listed and listed[node]) and passes(node, sources, names, sorted) then
          chosen[#chosen + 1] = node
          if listed then listed[node] = true end
        end
      end
    end
  end
  return true
end

local function by_index(a, b)
  return a.index < b.index
end

local function find(call, found)
  -- One group names each node once. Only `a OR b` can name one twice.
  local chosen, listed = {}, found.groups[2] and {}
  for _, group in ipairs(found.groups) do
    if not add_group(call, found, group, chosen, listed) then return found.table.nodes end
  end
  if chosen[2] then table.sort(chosen, by_index) end
  return chosen
end

-- The nodes that the keys choose, among those that hints allow and that exist. If there is none, it gives an allowed
-- node. With an empty list the caller would pick any node, and that one could hold rows that a hint has excluded.
local function find_among_candidates(call, found)
  local logical = found.table
  if logical.requires_key and logical.hinted and not found.groups
    and not candidate_nodes.has_hint_value(call, logical) then
    errors.refuse("the rules require a hint or a condition on a sharding column of %s", logical.name)
  end
  local allowed, keyed = candidate_nodes.nodes(call, logical), found.groups and find(call, found) or logical.nodes
  if keyed == logical.nodes then return allowed end
  if allowed == logical.nodes then return keyed end
  local is_keyed, both = {}, {}
  for _, node in ipairs(keyed) do is_keyed[node] = true end
  for _, node in ipairs(allowed) do both[#both + 1] = is_keyed[node] and node or nil end
  return both[1] and both or { allowed[1] }
end

---@param call moonshard.Execution
---@param found moonshard.Conditions
---@return moonshard.DataNode[] nodes in the rule's order; not to be changed
function nodes.of(call, found)
  if call.lookup_nodes then return call.lookup_nodes end
  local is_limited = call.hint or found.table.hinted or found.table.dynamic
  if not (is_limited or found.groups) then return found.table.nodes end
  call.state[found] = call.state[found] or (is_limited and find_among_candidates or find)(call, found)
  return call.state[found]
end

return nodes
