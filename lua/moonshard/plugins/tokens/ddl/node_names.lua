-- What the DDL generators share: a table's, index's or constraint's name on each node.
local object_names = require "moonshard.catalog.object_names"

local node_names = {}

---@param ctx moonshard.Context
---@param use moonshard.NameUse
---@return table<moonshard.DataNode, string>
function node_names.of(ctx, use)
  local item, form, found = use.item, "bare", {}
  if use.name and item.table.kind == "sharded" then
    form = object_names.form(use.name, item.name, ctx.catalog:get(item.schema, item.name) or nil, use.is_new)
  end
  for _, node in ipairs(item.table.nodes) do
    found[node] = use.name and object_names.on_node(use.name, form, item.name, node.table) or node.table
  end
  return found
end

---Replaces each name that belongs to a sharded table.
---@param ctx moonshard.Context
---@param uses moonshard.NameUse[]
function node_names.replace(ctx, uses)
  for _, use in ipairs(uses) do
    if use.item.table.kind == "sharded" then
      local name_on, index = node_names.of(ctx, use), use.item.index
      ctx:replace(use.span, ctx:hole(function(_, place) return name_on[place[index]] end, { as = "name" }))
    end
  end
end

return node_names
