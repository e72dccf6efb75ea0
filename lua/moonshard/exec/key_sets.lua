-- The distinct keys in a Spool's rows, and the nodes of another table that can hold rows with those keys.
local canonical = require "moonshard.key.canonical"
local keys = require "moonshard.route.keys"
local null = require "moonshard.util.null"
local targets = require "moonshard.route.targets"

local key_sets = {}

---@class moonshard.KeySet
---@field count integer
---@field types string[] of its columns
---@field columns string[][] the keys' text, column by column. No key has a NULL, which would equal nothing.
---@field by_target? table<string, table<string, integer[]>> the keys' numbers, by data source and physical table

-- With more rows than this, sending the keys costs about as much as it can save.
local MAX_ROWS = 100000

local TYPE_NAMES = canonical.TYPE_NAMES
-- Stands for a data source or a physical table that the key does not tell.
local ANY = ""
local PLAIN, NONE = {}, {}

local function distinct(all, types)
  local set, seen, width = { count = 0, types = types, columns = {} }, {}, #all
  for j = 1, width do set.columns[j] = {} end
  for i = 1, #all[1] do
    local identity = all[1][i]
    for j = 2, width do
      identity = identity ~= null and all[j][i] ~= null and identity .. "\0" .. all[j][i] or null
    end
    if identity ~= null and not seen[identity] then
      seen[identity], set.count = true, set.count + 1
      for j = 1, width do set.columns[j][set.count] = all[j][i] end
    end
  end
  return set
end

local function read(rows, source)
  if rows.count > MAX_ROWS or rows.count >= (source.spool.key_limit or math.huge) then return nil end
  local all, types = {}, {}
  for j, position in ipairs(source.positions) do
    types[j] = rows.columns[position] and TYPE_NAMES[rows.columns[position].type]
    all[j] = types[j] and rows:values(position)
    if not all[j] then return nil end
  end
  return distinct(all, types)
end

---@param call moonshard.Execution
---@param source moonshard.KeySource
---@return moonshard.KeySet? keys nil until its Spool has run, and if they are too many or of another type
function key_sets.of(call, source)
  local rows = call.state[source.spool]
  if not rows then return nil end
  rows.key_sets = rows.key_sets or {}
  if rows.key_sets[source] == nil then rows.key_sets[source] = read(rows, source) or false end
  return rows.key_sets[source] or nil
end

local function no_target()
  return ANY
end

-- Gives a function from a key's number to the data source or the physical table that a strategy chooses for it.
local function locator(set, source, strategy)
  local name = strategy and not strategy.columns[2] and strategy.columns[1]
  local cell, column = source.cells[name], source.routes.keys[name]
  if not (cell and column.family and column.family == canonical.family(set.types[cell])) then return no_target end
  local texts = set.columns[cell]
  return function(i)
    local key, type_name = keys.given(texts[i], PLAIN, column)
    return key ~= nil and strategy.attempt(key, type_name) or ANY
  end
end

local function by_target(set, source)
  if set.by_target then return set.by_target end
  local logical, found = source.routes.table, {}
  local source_of, table_of = locator(set, source, logical.database), locator(set, source, logical.table)
  for i = 1, set.count do
    local data_source, name = source_of(i), table_of(i)
    found[data_source] = found[data_source] or {}
    local numbers = found[data_source][name] or {}
    found[data_source][name], numbers[#numbers + 1] = numbers, i
  end
  set.by_target = found
  return found
end

local function shares_of(set, source, node)
  local found, shares = by_target(set, source), {}
  for _, data_source in ipairs({ node.source, ANY }) do
    for _, name in ipairs({ node.table, ANY }) do shares[#shares + 1] = (found[data_source] or NONE)[name] end
  end
  return shares
end

---The keys that can match rows at a place, column by column.
---@param set moonshard.KeySet
---@param source moonshard.KeySource
---@param place moonshard.Place
---@return string[][]
function key_sets.at(set, source, place)
  local node = source.routes and place[source.routes.index]
  if not node then return set.columns end
  local shares, columns = shares_of(set, source, node), {}
  for j, texts in ipairs(set.columns) do
    local own = {}
    for _, numbers in ipairs(shares) do
      for _, i in ipairs(numbers) do own[#own + 1] = texts[i] end
    end
    columns[j] = own
  end
  return columns
end

local function can_match(call, scatter, place)
  for _, found in ipairs(scatter.deciding) do
    for _, source in ipairs(found.key_sources or NONE) do
      local set = key_sets.of(call, source)
      if set and not shares_of(set, source, place[found.index])[1] then return false end
    end
  end
  return true
end

---Like `targets.scattered`, without the places that the keys fetched so far rule out. One place always stays.
---@param call moonshard.Execution
---@param scatter moonshard.Scatter
---@return moonshard.Place[]
function key_sets.places(call, scatter)
  local places = targets.scattered(call, scatter)
  for i = #places, 1, -1 do
    if places[2] and not can_match(call, scatter, places[i]) then table.remove(places, i) end
  end
  return places
end

return key_sets
