-- Leaves each unit only its own items of `key IN (...)` and `key = ANY (ARRAY[...])`.
--   user_id IN (1, 2, 3)  ->  user_id IN (2) on ds_0, and user_id IN (1, 3) on ds_1

---@param ctx moonshard.PluginContext
local function generate(ctx)
  for _, keys in ipairs(ctx:key_lists()) do
    if not keys.list.array then ctx:keep_items(keys.list, keys.share) end
  end
end

return { kind = "token_generator", name = "in_split", generate = generate }
