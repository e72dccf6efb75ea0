-- Collects a call's parameters, with their count in `n`.
local select = select

local NONE = setmetatable({ n = 0 }, {
  __newindex = function()
    error("the empty list of parameters is shared, and cannot be changed", 2)
  end,
})

---@param ... any
---@return table params
return function(...)
  local count = select("#", ...)
  -- A constructor that ends in `...` builds its table twice.
  if count > 4 then return { n = count, ... } end
  if count == 0 then return NONE end
  local a, b, c, d = ...
  if count <= 2 then return { a, b, n = count } end
  return { a, b, c, d, n = count }
end
