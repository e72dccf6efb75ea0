-- Which tables get a shell: an empty table under the logical name on the default source. See docs/catalog.md.
local shell = {}

---False where a node on the default source has the logical name, and so is in the catalog already.
---@param rules moonshard.Rules
---@param logical moonshard.Table
---@return boolean
function shell.is_wanted(rules, logical)
  return not (logical.node_at[rules.default_source] or {})[logical.name]
end

---@param rules moonshard.Rules
---@param logical moonshard.Table
---@return moonshard.DataNode node the one that a shell is copied from
function shell.model(rules, logical)
  return (logical.nodes_on[rules.default_source] or logical.nodes)[1]
end

return shell
