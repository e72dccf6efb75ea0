-- Finds the sharded table that a physical name, such as t_order_0, is a node of.
local dynamic_nodes = require "moonshard.topology.dynamic_nodes"
local filter = require("moonshard.util.collections").filter

local physical = {}

---@param rules moonshard.Rules
---@param schema string|nil
---@param name string
---@return moonshard.Table? owner nil if the name is a logical one, or no node's
function physical.owner(rules, schema, name)
  local named = rules:table(schema, name)
  for _, logical in ipairs(named.kind == "single" and rules.spellings or {}) do
    if logical.kind == "sharded" and rules:table(schema, logical.name) == logical then
      local is_node = logical.nodes_named[name] or logical.dynamic and dynamic_nodes.suffix_of(logical, name)
      -- A !SINGLE rule may give the name to another table, on a source that has no such node.
      if is_node and (named.implicit or (logical.node_at[named.sources[1]] or {})[name]) then return logical end
    end
  end
end

---@param rules moonshard.Rules
---@param schema string|nil
---@param name string
---@return string[]? sources those that may have a node of this name, if it is a physical name
function physical.sources(rules, schema, name)
  local owner = physical.owner(rules, schema, name)
  if not owner then return nil end
  return filter(owner.sources, function(source) return owner.dynamic or owner.node_at[source][name] end)
end

---@param rules moonshard.Rules
---@param source string
---@param name string
---@return moonshard.Table[] owners the sharded tables, in any schema, that list a node of this name on that source
function physical.owners_on(rules, source, name)
  return filter(rules.spellings, function(logical)
    return logical.kind == "sharded" and (logical.node_at[source] or {})[name]
  end)
end

return physical
