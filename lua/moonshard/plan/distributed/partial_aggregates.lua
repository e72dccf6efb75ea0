-- Cuts one aggregate into partial aggregates for the shards, and the expression that combines them.
local inputs = require "moonshard.plan.distributed.inputs"
local tree = require "moonshard.sql.tree"
local word_set = require("moonshard.util.collections").word_set

local partial_aggregates = {}

local HAS_PARTIALS = word_set "count sum avg min max bool_and bool_or every bit_and bit_or bit_xor"

---@param call moonshard.Node
---@return string? name if the aggregate can be computed from partial ones
function partial_aggregates.name_of(call)
  local name, arguments = tree.builtin_name(call.funcname), call.args or {}
  if not HAS_PARTIALS[name] or not call.routine.builtin or call.agg_order then return nil end
  if #arguments ~= (call.agg_star and name == "count" and 0 or 1) then return nil end
  if (call.agg_distinct or name ~= "count") and not inputs.can_carry(arguments[1]) then return nil end
  -- In avg(random()), the partial sum and the partial count would each call the function.
  if name == "avg" and tree.find(call, tree.is_volatile) then return nil end
  return name
end

local function filter_of(statement, call)
  if not call.agg_filter then return "" end
  return " FILTER (WHERE ", statement:span(call.agg_filter), ")"
end

---@param statement moonshard.Statement
---@param call moonshard.Node one that has partials, and no DISTINCT
---@param select fun(...: moonshard.Piece): string, integer adds a column to the shards' query; gives its name and place
---@param type_holes table<integer, moonshard.Hole> by place: gets the holes that must be filled with a column's type
---@return moonshard.Piece[] combination
function partial_aggregates.split(statement, call, select, type_holes)
  local name = tree.builtin_name(call.funcname)
  if name == "avg" then
    local argument = statement:span(call.args[1])
    -- avg adds up reals as double precision, and sum does not. `* 1` makes that cast, and changes no other type.
    local sum = select("sum((", argument, ") * 1)", filter_of(statement, call))
    local count = select("count(", argument, ")", filter_of(statement, call))
    return { "(sum(" .. sum .. ") / sum(" .. count .. "))" }
  end
  local partial, position = select(statement:span(call))
  if name == "count" then return { "CAST(coalesce(sum(" .. partial .. "), 0) AS bigint)" } end
  if name ~= "sum" then return { name .. "(" .. partial .. ")" } end
  -- A sum of bigint sums is a numeric, so the total is cast back to the type that the partial sums turn out to have.
  type_holes[position] = { as = "sql", placeholder = { "<type>" } }
  return { "CAST(sum(" .. partial .. ") AS ", type_holes[position], ")" }
end

return partial_aggregates
