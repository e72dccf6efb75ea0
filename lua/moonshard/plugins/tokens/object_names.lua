-- Three generators that give a sharded table, its indexes and its constraints their names on each node.
--   CREATE INDEX by_user ON t_order (user_id)  ->  CREATE INDEX by_user_t_order_0 ON t_order_0 (user_id)
--   ON CONFLICT ON CONSTRAINT t_order_pkey     ->  ON CONFLICT ON CONSTRAINT t_order_0_pkey

local function name_in_unit(name)
  local on, index = name.on, name.item.index
  return function(_, place) return on[place[index]] end
end

local function generator(plugin_name, kind)
  ---@param ctx moonshard.PluginContext
  local function generate(ctx)
    for _, name in ipairs(ctx:object_names(kind)) do
      if name.item.table.kind == "sharded" then
        local piece = kind == "table" and ctx:physical_name(name.item) or ctx:hole(name_in_unit(name), { as = "name" })
        ctx:replace(name.span, piece)
      end
    end
  end
  return { kind = "token_generator", name = plugin_name, generate = generate }
end

return {
  generator("ddl_table_names", "table"),
  generator("index_names", "index"),
  generator("constraint_names", "constraint"),
}
