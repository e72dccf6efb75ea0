-- Routes and rewrites a point statement without building anything but its unit.
local keys = require "moonshard.route.keys"
local render = require "moonshard.route.render"
local shape = require "moonshard.ffi.shape"
local splice = require "moonshard.ffi.splice"

local point = {}

local state = shape.state

local function target_of(call, strategy, test, number)
  local key, type_name
  if number then
    key, type_name = keys.given(call.params[number], test.value, test.key, test.value.cast)
  else
    key, type_name = keys.read(call, test.value, test.key)
  end
  local kind = type(key)
  if kind == "number" or kind == "string" or kind == "cdata" then return (strategy.exact(key, type_name)) end
end

local function node_of(call, plan, settled)
  local logical, source, name = plan.table, nil, nil
  if plan.database then
    source = target_of(call, logical.database, plan.database, settled and settled.database)
    if not source then return nil end
  end
  if plan.within then
    name = target_of(call, logical.table, plan.within, settled and settled.within)
    if not name then return nil end
  end
  if source and name then return logical.node_at[source][name] end
  local found = source and logical.nodes_on[source] or logical.nodes_named[name]
  return not found[2] and found[1] or nil
end

---@param call moonshard.Call
---@param plan moonshard.Point
---@return moonshard.Unit? unit nil when this call's keys do not give exactly one node
function point.unit(call, plan)
  local settled = call.exact and call.exact.point
  local node = node_of(call, plan, settled)
  if not node then return nil end
  local name = node.quoted or render.table_name(node)
  local sql
  if settled then
    sql = settled.head .. name .. settled.tail
  else
    shape.ensure(call.text)
    local slots, before, after = state.slots, plan.before, plan.after
    local stop = after and slots[after.from_slot].stop + after.from or #call.text
    sql = splice.replace(slots[before.to_slot].stop + before.to, stop, plan.alias == "" and name or name .. plan.alias)
  end
  return { source = node.source, sql = sql, params = call.params }
end

return point
