-- Keeps those of a table's implied predicates that test its sharding columns, as plain data for the router.
-- `user_id = 1 AND (order_id = 2 OR order_id = 3) AND paid` gives two groups: (1, 2) and (1, 3).
local canonical = require "moonshard.key.canonical"
local columns = require "moonshard.sql.columns"
local implied_predicates = require "moonshard.plan.analysis.implied_predicates"
local placement = require "moonshard.topology.placement"

local conditions = {}

---A sharding column. With no catalog it has no type, and each value's own form decides.
---@class moonshard.KeyColumn
---@field name string
---@field strategy? moonshard.Strategy one that reads it alone
---@field type? string
---@field typmod? integer
---@field family? string
---@field reader? table

---@class moonshard.Test
---@field op "equal"|"above"|"below"|"list"
---@field key? moonshard.KeyColumn
---@field value? moonshard.Value
---@field strict? boolean
---@field list? moonshard.List
---@field cells? table<string, integer> of a list: the cell that each key column is compared with
---@field direct? boolean the list is compared with this table's own columns

---@class moonshard.Conditions
---@field table moonshard.Table
---@field index integer the table's place in the statement
---@field keys table<string, moonshard.KeyColumn>
---@field groups? moonshard.Test[][] a row must pass all tests of one group; nil when any row may be needed
---@field lists moonshard.Test[] the list tests that can be split
---@field key_sources? moonshard.KeySource[] fetched rows whose keys choose among the nodes

-- Multiplying out more ORs than this costs more than the nodes that it could save.
local MAX_PRODUCT = 256

-- Text is ordered by its collation, which no algorithm knows.
local ORDERED = { any = true, integer = true, numeric = true, date = true, timestamp = true, timestamptz = true }

local function reading(strategy, name)
  return strategy and strategy.columns[1] == name and not strategy.columns[2] and strategy or nil
end

---@param item moonshard.Item a table
---@return table<string, moonshard.KeyColumn>
function conditions.keys(item)
  local keys, logical = {}, assert(item.table)
  for _, name in ipairs(placement.of(logical).columns) do
    local definition = item.relation and item.relation.column_named[name]
    local key = { name = name, strategy = reading(logical.table, name) or reading(logical.database, name) }
    if definition then
      key.type, key.typmod, key.type_sql = (item.placed_as or definition).type, definition.typmod, definition.type_sql
      if definition.enum then key.type = "text" end -- placed by its label
      key.family = definition.deterministic ~= false and canonical.family(key.type) or nil
      -- A parent is looked up by the value itself, which cannot be had back from a citext key.
      if key.family == "citext" and logical.parent_link and logical.parent_link.looked_up then key.family = nil end
      key.reader = key.family and canonical.reader(key.type)
    end
    keys[name] = key
  end
  return keys
end

local Narrowing = {}
Narrowing.__index = Narrowing

function Narrowing:list_test(predicate)
  local test = { op = "list", list = predicate.list, cells = {}, direct = true }
  for _, key in ipairs(self.usable) do
    for j, column in ipairs(predicate.columns) do
      local is_key = implied_predicates.equate(self.item.implied, column or nil, self.columns[key])
      if is_key and not test.cells[key.name] then
        test.cells[key.name], test.direct = j, test.direct and column == self.columns[key]
      end
    end
  end
  if not next(test.cells) then return nil end
  if test.direct then table.insert(self.lists, test) end
  return { { test } }
end

function Narrowing:value_test(predicate)
  local group = {}
  for _, key in ipairs(self.usable) do
    local applies = predicate.op == "equal" or ORDERED[columns.family(self.columns[key])]
    if applies and implied_predicates.equate(self.item.implied, predicate.column, self.columns[key]) then
      group[#group + 1] = { op = predicate.op, key = key, value = predicate.value, strict = predicate.strict }
    end
  end
  return group[1] and { group }
end

local function product(left, right)
  if not left or not right then return left or right end
  if #left > 1 and #right > 1 and #left * #right > MAX_PRODUCT then return left end
  local groups = {}
  for _, a in ipairs(left) do
    for _, b in ipairs(right) do
      local group = right[2] and table.move(a, 1, #a, 1, {}) or a
      groups[#groups + 1] = table.move(b, 1, #b, #group + 1, group)
    end
  end
  return groups
end

function Narrowing:all_of(list)
  local groups
  for _, predicate in ipairs(list) do
    groups = product(groups, self:groups(predicate))
  end
  return groups
end

function Narrowing:groups(predicate)
  if predicate.op == "same" then return nil end
  if predicate.op == "and" then return self:all_of(predicate) end
  if predicate.op == "list" then return self:list_test(predicate) end
  if predicate.op ~= "or" then return self:value_test(predicate) end
  local any = {}
  for _, part in ipairs(predicate) do
    local groups = self:groups(part)
    if not groups then return nil end
    table.move(groups, 1, #groups, #any + 1, any)
  end
  return any
end

---@param item moonshard.Item a table whose implied predicates are found
---@return moonshard.Conditions
function conditions.of(item)
  local found = { table = item.table, index = item.index, keys = conditions.keys(item), lists = {} }
  local narrowing = setmetatable({ item = item, usable = {}, columns = {}, lists = found.lists }, Narrowing)
  for _, name in ipairs(placement.of(item.table).columns) do
    local column = columns.stored(item, name)
    if column and (columns.family(column) or column.definition and column.definition.enum) then
      table.insert(narrowing.usable, found.keys[name])
      narrowing.columns[found.keys[name]] = column
    end
  end
  item.query.statement:spend(#item.implied)
  if narrowing.usable[1] then found.groups = narrowing:all_of(item.implied) end
  return found
end

return conditions
