-- Leaves each unit only its own rows of an INSERT.
--   VALUES (1, 'a'), (2, 'b')  ->  VALUES (2, 'b') on ds_0, and VALUES (1, 'a') on ds_1

local function own_rows(_, place)
  return place.rows
end

---@param ctx moonshard.PluginContext
local function generate(ctx)
  local insert = ctx:insert()
  if insert and insert.rows then ctx:keep_items(insert.rows, own_rows) end
end

return { kind = "token_generator", name = "values_split", generate = generate }
