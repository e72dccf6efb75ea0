-- Routes and rewrites a point statement. Whatever is unusual or wrong is left to the general path.
-- Finding the node and splicing one name need no loop, so each compiles to a trace whoever calls it.
local canonical = require "moonshard.key.canonical"
local keys = require "moonshard.route.keys"
local render = require "moonshard.route.render"
local shape = require "moonshard.ffi.shape"
local splice = require "moonshard.ffi.splice"
local targets = require "moonshard.route.targets"

local point = {}

local state = shape.state

local function target_of(call, where, number)
  local column, value = where.column, where.value
  local key, type_name
  if number then
    key, type_name = keys.given(call.request.params[number], value, column, value.cast)
  else
    shape.ensure(call.request.text)
    key, type_name = keys.cell(call, state.slots[where.slot].first_cell + where.offset, value, column, value.cast)
  end
  local kind = type(key)
  if kind ~= "number" and kind ~= "string" and kind ~= "cdata" then return nil end
  ---@cast type_name string
  if where.stored and not canonical.fits(key, type_name, column.typmod) then return nil end
  return (where.strategy.attempt(key, type_name))
end

local function present(node)
  return node and not node.absent and node or nil
end

---@param call moonshard.Execution
---@param plan moonshard.Point
---@param exact? moonshard.Exact
---@return moonshard.DataNode? node nil when this call's keys do not give exactly one
function point.node(call, plan, exact)
  if plan.rows and not (exact and exact.one_row) then
    shape.ensure(call.request.text)
    if state.slots[plan.rows].count ~= 1 then return nil end
  end
  local logical, source, name = plan.table, nil, nil
  if plan.database then
    source = target_of(call, plan.database, exact and exact.database)
    if not source then return nil end
  end
  if plan.within then
    name = target_of(call, plan.within, exact and exact.within)
    if not name then return nil end
  end
  if source and name then return (present(logical.node_at[source][name])) end
  local found = source and logical.nodes_on[source] or logical.nodes_named[name]
  return not found[2] and present(found[1]) or nil
end

local function spliced(call, cut, node)
  shape.ensure(call.request.text)
  local slots, name = state.slots, node.quoted or render.table_name(node)
  if cut.alias ~= "" then name = name .. cut.alias end
  return (splice.replace(slots[cut.from_slot].stop + cut.from, slots[cut.to_slot].stop + cut.to, name))
end

local function rendered(call, plan, node)
  local place = { source = node.source }
  for _, found in ipairs(plan.tables) do
    if found.table.kind ~= "broadcast" then place[found.index] = found.table.nodes[node.index] end
  end
  targets.fill(place, plan.tables)
  return render.unit(plan.template, call, place).sql
end

---@param call moonshard.Execution
---@param plan moonshard.Plan with a point
---@param node moonshard.DataNode
---@return string sql
function point.sql(call, plan, node)
  local cut = plan.point.cut
  return cut and spliced(call, cut, node) or rendered(call, plan, node)
end

return point
