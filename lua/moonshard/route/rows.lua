-- Sends each row of an INSERT to its node, after giving keys to the rows that need one.
local canonical = require "moonshard.key.canonical"
local errors = require "moonshard.errors"
local keys = require "moonshard.route.keys"
local nodes = require "moonshard.route.nodes"
local places = require "moonshard.route.places"
local key_text = require("moonshard.key").text

local rows = {}

local PLAIN = {}

local function generate(call, insert, count)
  local generated, made = insert.generated, {}
  for i = 0, count - 1 do
    if not generated.cell or keys.is_default(call, insert.rows, i, generated.cell) then
      made[i] = generated.generator.next()
      call.generated_keys = call.generated_keys or {}
      table.insert(call.generated_keys, made[i])
    end
  end
  call.row_keys = made
end

local function key_of(call, insert, column, i)
  local made = insert.generated and insert.generated.column == column.name and call.row_keys[i]
  if made then return keys.given(made, PLAIN, column) end
  local cell = insert.cell_of[column.name]
  if not cell then return keys.default end
  return keys.item(call, insert.rows, i, cell, column)
end

local function target_of(call, insert, strategy, i)
  local logical, column = insert.target.table, insert.target.keys[strategy.columns[1]]
  local key, type_name = key_of(call, insert, column, i)
  if type(key) == "table" then
    errors.raise("not_null", "the INSERT gives no value for %s.%s, which decides the row's node",
      logical.name, column.name)
  elseif type(key) == "userdata" then
    errors.raise("not_null", "%s.%s decides the row's node and cannot be NULL", logical.name, column.name)
  elseif key == nil or not type_name or not canonical.fits(key, type_name, column.typmod) then
    errors.refuse("the value of %s.%s in row %d must be a plain %s",
      logical.name, column.name, i + 1, column.type or "constant")
  end
  return strategy.exact(key, type_name), column, key, type_name
end

local function no_node(logical, column, key, type_name)
  local text = key_text(key, type_name)
  errors.raise("no_node", "no node of %s takes a row with %s = %s", logical.name, column.name, text)
end

---@return moonshard.DataNode
local function node_of(call, insert, i)
  local logical = insert.target.table
  local source, name, column, key, type_name
  if logical.database then
    source, column, key, type_name = target_of(call, insert, logical.database, i)
    if not source then no_node(logical, column, key, type_name) end
  end
  if logical.table then
    name, column, key, type_name = target_of(call, insert, logical.table, i)
    if not name then no_node(logical, column, key, type_name) end
  end
  if source and name then
    local node = logical.node_at[source][name]
    if not node then no_node(logical, column, key, type_name) end
    return node
  end
  local found = nodes.at(logical, source, name)
  if found[2] then errors.refuse("the rule for %s does not choose one node for a new row", logical.name) end
  return found[1]
end

---@param call moonshard.Call
---@param plan moonshard.Plan
---@return moonshard.Place[]
function rows.places(call, plan)
  local insert, list, place_of = plan.insert, {}, {}
  local count = insert.rows and keys.count(call, insert.rows) or 1
  if insert.generated then generate(call, insert, count) end
  for i = 0, count - 1 do
    local node = node_of(call, insert, i)
    local place = place_of[node]
    if not place then
      place = { source = node.source, [insert.target.index] = node, rows = {} }
      assert(places.fill(place, plan.tables))
      list[#list + 1], place_of[node] = place, place
    end
    place.rows[#place.rows + 1] = i
  end
  if list[2] then
    call.types = call.types or insert.types
  else
    list[1].rows, list[1].alone = nil, true
  end
  return list
end

return rows
