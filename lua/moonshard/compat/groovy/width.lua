-- Proves that an expression gives the same result whether its variable is an Integer or a Long of equal value.
local width = {}

local LIMIT = 2 ^ 31
local FIXED = -1 -- the class of the value does not depend on the variable's

local function set(words)
  local members = {}
  for word in words:gmatch("[^,]+") do members[word] = true end
  return members
end

local ERASES = set("/,==,!=,<,<=,>,>=,&&,||,!,as Integer,as Long,as String,intValue,longValue,toInteger,toLong,"
  .. "cast to Integer,cast to Long,cast to String,toString,String.valueOf,String.format")
local REDUCES = set("%,mod,Math.floorMod")
local KEEPS = set("intdiv,Math.floorDiv")
local ABSOLUTE = set("abs,Math.abs")

local function constant(node)
  return node and node.kind == "literal" and type(node.value) == "number" and node.value >= 0 and node.value or nil
end

-- FIXED, or a bound on the magnitude of a value that differs only in class, or nil if the value may differ.
local function bound(node)
  if node.kind == "name" then return LIMIT end
  local first, largest = FIXED, FIXED
  for i, operand in ipairs(node) do
    local limit = bound(operand)
    if not limit then return nil end
    first, largest = i == 1 and limit or first, math.max(largest, limit)
  end
  local name, by = node.name, constant(node[2])
  if largest == FIXED or node.kind == "template" or ERASES[name] then return FIXED end
  if node.kind == "choice" then return LIMIT end
  if ABSOLUTE[name] and first < LIMIT then return first end
  if not by then return nil end
  if REDUCES[name] or name == "&" then return math.min(by, LIMIT) end
  if KEEPS[name] or name == ">>" and by < 32 then return first end
  local grown = (name == "+" or name == "-") and first + by or name == "*" and first * by
  return grown and grown < LIMIT and grown or nil
end

---@param node moonshard.GroovyNode
---@return boolean
function width.is_irrelevant(node)
  return bound(node) ~= nil
end

return width
