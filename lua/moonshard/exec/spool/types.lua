-- Asks a data source what its types are called, and whether their text can be read back.
local ask = require "moonshard.exec.ask"
local catalog = require "moonshard.catalog"
local null = require "moonshard.util.null"

local types = {}

---@class moonshard.Type
---@field sql string its name, without a modifier
---@field collation? string the SQL name of its default collation, if it is collatable
---@field has_cast boolean a cast from text would not call its input function
---@field unreadable boolean it has no input function that works
---@field is_row boolean it holds a table's row type, which only the sources with that table know
---@field is_pseudo boolean a table cannot store it
---@field btree boolean a btree index takes it, and `hash` says the same of a hash index
---@field hash boolean
---@field lossy_under? string the setting under which its text may lose information

local FIRST_USER_OID = catalog.FIRST_USER_OID

-- varchar and cidr are indexed as text and inet are.
-- A type is as readable as its parts: elements, bounds, base types and fields. An extension's type may print floats.
local LOOK_UP = [[
WITH RECURSIVE parts(whole, part) AS (
  SELECT oid, oid FROM pg_catalog.pg_type WHERE oid = ANY ($1::pg_catalog.oid[])
  UNION
  SELECT whole, inside FROM parts JOIN pg_catalog.pg_type t ON t.oid = part, LATERAL (
    VALUES (t.typelem), (t.typbasetype)
    UNION ALL SELECT rngsubtype FROM pg_catalog.pg_range r
      WHERE t.oid IN (rngtypid, (pg_catalog.to_jsonb(r) ->> 'rngmultitypid')::pg_catalog.oid)
    UNION ALL SELECT atttypid FROM pg_catalog.pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
  ) AS contents(inside) WHERE inside <> 0
)
SELECT whole, pg_catalog.format_type(whole, -1),
  (SELECT NULLIF(typcollation, 0)::pg_catalog.regcollation FROM pg_catalog.pg_type WHERE oid = whole),
  EXISTS (SELECT FROM pg_catalog.pg_cast WHERE castsource = 25 AND casttarget = whole AND castmethod = 'f'),
  bool_or(t.typtype = 'p' AND t.typname NOT IN ('void', 'cstring') OR t.typcategory = 'Z' AND t.typname <> 'char'
    OR t.typname IN ('pg_node_tree', 'gtsvector')),
  bool_or(c.relkind <> 'c'),
  min(CASE WHEN t.oid = 1184 THEN 'DateStyle'
    WHEN t.oid IN (700, 701) OR t.typcategory = 'G' OR t.oid >= 16384 AND t.typtype = 'b' AND t.typcategory = 'U'
    THEN 'extra_float_digits' END),
  bool_or(t.typtype = 'p'), bool_or('btree' = ANY (methods)), bool_or('hash' = ANY (methods))
FROM parts JOIN pg_catalog.pg_type t ON t.oid = part LEFT JOIN pg_catalog.pg_class c ON c.oid = t.typrelid,
LATERAL (SELECT ARRAY(
  SELECT amname FROM pg_catalog.pg_opclass JOIN pg_catalog.pg_am a ON a.oid = opcmethod
  WHERE opcdefault AND t.oid = whole AND opcintype = CASE WHEN t.typtype = 'e' THEN 'anyenum'::pg_catalog.regtype
    WHEN whole = 1043 THEN 25 WHEN whole = 650 THEN 869 ELSE whole END
)) AS indexes(methods)
GROUP BY whole]]

local built_in_by_pool = setmetatable({}, { __mode = "k" })

local function present(text)
  return text ~= null and text or nil
end

---@param dispatcher moonshard.Dispatcher
---@param source string
---@param columns moonshard.ResultColumn[] as that source described them
---@return moonshard.Type[] one for each column
function types.of(dispatcher, source, columns)
  local pool = dispatcher.pools:of(source)
  local built_in = built_in_by_pool[pool] or {}
  built_in_by_pool[pool] = built_in
  local missing, found = {}, {}
  for _, column in ipairs(columns) do
    if not built_in[column.type] then missing[#missing + 1] = column.type end
  end
  if missing[1] then
    for _, row in ipairs(ask.rows(dispatcher, source, LOOK_UP, { missing })) do
      local oid = tonumber(row[1]) --[[@as integer]]
      local known = oid < FIRST_USER_OID and built_in or found
      known[oid] = {
        sql = row[2], collation = present(row[3]), has_cast = row[4] == "t", unreadable = row[5] == "t",
        is_row = row[6] == "t", lossy_under = present(row[7]), is_pseudo = row[8] == "t",
        btree = row[9] == "t", hash = row[10] == "t",
      }
    end
  end
  local list = {}
  for i, column in ipairs(columns) do
    -- A type may have been dropped since its rows were read.
    list[i] = built_in[column.type] or found[column.type] or { sql = "unknown", unreadable = true }
  end
  return list
end

return types
