-- Finds the types of a result's columns, for decoding. Each database gives its own OID to an enum, a domain or an
-- extension's type, so the source that described the column is asked once what the OID means.
local FIRST_USER_OID = require("moonshard.catalog").FIRST_USER_OID
local decoding = require "moonshard.values.decoding"
local errors = require "moonshard.util.errors"
local physical = require "moonshard.topology.physical"
local result = require "moonshard.pg.result"
local type_names = require "moonshard.values.types"

local value_types = {}

local built_in = type_names.built_in

local LOOK_UP = [[
SELECT n.nspname AS schema, t.typname AS name, t.typrelid <> 0 AS is_row, t.typbasetype::pg_catalog.int8 AS base,
  e.oid::pg_catalog.int8 AS element, e.typdelim AS delimiter
FROM pg_catalog.pg_type t JOIN pg_catalog.pg_namespace n ON n.oid = t.typnamespace
LEFT JOIN pg_catalog.pg_type e ON e.oid = t.typelem AND e.typarray = t.oid WHERE t.oid = $1]]
local NO_SUCH_TYPE = 'a decoder is set for the type "%s", which does not exist; did you mean "%s.%s"?'
local IS_NAMED = [[
SELECT FROM pg_catalog.pg_type t JOIN pg_catalog.pg_namespace n ON n.oid = t.typnamespace
WHERE $1::pg_catalog.text IN (t.typname::pg_catalog.text, n.nspname || '.' || t.typname)]]

-- By catalog, so that a change of the schema forgets them; then by source and OID.
local known_in = setmetatable({}, { __mode = "k" })
-- By a table of decoders, which never changes: the types for which none of its names is a slip.
local checked_for = setmetatable({}, { __mode = "k" })

local function known_on(schema_cache, source)
  local sources = known_in[schema_cache.catalog] or {}
  known_in[schema_cache.catalog], sources[source] = sources, sources[source] or {}
  return sources[source]
end

---@return moonshard.ValueType
local function look_up(session, known, source, oid)
  if built_in[oid] or known[oid] then return built_in[oid] or known[oid] end
  local row = result.keyed(session.dispatcher:run({ { source = source, sql = LOOK_UP, params = { oid } } })[1])[1]
  -- The type has been dropped since the rows were read.
  if not row then return {} end
  if type(row.element) == "number" then
    known[oid] = { element = look_up(session, known, source, row.element), delimiter = row.delimiter:byte() }
  else
    -- The row type of t_order_0 goes by the name t_order.
    local owner = row.is_row and physical.owner(session.generation.rules, row.schema, row.name)
    known[oid] = {
      schema = row.schema, name = owner and owner.name or row.name,
      base = row.base ~= 0 and look_up(session, known, source, row.base) or nil,
    }
  end
  return known[oid]
end

local function exists(session, source, name)
  -- A table's row type may be on the default source alone, as that of its shell.
  for _, each in ipairs { source, session.generation.rules.default_source } do
    local unit = { source = each, sql = IS_NAMED, params = { name } }
    if result.raw(session.dispatcher:run({ unit })[1]).rows[1] then return true end
  end
  return false
end

-- A name cannot be judged when its decoder is set, since a migration may make the type later. It can once a result
-- has a type that the name just misses, and no type has that name.
---@return boolean is_checked false if it takes a session
local function check_names(session, source, value_type, decoders)
  local checked = checked_for[decoders] or setmetatable({}, { __mode = "k" })
  checked_for[decoders] = checked
  if checked[value_type] then return true end
  if not session then return false end
  local own = value_type.element or value_type
  for _, name in ipairs(type_names.near_misses(own, decoders)) do
    if not exists(session, source, name) then
      errors.raise("undefined_object", NO_SUCH_TYPE, name, own.schema, own.name)
    end
  end
  checked[value_type] = true
  return true
end

---@param columns moonshard.ResultColumn[]
---@param options moonshard.ValueOptions
---@param generation moonshard.Generation
---@param session? moonshard.Session through which to ask about new types
---@return moonshard.Decoding|false|nil decoding nil if none is needed; false if it takes a session
function value_types.decoding(columns, options, generation, session)
  local schema_cache = session and session.block and session.block.schema_cache or generation.schema_cache
  local types = {}
  for i, column in ipairs(columns) do
    local oid = column.type
    if oid < FIRST_USER_OID then
      types[i] = built_in[oid]
    else
      local source = column.source or generation.rules.default_source
      local known = known_on(schema_cache, source)
      if not (known[oid] or session) then return false end
      types[i] = known[oid] or look_up(session, known, source, oid)
      if options.decoders and not check_names(session, source, types[i], options.decoders) then return false end
    end
  end
  return decoding.new(columns, types, options)
end

return value_types
