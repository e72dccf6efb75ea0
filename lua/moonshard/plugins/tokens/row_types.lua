-- Writes a table's name that serves as a type as a physical table of the unit's data source.
--   SELECT NULL::t_order  ->  SELECT NULL::t_order_0 AS t_order
local plugin = require "moonshard.plugin"

---@param ctx moonshard.PluginContext
local function generate(ctx)
  for _, row_type in ipairs(ctx:row_types()) do
    local names = plugin.names(row_type.node.names)
    if ctx:encrypted_columns(names[#names - 1], names[#names]) then
      plugin.refuse("the row type of %s has its stored columns in place of the encrypted ones", row_type.table.name)
    end
    for _, output in ipairs(row_type.table.kind == "sharded" and row_type.outputs or {}) do ctx:keep_name(output) end
    ctx:replace(row_type.span, row_type.physical)
  end
end

return { kind = "token_generator", name = "row_types", generate = generate }
