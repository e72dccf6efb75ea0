-- The counterpart of `pgmoon.arrays`: SQL arrays as results, parameters and literals.
local NULL = require "moonshard.pgmoon.null"
local escape = require "moonshard.pgmoon.escape"
local null = require "moonshard.util.null"
local numbers = require "moonshard.pgmoon.numbers"
local value = require "moonshard.util.value"
local values = require "moonshard.ffi.values"

local arrays = {}

local COMMA, INFERRED = (","):byte(), 0
local ARRAY_OF = { boolean = 1000, number = 1231, string = 1009, cdata = 1016 }
local NO_CLIENT = { NULL = NULL }

-- The metatable of arrays. Lapis knows it as `PostgresArray.__base`.
local Array = {}

local function is_null(item, client)
  return item == client.NULL or item == NULL or item == null
end

local function is_sublist(item, client)
  local kind = getmetatable(item)
  return type(item) == "table" and (kind == nil or kind == Array) and not is_null(item, client)
end

---Whether it holds only numbers, of which some are long. Neither numeric[] nor text[] would always be right for it.
---@return boolean has_long
---@return boolean has_other
local function survey(list, client)
  local has_long = false
  for _, item in ipairs(list) do
    local is_long, is_other = numbers.is_long(item), false
    if is_sublist(item, client) then
      is_long, is_other = survey(item, client)
    elseif not is_long then
      is_other = type(item) ~= "number" and not is_null(item, client)
    end
    if is_other then return false, true end
    has_long = has_long or is_long
  end
  return has_long, false
end

---@return string? text
---@return string? message
local function text_of(list, client)
  local items = {}
  for i, item in ipairs(list) do
    local text, message
    if is_null(item, client) then
      text = "NULL"
    elseif is_sublist(item, client) then
      text, message = text_of(item, client)
    elseif type(item) == "table" then
      local serialize = getmetatable(item).pgmoon_serialize
      if not serialize then return nil, "an array holds a table without pgmoon_serialize" end
      local oid, serialized = serialize(item, client)
      text, message = oid and escape.element(serialized), serialized
    elseif type(item) == "boolean" then
      text = item and "t" or "f"
    else
      text = type(item) == "string" and escape.element(item) or value.text(item)
    end
    if not text then return nil, message end
    items[i] = text
  end
  return "{" .. table.concat(items, ",") .. "}"
end

---@param list any[]
---@param client? { NULL: any }
---@return integer? oid
---@return string? text or, with no OID, why it cannot be a parameter
function Array.pgmoon_serialize(list, client)
  client = client or NO_CLIENT
  local text, message = text_of(list, client)
  if not text then return nil, message end
  if survey(list, client) then return INFERRED, text end
  for _, item in ipairs(list) do
    if not is_null(item, client) then return ARRAY_OF[type(item)] or INFERRED, text end
  end
  return INFERRED, text
end

---`PostgresArray(list)` marks a list as an SQL array.
arrays.PostgresArray = setmetatable({ __base = Array }, {
  __call = function(_, list) return setmetatable(list, Array) end,
})

local function brackets(list, escape_literal)
  local items = {}
  for i, item in ipairs(list) do
    items[i] = is_null(item, NO_CLIENT) and "NULL" or is_sublist(item, NO_CLIENT) and brackets(item, escape_literal)
      or escape_literal(item)
  end
  return "[" .. table.concat(items, ",") .. "]"
end

---@param list any[]
---@param escape_literal? fun(item: any): string
---@return string sql such as ARRAY[1,2]
function arrays.encode_array(list, escape_literal)
  escape_literal = escape_literal or escape.literal
  -- ARRAY['9007199254740993'] is a text[], while '{9007199254740993}' takes the type that its place asks for.
  if survey(list, NO_CLIENT) then return escape_literal((assert(text_of(list, NO_CLIENT)))) end
  return "ARRAY" .. brackets(list, escape_literal)
end

local function convert_items(list, convert, client)
  for i = 1, #list do
    local item = list[i]
    if item == null then
      list[i] = client.NULL
    elseif type(item) == "table" then
      convert_items(setmetatable(item, nil), convert, client)
    elseif convert then
      list[i] = convert(item)
    end
  end
  return list
end

---@param text string as a server prints an array
---@param convert? fun(text: string): any for each element but NULL
---@param client? { NULL: any }
---@return any[]
function arrays.decode_array(text, convert, client)
  return (convert_items(values.array(text, COMMA, false, Array), convert, client or NO_CLIENT))
end

return arrays
