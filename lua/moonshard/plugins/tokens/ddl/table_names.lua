-- Writes the physical name wherever a DDL statement names a sharded table.
return {
  kind = "token_generator",
  name = "ddl_table_names",
  generate = function(ctx)
    for _, use in ipairs(ctx.facts.table_names) do
      if use.item.table.kind == "sharded" then ctx:replace(use.span, ctx:physical_name(use.item)) end
    end
  end,
}
