-- The shortest way from a text to its unit, for a point statement with plain keys that has been seen before.
-- Everything else gives nil at once. LuaJIT compiles a function for good only if all its branches are short.
local canonical = require "moonshard.key.canonical"
local ffi = require "ffi"
local shape = require "moonshard.ffi.shape"
local splice = require "moonshard.ffi.splice"

local quick = {}

local type, tonumber = type, tonumber
local state, int64 = shape.state, ffi.typeof("int64_t")
local read_int8 = canonical.reader("int8").integer
local INTEGER, STRING = shape.INTEGER, shape.STRING
-- Up to here a float holds every integer.
local MAX_SAFE, INT4 = 2 ^ 53, 2 ^ 31

local function target_of(where, given)
  local kind, type_name, key = type(given), where.type, nil
  if kind == "number" then
    if given % 1 ~= 0 or given < where.low or given > where.high then return nil end
    if where.period and given >= 0 then return where.by_residue[given % where.period] end
    key, type_name = given + 0, type_name or (given < INT4 and given >= -INT4 and "int4" or "int8")
  elseif kind == "string" then
    type_name = type_name or canonical.guess(given, where.column.strategy)
    key = (where.reader or canonical.reader(type_name)).text(given)
  elseif kind == "cdata" and (type_name or "int8") == "int8" and ffi.istype(int64, given) then
    type_name = type_name or canonical.guess(given)
    key = read_int8(given)
  end
  if not key or (where.typmod and not canonical.fits(key, type_name, where.typmod)) then return nil end
  return (where.attempt(key, type_name))
end

local function literal_at(where)
  local index = state.slots[where.slot].first_cell + where.offset
  local cell = state.cells[index]
  if cell.kind == INTEGER then
    local number = tonumber(cell.value)
    return number < MAX_SAFE and number > -MAX_SAFE and number or cell.value
  end
  return cell.kind == STRING and select(2, shape.cell(index)) or nil
end

-- The one node that has the data source and the physical table which a point's strategies chose.
local function node_at(point, source, name)
  local logical = point.table
  if source and name then return logical.node_at[source][name] end
  local found = (not point.within and logical.nodes_on[source]) or (not point.database and logical.nodes_named[name])
  return found and not found[2] and found[1] or nil
end
quick.node_at = node_at

local function node_of(point, first, second)
  local only, given = point.by_residue and (point.database or point.within), first or second
  if only and type(given) == "number" and given % 1 == 0 and given >= 0 and given <= only.high then
    return point.by_residue[given % only.period]
  end
  local source = point.database and target_of(point.database, first)
  local name = point.within and target_of(point.within, second)
  return (node_at(point, source, name))
end

local function with_parameters(store, text, params)
  local known = store.by_text.young[text]
  local point = known and known.quick
  if not point or known.params ~= #params then return nil end
  local node = node_of(point, params[known.database], params[known.within])
  local sql = node and known.sql[node]
  if not (node and sql) or node.absent then return nil end
  return node, sql, known.plan
end

local function write_name(cut, from, node)
  local name = cut.table.nodes[node.index].quoted
  splice.copy(from, state.slots[cut.from_slot].stop + cut.from)
  splice.text(cut.alias == "" and name or name .. cut.alias)
  return state.slots[cut.to_slot].stop + cut.to
end

local function joined(cuts, text, node)
  if not (cuts[1].table.nodes[node.index].quoted and cuts[2].table.nodes[node.index].quoted) then return nil end
  splice.begin(false)
  splice.copy(write_name(cuts[2], write_name(cuts[1], 0, node), node), #text)
  return (splice.finish())
end

local function with_literals(store, text)
  local recent = store.by_shape.recent
  if not recent or not shape.try_scan(text) or state.max_param > 0 then return nil end
  local plan = recent[state.key_hash]
  local is_found = plan and shape.has_key(plan.key)
  if not is_found then
    plan = recent[state.key_hash + 1]
    is_found = plan and shape.has_key(plan.key)
  end
  local point = is_found and plan.point
  local cut, slots = point and point.is_plain and (point.cut or point.cuts), state.slots
  if not cut or (point.rows and slots[point.rows].count ~= 1) then return nil end
  local node = node_of(point, point.database and literal_at(point.database), point.within and literal_at(point.within))
  local name = node and node.quoted
  if not (node and name) or node.absent then return nil end
  -- An algorithm may have planned another statement.
  shape.ensure(text)
  slots = state.slots
  if point.cuts then
    local sql = joined(cut, text, node)
    return sql and node, sql, sql and plan
  end
  if cut.alias ~= "" then name = name .. cut.alias end
  return node, splice.replace(slots[cut.from_slot].stop + cut.from, slots[cut.to_slot].stop + cut.to, name), plan
end

---@param store moonshard.PlanCache
---@param text string
---@param params any[]
---@return moonshard.DataNode? node
---@return string? sql
---@return moonshard.Plan? plan
function quick.find(store, text, params)
  local node, sql, plan = (#params == 0 and with_literals or with_parameters)(store, text, params)
  return node, sql, plan
end

return quick
