-- Sends each row of an INSERT to its node, after giving keys to the rows that need one.
local canonical = require "moonshard.key.canonical"
local defaults = require "moonshard.plan.write.defaults"
local errors = require "moonshard.errors"
local keys = require "moonshard.route.keys"
local nodes = require "moonshard.route.nodes"
local places = require "moonshard.route.places"
local key_text = require("moonshard.key").text

local rows = {}

local PLAIN = {}

---@param call moonshard.Call
---@param insert moonshard.Insert
---@return integer
function rows.count(call, insert)
  return insert.rows and keys.count(call, insert.rows) or 1
end

---Gives the call a key for each row that needs one, once. Refuses a row that relies on a sequence.
---@param call moonshard.Call
---@param insert moonshard.Insert
function rows.generate_keys(call, insert)
  local generated, made = insert.generated, {}
  if call.row_keys or not (generated or insert.serial_cells[1]) then return end
  for i = 0, rows.count(call, insert) - 1 do
    for _, cell in ipairs(insert.serial_cells) do
      if keys.is_default(call, insert.rows, i, cell) then
        defaults.refuse_serial(insert.target.table, insert.names[cell])
      end
    end
    if generated and (not generated.cell or keys.is_default(call, insert.rows, i, generated.cell)) then
      made[i] = generated.generator.next()
      call.generated_keys = call.generated_keys or {}
      table.insert(call.generated_keys, made[i])
    end
  end
  call.row_keys = made
end

-- An assignment drops the blanks that do not fit a column, and refuses to drop anything else.
local function stored_text(key, column)
  while not canonical.fits(key, column.type, column.typmod) do
    if key:byte(-1) ~= 32 then errors.raise("too_long", "value too long for type %s", column.type_sql) end
    key = key:sub(1, -2)
  end
  return key
end

-- Gives nil for a key that only a server can make out.
local function key_of(call, insert, column, i)
  local known = call.evaluated and call.evaluated[column.name] and call.evaluated[column.name][i]
  known = known or (insert.generated and insert.generated.column == column.name and call.row_keys[i])
  local cell, key, type_name = insert.cell_of[column.name], keys.default, nil
  if known then
    key, type_name = keys.given(known, PLAIN, column)
  elseif cell then
    key, type_name = keys.item(call, insert.rows, i, cell, column)
  end
  local kind = type(key)
  if kind == "nil" or kind == "table" or kind == "userdata" or canonical.fits(key, type_name or "", column.typmod) then
    return key, type_name
  end
  if kind == "string" and column.family ~= "numeric" then return stored_text(key, column), type_name end
end

---@param call moonshard.Call
---@param insert moonshard.Insert
---@param column moonshard.KeyColumn
---@param i integer the row, from 0
---@return boolean
function rows.has_certain_key(call, insert, column, i)
  return key_of(call, insert, column, i) ~= nil
end

local UNCERTAIN = {}

local function required_key(call, insert, column, i)
  local logical, key, type_name = insert.target.table, key_of(call, insert, column, i)
  if type(key) == "table" then
    errors.raise("not_null", "the INSERT gives no value for %s.%s, which decides the row's node",
      logical.name, column.name)
  elseif type(key) == "userdata" then
    errors.raise("not_null", "%s.%s decides the row's node and cannot be NULL", logical.name, column.name)
  end
  return key, type_name
end

local function generated_text(call, insert, column, i)
  local made = insert.generated and insert.generated.column == column.name and call.row_keys[i]
  return made and key_text(made) or nil
end

---The join key of each row of an INSERT into a child table.
---@param call moonshard.Call
---@param insert moonshard.Insert
---@return string[]? texts nil when a server must evaluate one first
function rows.join_keys(call, insert)
  local column, texts = insert.target.keys[insert.target.table.tie.join_key], {}
  local evaluated = call.evaluated and call.evaluated[column.name] or PLAIN
  rows.generate_keys(call, insert)
  for i = 0, rows.count(call, insert) - 1 do
    local key, type_name = required_key(call, insert, column, i)
    -- A server compares these, so a type that the engine cannot read will do.
    texts[i + 1] = key ~= nil and key_text(key, type_name) or evaluated[i] or generated_text(call, insert, column, i)
    if not texts[i + 1] then return nil end
  end
  return texts
end

local function target_of(call, insert, strategy, i)
  local logical, column = insert.target.table, insert.target.keys[strategy.columns[1]]
  local key, type_name = required_key(call, insert, column, i)
  if key == nil and call.evaluated then
    local text = call.evaluated[column.name] and call.evaluated[column.name][i] or "that value"
    errors.raise("no_node", "no node of %s takes a row with %s = %s", logical.name, column.name, text)
  elseif key == nil then
    return UNCERTAIN
  end
  return strategy.exact(key, type_name), column, key, type_name
end

local function no_node(logical, column, key, type_name)
  local text = key_text(key, type_name)
  errors.raise("no_node", "no node of %s takes a row with %s = %s", logical.name, column.name, text)
end

---@return moonshard.DataNode?
local function node_of(call, insert, i)
  local logical = insert.target.table
  if call.parent_sources then return logical.nodes_on[call.parent_sources[i + 1]][1] end
  local source, name, column, key, type_name
  if logical.database then
    source, column, key, type_name = target_of(call, insert, logical.database, i)
    if source == UNCERTAIN then return nil end
    if not source then no_node(logical, column, key, type_name) end
  end
  if logical.table then
    name, column, key, type_name = target_of(call, insert, logical.table, i)
    if name == UNCERTAIN then return nil end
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
---@return moonshard.Place[]? places nil when a server must evaluate a key first
function rows.places(call, plan)
  local insert, list, place_of = plan.insert, {}, {}
  rows.generate_keys(call, insert)
  for i = 0, rows.count(call, insert) - 1 do
    local node = node_of(call, insert, i)
    if not node then return nil end
    local place = place_of[node]
    if not place or (insert.keeps_runs and place ~= list[#list]) then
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
