-- The nodes that a call may use at all, whatever its keys: those that its hints allow, and that exist.
local errors = require "moonshard.util.errors"
local hints = require "moonshard.route.hints"

local candidate_nodes = {}

---A node that the rules list is taken to exist. For a later one, a call that has not asked goes by the last answer.
---@param call moonshard.Execution
---@param node moonshard.DataNode
---@return boolean
function candidate_nodes.exists(call, node)
  if not node.dynamic then return true end
  if call.existing then return call.existing[node] == true end
  return not node.absent
end

---@param call moonshard.Execution
---@param logical moonshard.Table
---@return moonshard.DataNode[] nodes never empty; not to be changed
function candidate_nodes.hinted(call, logical)
  if not call.hint then return logical.nodes end
  local sources, names = hints.targets(call, logical, "database"), hints.targets(call, logical, "table")
  local only, allowed = call.hint.source, {}
  if not (sources or names or only) then return logical.nodes end
  for _, node in ipairs(only and (logical.nodes_on[only] or {}) or logical.nodes) do
    if (not sources or sources[node.source]) and (not names or names[node.table]) then allowed[#allowed + 1] = node end
  end
  if not allowed[1] then errors.refuse("the hints leave no node of %s", logical.name) end
  return allowed
end

local function existing_among(call, logical, nodes)
  if not logical.dynamic then return nodes end
  local existing = {}
  for _, node in ipairs(nodes) do
    if candidate_nodes.exists(call, node) then existing[#existing + 1] = node end
  end
  return existing
end

---@param call moonshard.Execution
---@param logical moonshard.Table
---@return moonshard.DataNode[] nodes never empty; not to be changed
function candidate_nodes.nodes(call, logical)
  return existing_among(call, logical, candidate_nodes.hinted(call, logical))
end

---Every node that exists, whatever the hints say.
---@param call moonshard.Execution
---@param logical moonshard.Table
---@return moonshard.DataNode[] nodes not to be changed
function candidate_nodes.all(call, logical)
  return existing_among(call, logical, logical.nodes)
end

---Whether hints stand in for the sharding key that a table's auditor asks for.
---@param call moonshard.Execution
---@param logical moonshard.Table
---@return boolean
function candidate_nodes.has_hint_value(call, logical)
  return (hints.targets(call, logical, "database") or hints.targets(call, logical, "table")) ~= nil
end

return candidate_nodes
