-- Reads a call's literals and parameters as canonical keys. nil means "not certain"; NULL is `moonshard.null`.
local array = require "moonshard.sql.array"
local canonical = require "moonshard.key.canonical"
local null = require "moonshard.util.null"
local shape = require "moonshard.ffi.shape"
local text_of = require("moonshard.util.value").text

local keys = {}

local state = shape.state
local INTEGER, DECIMAL, STRING, PARAM = shape.INTEGER, shape.DECIMAL, shape.STRING, shape.PARAM
local NULL, DEFAULT = shape.NULL, shape.DEFAULT
-- Up to here a float holds every integer.
local MAX_SAFE, MAX_SAFE_REAL, NAME_BYTES = 2 ^ 53, 2 ^ 24, 63
local PLAIN = {}

-- What `item` gives for a cell that says DEFAULT.
keys.default = {}

local function survives_any_type(key, family)
  if family == "integer" then return key < MAX_SAFE_REAL and key > -MAX_SAFE_REAL end
  return family == "uuid" or (family == "text" and #key <= NAME_BYTES and key:byte(-1) ~= 32)
end

local function is_trusted(uses, key, family)
  for met in pairs(uses) do
    if met ~= family then return survives_any_type(key, family) end
  end
  return true
end

local function reader_for(column, cast)
  if not cast then return column.reader end
  local family = canonical.family(cast)
  if family == column.family or (family == "date" and column.family == "timestamp") then
    return canonical.reader(cast)
  end
end

local function convert(kind, content, value, column, cast)
  if content == nil then return nil end
  local type_name = column.type
  local reader
  if type_name then
    reader = column.family and reader_for(column, cast)
  else
    type_name = cast or canonical.guess(kind == DECIMAL and tonumber(content) or content, column.strategy)
    reader = canonical.reader(type_name)
  end
  if not reader then return nil end
  local key
  if kind == STRING then
    key = reader.text(content)
  elseif kind == INTEGER then
    key = reader.integer(value.negated and -content or content)
  else
    key = reader.decimal(value.negated and "-" .. content or content)
  end
  if value.uses and key and column.type and not is_trusted(value.uses, key, column.family) then return nil end
  return key, type_name
end

---@param given any a parameter's Lua value
---@param value moonshard.Value
---@param column moonshard.KeyColumn
---@param cast? string
---@return any key
---@return string? type
function keys.given(given, value, column, cast)
  local kind = type(given)
  if kind == "number" and (column.family == "integer" or not column.type) then
    if given % 1 == 0 and given <= MAX_SAFE and given >= -MAX_SAFE then
      return convert(INTEGER, given, value, column, cast)
    end
  elseif kind == "nil" or (kind == "userdata" and given == null) then
    return null, column.type
  end
  local text = kind == "string" and given or text_of(given)
  if kind == "cdata" and not column.type then return convert(INTEGER, given, value, column, cast) end
  return convert(STRING, text, value, column, cast)
end

-- A parameter's declared type is a cast. '12:00+02' is one key as a timestamp, and another as a timestamptz that is
-- compared with a timestamp column. Gives false if the key cannot be read.
local function cast_of(call, number, cast, names)
  local oid = call.request.types and call.request.types[number]
  if not oid then return cast end
  local declared = names[oid]
  if not declared or cast and canonical.family(cast) ~= canonical.family(declared) then return false end
  return cast or declared
end

---@param call moonshard.Execution
---@param number integer
---@param value moonshard.Value
---@param column moonshard.KeyColumn
---@param cast? string
---@return any key
---@return string? type
function keys.parameter(call, number, value, column, cast)
  local read_as = cast_of(call, number, cast, canonical.TYPE_NAMES)
  if read_as == false then return nil end
  return keys.given(call.request.params[number], value, column, read_as --[[@as string?]])
end

---@param call moonshard.Execution
---@param index integer among the cells of the text scanned last, which must be the call's
---@param value moonshard.Value
---@param column moonshard.KeyColumn
---@param cast? string
---@return any key
---@return string? type
function keys.cell(call, index, value, column, cast)
  local kind, content = shape.cell(index)
  if kind == PARAM then return keys.parameter(call, content, value, column, cast) end
  if kind == NULL then return null, column.type end
  if kind == DEFAULT then return keys.default, column.type end
  return convert(kind, content, value, column, cast)
end

---@param call moonshard.Execution
---@param value moonshard.Value
---@param column moonshard.KeyColumn
---@param cast? string of the array around it
---@return any key
---@return string? type
function keys.read(call, value, column, cast)
  if value.slot then
    shape.ensure(call.request.text)
    return keys.cell(call, state.slots[value.slot].first_cell, value, column, value.cast or cast)
  end
  if value.word == "null" then return null, column.type end
  if value.word == "default" then return keys.default, column.type end
  if column.family == "bool" and not value.cast then return value.word, column.type end
end

---The elements of an array written as one string or parameter.
---@param call moonshard.Execution
---@param list moonshard.List
---@return any[]|false elements false when it is not certainly a flat array
function keys.elements(call, list)
  if call.state[list] == nil then
    local kind, content = STRING, nil
    shape.ensure(call.request.text)
    if list.array.slot then
      kind, content = shape.cell(state.slots[list.array.slot].first_cell)
    end
    local cast = list.cast ---@type string|false|nil
    if kind == PARAM then
      cast = cast_of(call, content, cast, canonical.ELEMENT_NAMES)
      content = text_of(call.request.params[content]) or "{}"
    end
    call.state[list] = content and cast ~= false and array.parse(content) or false
    call.state[list.array] = cast
  end
  return call.state[list]
end

---@param call moonshard.Execution
---@param list moonshard.List
---@return integer? count nil when the items cannot be read
function keys.count(call, list)
  if list.items then return #list.items end
  if list.array then
    local elements = keys.elements(call, list)
    return elements and #elements or nil
  end
  shape.ensure(call.request.text)
  return state.slots[list.slot].count
end

---@param call moonshard.Execution
---@param list moonshard.List
---@param i integer from 0
---@param j integer from 1
---@return integer index among the cells of the scanned text
function keys.cell_index(call, list, i, j)
  shape.ensure(call.request.text)
  return state.slots[list.slot].first_cell + i * math.max(list.arity, 1) + j - 1
end

---@param call moonshard.Execution
---@param list moonshard.List
---@param i integer the item, from 0
---@param j integer its cell, from 1
---@param column moonshard.KeyColumn
---@return any key
---@return string? type
function keys.item(call, list, i, j, column)
  if list.slot then return keys.cell(call, keys.cell_index(call, list, i, j), PLAIN, column, list.cast) end
  if list.array then return keys.given(call.state[list][i + 1], list.array, column, call.state[list.array]) end
  local value = list.items[i + 1].values[j]
  -- In ARRAY[...] an item's cast changes how its neighbours are read.
  if not value or (list.constructor and value.cast ~= (list.items[1].values[1] or PLAIN).cast) then return nil end
  return keys.read(call, value, column, list.cast)
end

---@param call moonshard.Execution
---@param list moonshard.List
---@param i integer
---@param j integer
---@return boolean
function keys.is_default(call, list, i, j)
  if list.slot then return state.cells[keys.cell_index(call, list, i, j)].kind == DEFAULT end
  local value = list.items[i + 1].values[j]
  return value and value.word == "default" or false
end

return keys
