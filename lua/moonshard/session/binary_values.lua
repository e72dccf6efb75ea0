-- Binary parameters and results. The engine works on text, so they are converted on their way in and out: by the C
-- core if it knows the type, and otherwise by the default source, whose OIDs a binary array or row must contain.
local binary = require "moonshard.ffi.binary"
local errors = require "moonshard.util.errors"
local null = require "moonshard.util.null"
local result = require "moonshard.pg.result"
local rows = require "moonshard.ffi.rows"
local word_set = require("moonshard.util.collections").word_set

local binary_values = {}

local BYTEA, TEXT = 17, 25
local VALUES_PER_STATEMENT = 1000
-- The floats, timestamptz, and their arrays.
local PRINTS_INEXACTLY = word_set "700 701 1184 1021 1022 1185"
local INEXACT = "binary values of this type cannot be exact while extra_float_digits is below 1 or DateStyle is not "
  .. "ISO: reset those settings, or use the text format"

-- An enum is sent as its label, and a domain as its base type.
local TYPE = [[
SELECT CASE WHEN t.typtype = 'e' THEN 25 WHEN b.typtype = 'e' THEN 25 ELSE t.typbasetype END,
  (SELECT pg_catalog.format('%I.%I', nspname, proname) FROM pg_catalog.pg_proc p
    JOIN pg_catalog.pg_namespace n ON n.oid = pronamespace WHERE p.oid = t.typsend),
  pg_catalog.format_type(t.oid, NULL), t.typtype = 'p'
FROM pg_catalog.pg_type t LEFT JOIN pg_catalog.pg_type b ON b.oid = t.typbasetype WHERE t.oid = $1]]

---@class moonshard.BinaryType
---@field like? integer a type that the C core knows, and that has the same formats
---@field send? string the function that gives its binary form, if its text can be read back
---@field name string

local types_in = setmetatable({}, { __mode = "k" })

local function ask(session, sql, params, types)
  local unit = { source = session.generation.rules.default_source, sql = sql, params = params, types = types }
  return result.raw(session.dispatcher:run({ unit })[1]).rows
end

---@return moonshard.BinaryType
local function look_up(session, oid)
  local catalog = session.generation.schema_cache.catalog
  local known = types_in[catalog] or {}
  types_in[catalog] = known
  if not known[oid] then
    local row = ask(session, TYPE, { oid })[1]
      or errors.raise("undefined_object", "type with OID %d does not exist", oid)
    local like = tonumber(row[1]) --[[@as integer]]
    known[oid] = { like = binary.knows(like) and like or nil, name = row[3],
      send = row[2] ~= null and row[4] == "f" and row[2] or nil }
  end
  return known[oid]
end

local function check_exact(session)
  if session.dispatcher.settings.inexact then errors.refuse(INEXACT) end
end

local function text_from_server(session, bytes, oid)
  local like = not binary.knows(oid) and look_up(session, oid).like
  local text = like and binary.to_text(like, bytes)
  if text then return text end
  check_exact(session)
  return ask(session, "SELECT $1", { bytes, is_binary = true }, { oid })[1][1]
end

---@param values table<integer, string> binary parameters, by their numbers
---@param types table<integer, integer>
---@return table<integer, string> texts of those that need no server
---@return boolean is_complete
function binary_values.read_known(values, types)
  local texts, is_complete = {}, true
  for number, bytes in pairs(values) do
    texts[number] = binary.to_text(types[number], bytes)
    is_complete = is_complete and texts[number] ~= nil
  end
  return texts, is_complete
end

---Adds the texts that `read_known` left out.
---@param session moonshard.Session
---@param values table<integer, string>
---@param types table<integer, integer>
---@param texts table<integer, string>
function binary_values.read_rest(session, values, types, texts)
  for number, bytes in pairs(values) do
    texts[number] = texts[number] or text_from_server(session, bytes, types[number])
  end
end

local function send_function(session, oid)
  local found = look_up(session, oid)
  return found.send or errors.refuse("a value of type %s cannot be given in binary: cast it to text, or ask for the "
    .. "text format", found.name)
end

-- Replaces one column of some rows by its binary form.
local function send_on_server(session, list, column, oid)
  local send = send_function(session, oid)
  for first = 1, #list, VALUES_PER_STATEMENT do
    local calls, params, types = {}, {}, {}
    for i = 1, math.min(VALUES_PER_STATEMENT, #list - first + 1) do
      calls[i], params[i], types[i] = ("%s($%d)"):format(send, i), list[first + i - 1][column], oid
    end
    for i, sent in ipairs(ask(session, "SELECT " .. table.concat(calls, ", "), params, types)[1]) do
      list[first + i - 1][column] = sent == null and null or assert(binary.from_text(BYTEA, sent --[[@as string]]))
    end
  end
end

---Converts the batches of one result.
---@class moonshard.BinaryWriter
---@field session moonshard.Session
---@field columns moonshard.ResultColumn[]
---@field in_core integer[] by column: the type as which the C core converts it, or 0
---@field on_server integer[] the columns that a server converts
local Writer = {}
Writer.__index = Writer

---@param session moonshard.Session
---@param columns moonshard.ResultColumn[] with the default source's OIDs
---@param is_binary boolean[]
---@return moonshard.BinaryWriter
function binary_values.writer(session, columns, is_binary)
  local self = setmetatable({ session = session, columns = columns, in_core = {}, on_server = {} }, Writer)
  for i, column in ipairs(columns) do
    local oid = is_binary[i] and column.type or TEXT
    local known = binary.knows(oid) and oid or look_up(session, oid).like
    if not known or PRINTS_INEXACTLY[tostring(known)] then check_exact(session) end
    if not known then
      send_function(session, oid)
      table.insert(self.on_server, i)
    end
    self.in_core[i] = known ~= TEXT and known or 0
  end
  return self
end

---@param batch moonshard.Batch
---@return moonshard.Batch converted but for the columns in `on_server`, to which this may add
function Writer:convert_in_core(batch)
  local bytes, declined = binary.rows(batch.bytes, self.in_core)
  if bytes then return { bytes = bytes, count = batch.count } end
  -- A setting such as IntervalStyle has changed how the column is printed.
  self.in_core[assert(declined)] = 0
  table.insert(self.on_server, declined)
  return self:convert_in_core(batch)
end

---@param batch moonshard.Batch from `convert_in_core`
---@return moonshard.Batch
function Writer:convert_on_server(batch)
  local list, messages = result.raw_rows(batch, self.columns), {}
  for _, column in ipairs(self.on_server) do send_on_server(self.session, list, column, self.columns[column].type) end
  for i, row in ipairs(list) do messages[i] = rows.encode(row, #self.columns) end
  return { bytes = table.concat(messages), count = batch.count }
end

return binary_values
