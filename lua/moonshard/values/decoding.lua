-- Chooses a decoder for each column of a result. JSON and plain arrays are read straight from the server's bytes. Other
-- decoders run on finished rows, so a user's may yield or run a query.
local bytea = require "moonshard.values.bytea"
local kinds = require "moonshard.values.kinds"
local null = require "moonshard.util.null"
local plugin_errors = require "moonshard.util.plugin_errors"
local values = require "moonshard.ffi.values"

local decoding = {}

---@class moonshard.Decoding
---@field columns moonshard.ResultColumn[] the result's, but those that have a decoder are of type text.
---One that is read from the bytes has `read`, for `rows.read_with`.
---@field bigint_as_string? boolean
---@field apply fun(row: table) replaces the other texts with their values; it raises if a decoder fails

local TEXT = 25
local DECODERS = { json = values.json, jsonb = values.json, bytea = bytea.decode }
-- pg/result.lua reads these by itself when they are whole columns.
local ELEMENT_DECODERS = { float4 = tonumber, float8 = tonumber, bool = function(text) return text == "t" end }

local function guarded(name, decoder)
  return function(text)
    local ok, value = pcall(decoder, text)
    if not ok then plugin_errors.raised("the decoder of " .. name, decoder, value) end
    -- A nil would drop the column from its row, or leave a hole in an array.
    if type(value) == "nil" then return null end
    return value
  end
end

local function decode_elements(list, decode)
  for i = 1, #list do
    local item = list[i]
    if type(item) == "string" then
      list[i] = decode(item)
    elseif type(item) == "table" then
      decode_elements(item, decode)
    end
  end
  return list
end

---@return function? decoder nil if the type has none of its own
---@return string? built_in its name, or its base type's, unless the user's decoder is used or it is an array
---@return boolean? in_core the decoder runs no other code, and takes a pointer and a size too
local function decoder_of(value_type, options)
  local name, decoders = value_type.name, options.decoders
  local own = name and decoders and (decoders[value_type.schema .. "." .. name] or decoders[name])
  if own then return guarded(name, own) end
  if value_type.base then return decoder_of(value_type.base, options) end
  if not options.decode then return nil end
  if not value_type.element then
    local built_in = value_type.schema == "pg_catalog" and name or nil
    return DECODERS[built_in], built_in, DECODERS[built_in] == values.json
  end
  local decode, element = decoder_of(value_type.element, options)
  decode = decode or ELEMENT_DECODERS[element]
  local has_integers = element == "int4" or element == "int2" or element == "int8" and not options.bigint_as_string
  local delimiter, kind = value_type.delimiter, element == "bytea" and kinds.BYTEA_ARRAY or kinds.ARRAY
  if decode then
    return function(text) return (decode_elements(values.array(text, delimiter, false, kind), decode)) end
  end
  local function read(text, size) return (values.array(text, delimiter, has_integers, kind, size)) end
  return read, nil, true
end

---@param columns moonshard.ResultColumn[]
---@param types table<integer, moonshard.ValueType> by position; none for a column of an unknown type
---@param options moonshard.ValueOptions
---@return moonshard.Decoding? decoding nil if no column needs it
function decoding.new(columns, types, options)
  local plain, names, decoders, seen, is_bytea, is_needed = {}, {}, {}, {}, nil, false
  -- Of two columns with one name, a row keeps the later.
  for i = #columns, 1, -1 do
    local column, decode, built_in, in_core = columns[i], nil, nil, nil
    if types[i] and not seen[column.name] then decode, built_in, in_core = decoder_of(types[i], options) end
    plain[i] = decode and { name = column.name, type = TEXT, read = in_core and decode } or column
    seen[column.name], is_needed = true, is_needed or decode ~= nil
    if decode and not in_core then names[#names + 1], decoders[#names + 1] = column.name, decode end
    if built_in == "bytea" then
      is_bytea = is_bytea or {}
      is_bytea[column.name] = true
    end
  end
  if not is_needed then return nil end
  local kind = is_bytea and kinds.row(is_bytea)
  local function apply(row)
    for i = 1, #names do
      local text = row[names[i]]
      if text ~= null then row[names[i]] = decoders[i](text) end
    end
    if kind then setmetatable(row, kind) end
  end
  return { columns = plain, apply = apply, bigint_as_string = options.bigint_as_string }
end

return decoding
