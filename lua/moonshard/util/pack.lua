-- Collects a call's parameters as a list without holes: nil becomes NULL.
local null = require "moonshard.util.null"

local select, type = select, type

local NONE = setmetatable({}, {
  __newindex = function()
    error("the empty list of parameters is shared, and cannot be changed", 2)
  end,
})

local function or_null(value)
  if type(value) == "nil" then return null end
  return value
end

local function filled(list, count)
  for i = 1, count do list[i] = or_null(list[i]) end
  return list
end

---@param ... any
---@return any[] params
return function(...)
  local count = select("#", ...)
  if count == 0 then return NONE end
  -- A constructor that ends in `...` builds its table twice.
  if count > 3 then return (filled({ ... }, count)) end
  local a, b, c = ...
  if count == 1 then return { (or_null(a)) } end
  if count == 2 then return { or_null(a), (or_null(b)) } end
  return { or_null(a), or_null(b), (or_null(c)) }
end
