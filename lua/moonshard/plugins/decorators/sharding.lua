-- Turns a statement on logical tables into one for each unit's physical tables.

local FOR_QUERIES = {
  "table_names", "row_types", "in_split", "array_split", "transaction_time", "constraint_names", "values_split",
  "generated_keys",
}
local FOR_DEFINITIONS = { "ddl_table_names", "index_names", "constraint_names", "object_lists" }

local function using(generators)
  ---@param ctx moonshard.PluginContext
  return function(ctx)
    for _, name in ipairs(generators) do ctx:use(name) end
  end
end

return {
  kind = "decorator",
  name = "sharding",
  decorate = using(FOR_QUERIES),
  decorate_definition = using(FOR_DEFINITIONS),
}
