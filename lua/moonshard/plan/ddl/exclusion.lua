-- Refuses an exclusion constraint that two rows on different nodes could violate, since each node checks only its own.
local errors = require "moonshard.util.errors"
local placement = require "moonshard.topology.placement"
local tree = require "moonshard.sql.tree"

local exclusion = {}

-- With its own collation or operator class, `=` may hold for 'a' and 'A', which are keys of different nodes.
local function equal_columns(constraint)
  local found = {}
  for _, pair in ipairs(constraint.exclusions) do
    local element, operator = pair.items[1], pair.items[2]
    if element.name and not element.collation and not element.opclass and tree.builtin_name(operator.items) == "=" then
      found[element.name] = true
    end
  end
  return found
end

---Allows `EXCLUDE (tenant WITH =, during WITH &&)` on a table sharded by `tenant`: rows that conflict share a node.
---@param subject moonshard.DdlItem
---@param constraint moonshard.Node
function exclusion.check(subject, constraint)
  local logical = subject.table
  if logical.kind ~= "sharded" or not (logical.nodes[2] or logical.dynamic) then return end
  for _, level in ipairs { "database", "table" } do
    if logical[level] and logical[level].kind == "hint" then
      errors.refuse('an exclusion constraint cannot hold across the nodes of "%s", which hints choose', subject.name)
    end
  end
  local equal = equal_columns(constraint)
  for _, name in ipairs(placement.of(logical).columns) do
    if not equal[name] then
      errors.refuse('an exclusion constraint on "%s" would hold only within each node: add "%s" WITH = to it',
        subject.name, name)
    end
  end
end

return exclusion
