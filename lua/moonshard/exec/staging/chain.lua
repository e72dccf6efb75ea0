-- Takes apart the operators of an INSERT ... VALUES, which are wrapped one around another (plan/dml/write.lua).
-- A staged INSERT runs those that prepare the rows for each batch, and those that check them at the end.
local clone = require "table.clone"

---@class moonshard.WriteChain
---@field [integer] any the wrapping operators, outermost first
---@field write any the operator that writes
local Chain = {}
Chain.__index = Chain

local PREPARES = { evaluate = true, lookup = true, on_conflict = true }

---@param operator any
---@return moonshard.WriteChain
function Chain.of(operator)
  local chain = setmetatable({}, Chain)
  while not operator.extra_columns do chain[#chain + 1], operator = operator, operator.inputs[1] end
  chain.write = operator
  return chain
end

---@param kind string
---@return any operator
function Chain:find(kind)
  for _, operator in ipairs(self) do
    if operator.kind == kind then return operator end
  end
end

-- Copies, since a cached plan is never written to.
local function relinked(chain, is_wanted)
  local list = {}
  for i = #chain, 1, -1 do
    if is_wanted(chain[i].kind) then
      local operator = clone(chain[i])
      -- With these, a check would send the write again in another way.
      operator.inputs, operator.reroutes, operator.plain_insert = { list[1] or chain.write }, nil, nil
      table.insert(list, 1, operator)
    end
  end
  return list
end

---@return moonshard.Operator[] operators outermost first, linked only to one another and to the write
function Chain:before_write()
  return relinked(self, function(kind) return PREPARES[kind] end)
end

---Stored Keys is not among them, since it needs all the rows at once.
---@return moonshard.Operator[] operators as above
function Chain:after_write()
  return relinked(self, function(kind) return not PREPARES[kind] and kind ~= "stored_keys" end)
end

return Chain
