-- Leaves each unit only its own elements of `key = ANY ($1)` and `key = ANY ('{...}')`.

local function own_elements(keyed)
  return function(call, place)
    local share = keyed.share(call, place)
    if not share then return nil end
    local elements, own = keyed.elements(call), {}
    for n, i in ipairs(share) do
      own[n] = elements[i + 1]
    end
    return own
  end
end

---@param ctx moonshard.Context
local function generate(ctx)
  for _, keyed in ipairs(ctx.facts.lists) do
    local list = keyed.list
    if list.array then
      local options = { as = list.bound and "parameter" or "literal", otherwise = { list.span } }
      ctx:replace(list.span, ctx:hole(own_elements(keyed), options))
    end
  end
end

return { kind = "parameter_rewriter", name = "array_split", generate = generate }
