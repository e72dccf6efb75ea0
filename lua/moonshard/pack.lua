-- Collects a call's parameters, with their count in `n`.
local select = select

---@param ... any
---@return table params
return function(...)
  local count = select("#", ...)
  -- A constructor that ends in `...` builds its table twice.
  if count > 4 then return { n = count, ... } end
  if count == 0 then return { n = 0 } end
  local a, b, c, d = ...
  if count <= 2 then return { a, b, n = count } end
  return { a, b, c, d, n = count }
end
