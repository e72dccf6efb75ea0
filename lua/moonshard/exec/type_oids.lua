-- Each database gives its own OID to a type that a user defines. A client reads the default source's catalog, so it
-- must be shown that source's OIDs. Types are matched by name.
local FIRST_USER_OID = require("moonshard.catalog").FIRST_USER_OID
local ask = require "moonshard.exec.ask"
local errors = require "moonshard.util.errors"
local physical = require "moonshard.topology.physical"
local quote = require "moonshard.sql.quote"

local type_oids = {}

local TEXT = 25

-- An array is named by its element, since the name of the array type itself may differ between databases.
local NAME = [[
SELECT n.nspname, coalesce(e.typname, t.typname), e.oid IS NOT NULL, coalesce(e.typrelid, t.typrelid) <> 0
FROM pg_catalog.pg_type t JOIN pg_catalog.pg_namespace n ON n.oid = t.typnamespace
LEFT JOIN pg_catalog.pg_type e ON e.oid = t.typelem AND e.typarray = t.oid WHERE t.oid = $1]]
local OID = [[
SELECT CASE WHEN $3 THEN t.typarray ELSE t.oid END
FROM pg_catalog.pg_type t JOIN pg_catalog.pg_namespace n ON n.oid = t.typnamespace
WHERE n.nspname = $1 AND t.typname = $2]]

-- By pool, and then by that source's OID.
local on_default = setmetatable({}, { __mode = "k" })
local names_in = setmetatable({}, { __mode = "k" })

local function first_row(dispatcher, source, sql, params)
  return ask.rows(dispatcher, source, sql, params)[1]
end

local function entries(cache, key)
  cache[key] = cache[key] or {}
  return cache[key]
end

local function find_on_default(session, source, oid)
  local dispatcher, rules = session.dispatcher, session.generation.rules
  local found = first_row(dispatcher, source, NAME, { oid })
  if not found then return nil end
  local schema, name = found[1] --[[@as string]], found[2] --[[@as string]]
  -- The row type of t_order_0 is shown as that of t_order.
  local owner = found[4] == "t" and physical.owner(rules, schema, name)
  found = first_row(dispatcher, rules.default_source, OID, { schema, owner and owner.name or name, found[3] })
  return found and tonumber(found[1])
end

---@param session moonshard.Session
---@param source string
---@param oid integer of a type on that source
---@return integer oid on the default source; that of text if it has no such type
function type_oids.translate(session, source, oid)
  if oid < FIRST_USER_OID then return oid end
  local known = entries(on_default, session.dispatcher.pools:of(source))
  known[oid] = known[oid] or find_on_default(session, source, oid)
  return known[oid] or TEXT
end

---@param session moonshard.Session
---@param columns moonshard.ResultColumn[]
---@return moonshard.ResultColumn[] columns with the default source's OIDs
function type_oids.columns(session, columns)
  local list = {}
  for i, column in ipairs(columns) do
    local oid = column.source and type_oids.translate(session, column.source, column.type)
    list[i] = oid and { name = column.name, type = oid, typmod = column.typmod } or column
  end
  return list
end

---@param session moonshard.Session
---@param oid integer on the default source
---@return string sql the type's name, which holds on every source
function type_oids.name(session, oid)
  local schema_cache = session.block and session.block.schema_cache or session.generation.schema_cache
  local known = entries(names_in, schema_cache.catalog)
  if not known[oid] then
    local found = first_row(session.dispatcher, session.generation.rules.default_source, NAME, { oid })
    if not found then errors.raise("undefined_object", "type with OID %d does not exist", oid) end
    ---@cast found string[]
    known[oid] = quote.qualified(found[1], found[2]) .. (found[3] == "t" and "[]" or "")
  end
  return known[oid]
end

return type_oids
