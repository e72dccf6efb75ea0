-- Which tables get a shell: an empty table under the logical name on the default source. See docs/catalog.md.
local shell = {}

---False where a node on the default source has the logical name, and so is in the catalog already.
---@param rules moonshard.Rules
---@param logical moonshard.Table
---@return boolean
function shell.is_wanted(rules, logical)
  return not (logical.node_at[rules.default_source] or {})[logical.name]
end

return shell
