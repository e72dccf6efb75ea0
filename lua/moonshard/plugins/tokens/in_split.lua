-- Leaves each unit only its own items of `key IN (...)` and `key = ANY (ARRAY[...])`.

---@param ctx moonshard.Context
local function generate(ctx)
  for _, keyed in ipairs(ctx.facts.lists) do
    if not keyed.list.array then ctx:edit(keyed.list).keep = keyed.share end
  end
end

return { kind = "token_generator", name = "in_split", generate = generate }
