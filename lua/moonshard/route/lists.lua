-- Finds where each item of a list can match, and so each node's share of the list.
-- For `WHERE id IN (1, 2, 3)`, customer_0 gets `IN (2)` and customer_1 gets `IN (1, 3)`.
local keys = require "moonshard.route.keys"
local new_table = require "table.new"
local null = require "moonshard.util.null"
local shape = require "moonshard.ffi.shape"

local lists = {}

-- Stands for "whichever" when the list says nothing of the source or of the table.
local ANY = "\0"
lists.ANY = ANY

-- Up to here a float holds every integer.
local MAX_SAFE = 2 ^ 53
local INTEGER, INT4_MAX, INT8_MAX = shape.INTEGER, 2147483647LL, 9223372036854775807LL

---Items by source, then by physical table. Items that can match no row are in no bucket.
---@alias moonshard.ItemBuckets table<string, table<string, integer[]>>

local function covers(strategy, test)
  if not strategy or not strategy.columns[1] then return false end
  for _, name in ipairs(strategy.columns) do
    if not test.cells[name] then return false end
  end
  return true
end

local function target_of_several(call, found, test, strategy, i)
  local row, types = {}, {}
  for j, name in ipairs(strategy.columns) do
    row[j], types[j] = keys.item(call, test.list, i, test.cells[name], found.keys[name])
    if row[j] == nil or type(row[j]) == "table" then return nil end
    if type(row[j]) == "userdata" then return false end
  end
  return strategy.exact(row, types) or false
end

-- Gives the target, false for none, or nil if that is not certain.
local function target_of(call, found, test, strategy, i)
  if strategy.columns[2] then return target_of_several(call, found, test, strategy, i) end
  local name = strategy.columns[1]
  local key, type_name = keys.item(call, test.list, i, test.cells[name], found.keys[name])
  if key == nil or type(key) == "table" then return nil end
  return type(key) ~= "userdata" and strategy.exact(key, type_name) or false
end

local function plain_integer_column(found, test, strategy)
  local column = strategy.period and found.keys[strategy.columns[1]]
  return column and test.list.slot and not test.list.cast and (column.type or "int8"):find("^int[48]$")
end

-- The commonest long list: plain integers, for one strategy that repeats. Gives nil for any other.
local function sort_integers(call, found, test, strategy)
  local name, slot = strategy.columns[1], shape.state.slots[test.list.slot]
  local cells, step = shape.state.cells + keys.cell_index(call, test.list, 0, test.cells[name]), math.max(slot.arity, 1)
  local period, by_residue, by_target = strategy.period, strategy.by_residue, {}
  local largest = found.keys[name].type == "int4" and INT4_MAX or INT8_MAX
  -- Growing a bucket costs more than filling it, so each starts a little above an even share.
  local room = math.ceil(slot.count * 1.25 / period)
  for i = 0, slot.count - 1 do
    local cell = cells[i * step]
    if cell.kind ~= INTEGER or cell.value < 0 or cell.value > largest then return nil end
    local number = tonumber(cell.value)
    local target = by_residue[number < MAX_SAFE and number % period or tonumber(cell.value % period)]
    if not target then return nil end
    local bucket = by_target[target]
    if not bucket then
      bucket = new_table(room, 1)
      bucket.size = 0
      by_target[target] = bucket
    end
    bucket.size = bucket.size + 1
    bucket[bucket.size] = i
  end
  if strategy == found.table.table then return { [ANY] = by_target } end
  for source, bucket in pairs(by_target) do by_target[source] = { [ANY] = bucket } end
  return by_target
end

local function sort_items(call, found, test)
  local logical, count = found.table, keys.count(call, test.list)
  local database = covers(logical.database, test) and logical.database
  local within = covers(logical.table, test) and logical.table
  if not count or not (database or within) then return false end
  local only = not (database and within) and (database or within)
  local sorted = only and plain_integer_column(found, test, only) and sort_integers(call, found, test, only)
  if sorted then return sorted end
  local buckets = {}
  for i = 0, count - 1 do
    ---@type string|false|nil, string|false|nil
    local source, name = ANY, ANY
    if database then source = target_of(call, found, test, database, i) end
    if within then name = target_of(call, found, test, within, i) end
    if source == nil or name == nil then return false end
    if source and name then
      local of_source = buckets[source] or {}
      local bucket = of_source[name] or {}
      buckets[source], of_source[name], bucket[#bucket + 1] = of_source, bucket, i
    end
  end
  return buckets
end

---@param call moonshard.Execution
---@param found moonshard.Conditions
---@param test moonshard.Test
---@return moonshard.ItemBuckets|false buckets false when some item could match anywhere
function lists.buckets(call, found, test)
  if call.state[test] == nil then call.state[test] = sort_items(call, found, test) end
  return call.state[test]
end

---@param buckets moonshard.ItemBuckets
---@param node moonshard.DataNode
---@return integer[]?
function lists.bucket_of(buckets, node)
  local of_source = buckets[node.source] or buckets[ANY]
  return of_source and (of_source[node.table] or of_source[ANY])
end

-- ARRAY[1, '2'] is an integer array, but ARRAY['2'] is text.
local function keeps_type(call, list)
  if not list.constructor or list.cast then return true end
  local first
  for i = 0, keys.count(call, list) - 1 do
    local value = list.items and list.items[i + 1].values[1]
    local index = list.slot and keys.cell_index(call, list, i, 1)
      or value.slot and shape.state.slots[value.slot].first_cell
    local kind = index and shape.state.cells[index].kind or shape.NULL
    if kind ~= shape.NULL and kind ~= (first or kind) then return false end
    first = kind ~= shape.NULL and kind or first
  end
  return true
end

-- A parameter that is also used elsewhere may get its type from this list, so it stays in every share.
local function with_repeated(list, bucket)
  local wanted, share = {}, {}
  for _, i in ipairs(bucket) do
    wanted[i] = true
  end
  for i, item in ipairs(list.items) do
    if wanted[i - 1] or item.repeats then share[#share + 1] = i - 1 end
  end
  return share
end

---The items that can match a row of the node. If none can, it gives one that cannot, since `IN ()` is a syntax error.
---@param call moonshard.Execution
---@param found moonshard.Conditions
---@param test moonshard.Test
---@param node moonshard.DataNode
---@return integer[]? items nil when the list must stay whole
function lists.share(call, found, test, node)
  local list, buckets = assert(test.list), lists.buckets(call, found, test)
  if not buckets or not next(buckets) or (list.array and list.array.uses) then return nil end
  if list.constructor and call.state[list] == nil then call.state[list] = keeps_type(call, list) end
  if list.constructor and not call.state[list] then return nil end
  local share = lists.bucket_of(buckets, node)
  if not share then
    local i = 0
    while rawequal(keys.item(call, list, i, select(2, next(test.cells)), found.keys[next(test.cells)]), null) do
      i = i + 1
    end
    share = { i }
  end
  if list.items then share = with_repeated(list, share) end
  return #share < keys.count(call, list) and share or nil
end

return lists
