-- Refuses an exclusion constraint that two rows on different nodes could violate, since each node checks only its own.
local collections = require "moonshard.util.collections"
local errors = require "moonshard.util.errors"
local placement = require "moonshard.topology.placement"
local tree = require "moonshard.sql.tree"
local unique_keys = require "moonshard.plan.dml.unique_keys"

local exclusion = {}

-- With its own collation or operator class, `=` may hold for 'a' and 'A', which are keys of different nodes.
local function equal_columns(constraint)
  local found = {}
  for _, pair in ipairs(constraint.exclusions) do
    local element, operator = pair.items[1], pair.items[2]
    if element.name and not element.collation and not element.opclass and tree.builtin_name(operator.items) == "=" then
      found[#found + 1] = element.name
    end
  end
  return found
end

-- Allows `EXCLUDE (tenant WITH =, during WITH &&)` on a table sharded by `tenant`: rows that conflict share a node.
local function require_one_node(logical, constraint, equal, other_way)
  for _, level in ipairs { "database", "table" } do
    if logical[level] and logical[level].kind == "hint" then
      errors.refuse('%s cannot hold across the nodes of "%s", which hints choose%s', constraint, logical.name,
        other_way)
    end
  end
  for _, name in ipairs(placement.of(logical).columns) do
    if not collections.index_of(equal, name) then
      errors.refuse('%s on "%s" would hold only within each node: add "%s" WITH = to it%s', constraint, logical.name,
        name, other_way)
    end
  end
end

---@param subject moonshard.DdlItem
---@param constraint moonshard.Node
function exclusion.check(subject, constraint)
  local logical = subject.table
  if logical.kind ~= "sharded" or not (logical.nodes[2] or logical.dynamic) then return end
  require_one_node(logical, "an exclusion constraint", equal_columns(constraint), "")
end

---Refuses an INSERT or UPDATE of a table that already has such a constraint.
---@param logical moonshard.Table
---@param relation moonshard.Relation
function exclusion.check_write(logical, relation)
  for _, found in ipairs(unique_keys.apply_to(logical) and relation.exclusions or {}) do
    require_one_node(logical, ('the exclusion constraint "%s"'):format(found.name), found.equal,
      "; if each node by itself is enough, give the table `uniqueKeys: PER_NODE`")
  end
end

return exclusion
