-- Recognises the hottest statement: one sharded table, every key given by `=`, and only its name to rewrite.
local shape = require "moonshard.ffi.shape"

local point = {}

---@class moonshard.Point
---@field table moonshard.Table
---@field database? moonshard.Test
---@field within? moonshard.Test the test for the table strategy
---@field before moonshard.Step the text up to the table's name
---@field after? moonshard.Step the text after it
---@field alias string written after the physical name

local function equality_for(strategy, group)
  if #strategy.columns ~= 1 then return nil end
  for _, test in ipairs(group) do
    if test.op == "equal" and test.key.name == strategy.columns[1] then return test end
  end
end

local function cut_at_name(found, steps)
  local next_step = 3
  if steps.renumbers or #steps < 2 or steps[1].as ~= "copy" or steps[2].as ~= "table" then return nil end
  found.before, found.alias = steps[1], ""
  if steps[3] and steps[3].as == "text" then
    found.alias, next_step = steps[3].text, 4
  end
  found.after = steps[next_step]
  local ends = not steps[next_step + 1] and (not found.after or found.after.as == "copy")
  return ends and found or nil
end

---@param tables moonshard.Conditions[]
---@param steps moonshard.Template
---@return moonshard.Point?
function point.of(tables, steps)
  local sharded
  for _, found in ipairs(tables) do
    if found.table.kind ~= "broadcast" then
      if sharded then return nil end
      sharded = found
    end
  end
  if not sharded or not sharded.groups or sharded.groups[2] then return nil end
  local logical, group = sharded.table, sharded.groups[1]
  local found = { table = logical }
  found.database = logical.database and equality_for(logical.database, group)
  found.within = logical.table and equality_for(logical.table, group)
  if (logical.database and not found.database) or (logical.table and not found.within) then return nil end
  return cut_at_name(found, steps)
end

local function parameter_of(test)
  local slot = test and test.value.slot and shape.state.slots[test.value.slot]
  return slot and slot.kind == shape.PARAM and select(2, shape.cell(slot.first_cell))
end

---Fixes a point to the text scanned last, so that its later calls need no scan.
---@param found moonshard.Point
---@param text string
---@return { database: integer?, within: integer?, head: string, tail: string }? settled nil for literal keys
function point.settle(found, text)
  local settled = { database = parameter_of(found.database), within = parameter_of(found.within) }
  if (found.database and not settled.database) or (found.within and not settled.within) then return nil end
  local slots, before, after = shape.state.slots, found.before, found.after
  local tail = after and text:sub(slots[after.from_slot].stop + after.from + 1) or ""
  settled.head, settled.tail = text:sub(1, slots[before.to_slot].stop + before.to), found.alias .. tail
  -- Only the splicer knows when two pieces need a space between them.
  return settled.head:find("[%s.(,]$") and settled.tail:find("^[%s,);]") and settled or nil
end

return point
