-- Makes the sample on which a user's plugin is tried. Each list keeps one item for each kind of value that it has,
-- and the parser shows all of those:
--   id IN (1, 2, 'a', 3, NULL)  ->  id IN (1, 'a', NULL)
local Statement = require "moonshard.sql.statement"
local shape = require "moonshard.ffi.shape"

local sample = {}

local state = shape.state

-- The parser takes an integer beyond 32 bits for a decimal.
local function kind_of(cell)
  local is_wide = cell.kind == shape.INTEGER and (cell.value >= 2 ^ 31 or cell.value <= -2 ^ 31)
  return is_wide and shape.DECIMAL or cell.kind
end

-- The items that are the first to have some kind of cell in some column.
local function distinct_kinds(text, slot)
  local width, seen, items = math.max(slot.arity, 1), {}, {}
  for i = 0, slot.count - 1 do
    local is_new = false
    for j = 0, width - 1 do
      local mark = kind_of(state.cells[slot.first_cell + i * width + j]) * width + j
      is_new, seen[mark] = is_new or not seen[mark], true
    end
    local item = state.items[slot.first_item + i]
    if is_new then items[#items + 1] = text:sub(item.start + 1, item.stop) end
  end
  return table.concat(items, ", ")
end

---@class moonshard.Sample
---@field statement moonshard.Statement
---@field list_at table<integer, integer> for each token inside a list, that list's number

---@param statement moonshard.Statement
---@return moonshard.Sample? sample nil if the statement has no collapsed list
function sample.of(statement)
  local text, parts, lists = statement.text, { shape.OPEN_LISTS }, {}
  local copied, length = 0, #shape.OPEN_LISTS
  shape.ensure(text)
  for k, slot in ipairs(statement.slots) do
    if slot.kind == shape.LIST then
      local items, start = distinct_kinds(text, state.slots[k]), length + slot.start - copied
      parts[#parts + 1] = text:sub(copied + 1, slot.start) .. items
      copied, length = slot.stop, start + #items
      lists[#lists + 1] = { start = start, stop = length }
    end
  end
  if not lists[1] then return nil end
  local opened, list_at = assert(Statement.parse(table.concat(parts) .. text:sub(copied + 1))), {}
  for n, list in ipairs(lists) do
    local i = opened.token_at[list.start]
    while i <= opened.tokens.n and opened.tokens.start[i] < list.stop do
      list_at[i], i = n, i + 1
    end
  end
  return { statement = opened, list_at = list_at }
end

return sample
