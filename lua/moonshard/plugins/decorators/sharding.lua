-- Turns a statement on logical tables into one for each unit's physical tables.

---@param ctx moonshard.Context
local function decorate(ctx)
  ctx:use("table_names")
  ctx:use("row_types")
  ctx:use("in_split")
  ctx:use("array_split")
  ctx:use("transaction_time")
  ctx:use("constraint_names")
  local insert = ctx.facts.insert
  if insert and insert.target.table.kind ~= "single" then
    ctx:use("values_split")
    ctx:use("generated_keys")
  end
end

return { kind = "decorator", name = "sharding", decorate = decorate }
