-- Recognises points: statements whose keys name one node, and whose rewriting depends on that node alone.
--   SELECT name FROM customer WHERE id = $1  ->  SELECT name FROM customer_1 WHERE id = $1
local new_table = require "table.new"
local shape = require "moonshard.ffi.shape"

local point = {}

---Where a call holds one key.
---@class moonshard.PointKey
---@field strategy moonshard.Strategy
---@field column moonshard.KeyColumn
---@field value moonshard.Value
---@field slot integer
---@field offset integer of its cell within the slot
---@field stored? boolean it is being inserted, so the column must hold it unchanged
---@field attempt? function this and the rest are copies for route/quick.lua, on a key with no cast or sign
---@field type? string|false
---@field reader? table|false
---@field period? integer|false
---@field by_residue? table<integer, string>|false
---@field low? number the range of the column's integers
---@field high? number
---@field typmod? integer|false

---@class moonshard.Point
---@field table moonshard.Table
---@field database? moonshard.PointKey
---@field within? moonshard.PointKey for the table strategy
---@field by_residue? table<integer, moonshard.DataNode|false>|false
---@field is_plain? boolean its keys have no cast, sign or other use
---@field rows? integer the slot of an INSERT's rows, which must hold just one
---@field cut? moonshard.TableNameCut
---@field cuts? moonshard.TableNameCut[] two of them, for a join
---@field skips_checks? boolean the template has checks that only a statement on several nodes needs

---The one span to replace, as offsets from the ends of slots.
---@class moonshard.TableNameCut
---@field from_slot integer
---@field from integer
---@field to_slot integer
---@field to integer
---@field table? moonshard.Table whose name it is, in a join
---@field alias string written after the physical name

local PLAIN = {}
local LARGEST = { int2 = 2 ^ 15 - 1, int4 = 2 ^ 31 - 1, int8 = 2 ^ 53 }

-- Plans share equal keys, which so stay in the processor's cache however many shapes take turns.
local shared = setmetatable({}, { __mode = "v" })

local function key_at(strategy, column, value, slot, offset, stored)
  if not slot then return nil end
  local key = { strategy = strategy, column = column, value = value, slot = slot, offset = offset, stored = stored }
  if value.uses or value.cast or value.negated or (column.type and not column.family) then return key end
  -- All that reading a plain key needs, in one table. A key that is no integer takes no number.
  local largest = LARGEST[column.type or "int8"] or -1
  key.attempt, key.type, key.reader = strategy.attempt, column.type or false, column.reader or false
  key.period, key.by_residue = strategy.period or false, strategy.by_residue or false
  key.low, key.high, key.typmod = -largest, largest, stored and (column.typmod or -1) >= 0 and column.typmod
  local name = ("%p %s %s %s %d %d %s"):format(strategy, column.name, column.type, column.typmod, slot, offset, stored)
  key = shared[name] or key
  shared[name] = key
  return key
end

-- Where one repeating strategy alone decides, a key's remainder gives its node in one step.
local function nodes_by_residue(logical, strategy)
  if not logical.by_residue then
    local candidates = strategy == logical.table and logical.nodes_named or logical.nodes_on
    logical.by_residue = new_table(strategy.period, 0)
    for residue = 0, strategy.period - 1 do
      local found = candidates[strategy.by_residue[residue]]
      logical.by_residue[residue] = found and not found[2] and found[1] or false
    end
  end
  return logical.by_residue
end

-- `key_for` gives a strategy's key, or nil.
local function with_keys(logical, key_for)
  local found = { table = logical }
  for field, strategy in pairs { database = logical.database, within = logical.table } do
    found[field] = #strategy.columns == 1 and key_for(strategy) or nil
    if not found[field] then return nil end
  end
  local first, last = found.database or found.within, found.within or found.database
  found.is_plain = first and first.attempt ~= nil and last.attempt ~= nil
  found.by_residue = found.is_plain and first == last and first.period and nodes_by_residue(logical, first.strategy)
  return first and found
end

local function compared_keys(conditions)
  if not conditions.groups or not conditions.groups[1] or conditions.groups[2] then return nil end
  return with_keys(conditions.table, function(strategy)
    for _, test in ipairs(conditions.groups[1]) do
      if test.op == "equal" and test.key.name == strategy.columns[1] then
        return key_at(strategy, test.key, test.value, test.value.slot, 0)
      end
    end
  end)
end

local function is_same_key(a, b)
  if not a or not b then return a == b end
  return a.slot == b.slot and a.value.cast == b.value.cast and not a.value.negated == not b.value.negated
    and a.column.type == b.column.type and a.column.family == b.column.family
end

local function is_partner(a, b)
  return a.table.binding == b.table.binding and is_same_key(a.database, b.database) and is_same_key(a.within, b.within)
end

-- `kept` is a step that is known to leave its text as it is.
local function cut_at_name(steps, kept)
  if steps.renumbers or #steps < 3 or steps[1].as ~= "copy" or steps[2].as ~= "table" then return nil end
  local alias = steps[3].as == "text" and steps[3].text
  local rest = alias and 4 or 3
  local before, after = steps[1], steps[rest]
  if not after or after.as ~= "copy" then return nil end
  for i = rest + 1, #steps do
    if steps[i] ~= kept and (steps[i - 1] ~= kept or steps[i].as ~= "copy") then return nil end
  end
  return {
    from_slot = before.to_slot, from = before.to, to_slot = after.from_slot, to = after.from, alias = alias or "",
  }
end

-- The commonest join renames two tables and nothing else.
local function cuts_at_two_names(steps, tables)
  local second = steps[3] and steps[3].as == "text" and 5 or 4
  local head, tail = table.move(steps, 1, second - 1, 1, {}), table.move(steps, second - 1, #steps, 1, {})
  local cuts = { cut_at_name(head), (cut_at_name(tail)) }
  if not (cuts[1] and cuts[2]) then return nil end
  cuts[1].table, cuts[2].table = tables[head[2].index].table, tables[tail[2].index].table
  return cuts
end

-- A check such as that `date '2024-01-01'` is not `date 'today'` writes nothing, and one node does not need it.
local function without_checks(steps)
  local kept = { open = {}, renumbers = steps.renumbers }
  for _, step in ipairs(steps.open) do
    if not step.hole.checks_across_nodes then table.insert(kept.open, step) end
  end
  if #kept.open == #steps.open then return steps end
  for i, step in ipairs(steps) do
    local last, before = kept[#kept], steps[i - 1]
    if step.as == "copy" and last and last.as == "copy" and before.hole and before.hole.checks_across_nodes then
      kept[#kept] = { as = "copy", from_slot = last.from_slot, from = last.from, to_slot = step.to_slot, to = step.to }
    elseif not (step.hole and step.hole.checks_across_nodes) then
      kept[#kept + 1] = step
    end
  end
  return kept
end

---For a statement on one sharded table, or on bound tables that are all given the same keys.
---@param tables moonshard.Conditions[]
---@param whole moonshard.Template
---@return moonshard.Point?
function point.of(tables, whole)
  local steps = without_checks(whole)
  if steps.open[1] or steps.renumbers then return nil end
  local first
  for _, conditions in ipairs(tables) do
    if conditions.table.kind ~= "broadcast" then
      local found = compared_keys(conditions)
      if not found or (first and not is_partner(first, found)) then return nil end
      first = first or found
    end
  end
  if first then first.cut, first.skips_checks = cut_at_name(steps), steps ~= whole or nil end
  if first and not first.cut then first.cuts = cuts_at_two_names(steps, tables) end
  return first
end

local function inserted_key(insert, strategy)
  local name, rows = strategy.columns[1], insert.rows
  local column, cell = insert.target.keys[name], insert.cell_of[name]
  if not cell then return nil end
  local value = rows.slot and PLAIN or rows.items[1].values[cell]
  return value and key_at(strategy, column, value, rows.slot or value.slot, rows.slot and cell - 1 or 0, true)
end

---For an INSERT that gives all its keys. Only its calls with one row are points.
---@param insert moonshard.Insert
---@param whole moonshard.Template
---@return moonshard.Point?
function point.of_insert(insert, whole)
  local steps = without_checks(whole)
  local rows, split = insert.rows, steps.open[1]
  if not rows or insert.generated or (rows.items and rows.items[2]) or steps.renumbers then return nil end
  if steps.open[2] or (split and (split.hole.list ~= rows or split.by_cell)) then return nil end
  local found = with_keys(insert.target.table, function(strategy)
    return inserted_key(insert, strategy)
  end)
  if found then
    found.rows, found.cut, found.skips_checks = rows.slot, cut_at_name(steps, split), steps ~= whole or nil
  end
  return found
end

local function is_integer_key(key, slot)
  return key ~= nil and key.slot == slot and key.column.family == "integer"
end

---Whether the only parameters are integer keys. Such a key is compared right, or fails, whatever its column becomes.
---@param found moonshard.Point
---@param statement moonshard.Statement
---@return boolean
function point.binds_only_integers(found, statement)
  for k, slot in ipairs(statement.slots) do
    local is_key = is_integer_key(found.database, k) or is_integer_key(found.within, k)
    if (slot.param or slot.kind == shape.LIST) and not is_key then return false end
  end
  return not found.rows
end

local ALONE_BYTES = 1000

---What to cache of a point. Each table that stays on the heap slows every collection, and so every later call.
---@param plan moonshard.Plan
---@return moonshard.Plan? plan without what only the general path needs; nil if the point needs that too
function point.alone(plan)
  if not (plan.point and plan.point.cut) then return nil end
  local kept = {}
  for field, value in pairs(plan) do
    if field ~= "tables" and field ~= "template" and field ~= "insert" then kept[field] = value end
  end
  kept.is_point_alone, kept.bytes, kept.key = true, ALONE_BYTES, false
  return kept
end

return point
