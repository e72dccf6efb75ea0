-- Turns a cursor into the result that pgmoon would give.
local arrays = require "moonshard.pgmoon.arrays"
local hstore = require "moonshard.pgmoon.hstore"
local json = require "moonshard.pgmoon.json"
local null = require "moonshard.util.null"
local numbers = require "moonshard.pgmoon.numbers"
local result = require "moonshard.pg.result"

local results = {}

local BOOL, TEXT = 16, 25
-- pg/result.lua reads these by itself, and a bigint as `numbers.read` would.
local IS_READ_AS_NUMBER = { [20] = true, [21] = true, [23] = true, [700] = true, [701] = true }

---The default of `pg.PG_TYPES`: by OID, the name of a deserializer. Any other type is read as a string.
---@type table<integer, string>
results.TYPES = {}
for name, oids in pairs {
  boolean = { BOOL }, bytea = { 17 }, number = { 20, 21, 23, 700, 701, 1700 }, json = { 114, 3802 },
  array_boolean = { 1000 }, array_number = { 1005, 1007, 1016, 1231 }, array_float = { 1021, 1022 },
  array_string = { 1002, 1009, 1014, 1015, 2951 }, array_inet = { 1041 }, array_json = { 199, 3807 },
} do
  for _, oid in ipairs(oids) do results.TYPES[oid] = name end
end

local function array_of(convert)
  return function(client, text) return arrays.decode_array(text, convert, client) end
end

---@alias moonshard.pgmoon.Deserializer fun(client: moonshard.pgmoon.Client, text: string, name: string): any

---The default of `pg.type_deserializers`.
---@type table<string, moonshard.pgmoon.Deserializer>
results.DESERIALIZERS = {
  boolean = function(_, text) return text == "t" end,
  number = function(_, text) return numbers.read(text) end,
  bytea = function(client, text) return client:decode_bytea(text) end,
  json = function(_, text) return json.decode_json(text) end,
  hstore = function(client, text) return hstore.decode_hstore(text, nil, client) end,
  array_boolean = array_of(function(text) return text == "t" end),
  array_number = array_of(numbers.read),
  array_float = array_of(tonumber),
  array_string = array_of(nil),
  array_inet = array_of(nil),
  array_json = array_of(json.decode_json),
}

---@return moonshard.Decoding
local function decoding_for(client, columns)
  local plain, fields, seen = {}, {}, {}
  -- Of two columns with one name, a row keeps the later.
  for i = #columns, 1, -1 do
    local column = columns[i]
    local kind = client.PG_TYPES[column.type]
    local is_read = kind == "number" and IS_READ_AS_NUMBER[column.type] or kind == "boolean" and column.type == BOOL
    plain[i] = is_read and column or { name = column.name, type = TEXT }
    if not seen[column.name] then
      local decode = not is_read and client.type_deserializers[kind]
      fields[#fields + 1] = { name = column.name, kind = kind, decode = decode }
    end
    seen[column.name] = true
  end
  local absent = nil
  if client.convert_null then absent = client.NULL end
  local function apply(row)
    for i = 1, #fields do
      local field = fields[i]
      local item = row[field.name]
      if item == null then
        row[field.name] = absent
      elseif field.decode then
        row[field.name] = field.decode(client, item, field.kind)
      end
    end
  end
  return { columns = plain, apply = apply }
end

---Runs one statement. A failure is raised.
---@param client moonshard.pgmoon.Client
---@param session moonshard.Session
---@param sql string
---@param params? any[]
---@param types? table<integer, integer>
---@return table|true|nil result nil for a text with no statement
function results.of(client, session, sql, params, types)
  local cursor, inner = session:cursor(sql, false, params, types)
  -- A user's type has another OID on each data source. The application knows the one that it read from pg_type.
  local decoding = decoding_for(client, session:columns_of(inner))
  local rows = result.keyed(cursor --[[@as moonshard.Cursor]], nil, session.generation.pools.host, decoding)
  local tag = inner.tag or ""
  local is_query = tag:find "^SELECT" and not inner.defines
  if inner.columns[1] or is_query then
    rows.affected_rows = rows[1] and not is_query and inner.count or nil
    return setmetatable(rows, nil)
  end
  if inner.count then return { affected_rows = inner.count } end
  return tag ~= "" or nil
end

return results
