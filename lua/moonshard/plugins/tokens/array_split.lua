-- Leaves each unit only its own elements of `key = ANY ($1)` and `key = ANY ('{...}')`.
--   user_id = ANY ('{1,2,3}')  ->  user_id = ANY ('{2}') on ds_0, and user_id = ANY ('{1,3}') on ds_1

local function own_elements(keys)
  return function(call, place)
    local share = keys.share(call, place)
    if not share then return nil end
    local elements, own = keys.elements(call), {}
    for n, i in ipairs(share) do
      own[n] = elements[i + 1]
    end
    return own
  end
end

---@param ctx moonshard.PluginContext
local function generate(ctx)
  for _, keys in ipairs(ctx:key_lists()) do
    local list = keys.list
    if list.array then
      local options = { as = list.bound and "parameter" or "literal", otherwise = { list.span } }
      ctx:replace(list.span, ctx:hole(own_elements(keys), options))
    end
  end
end

return { kind = "parameter_rewriter", name = "array_split", generate = generate }
