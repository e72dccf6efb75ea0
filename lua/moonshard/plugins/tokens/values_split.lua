-- Leaves each unit only its own rows of an INSERT.

local function own_rows(_, place)
  return place.rows
end

---@param ctx moonshard.Context
local function generate(ctx)
  local rows = ctx.facts.insert.rows
  if rows then ctx:edit(rows).keep = own_rows end
end

return { kind = "token_generator", name = "values_split", generate = generate }
