-- What decoding must know about a type, and that knowledge for the built-in ones, whose OIDs are the same everywhere.
local collections = require "moonshard.util.collections"
local suggest = require "moonshard.util.suggest"

---@class moonshard.ValueType
---@field name? string as in pg_type; an array has none
---@field schema? string
---@field base? moonshard.ValueType of a domain
---@field element? moonshard.ValueType of an array
---@field delimiter? integer of an array: the byte between its elements

local types = {}

-- Each name is followed by its OID and that of its array.
local BUILT_IN = [[
bool 16 1000, bytea 17 1001, char 18 1002, name 19 1003, int8 20 1016, int2 21 1005, int2vector 22 1006, int4 23 1007,
regproc 24 1008, text 25 1009, oid 26 1028, tid 27 1010, xid 28 1011, cid 29 1012, oidvector 30 1013, json 114 199,
xml 142 143, point 600 1017, lseg 601 1018, path 602 1019, box 603 1020, polygon 604 1027, line 628 629, cidr 650 651,
float4 700 1021, float8 701 1022, circle 718 719, macaddr8 774 775, money 790 791, macaddr 829 1040, inet 869 1041,
aclitem 1033 1034, bpchar 1042 1014, varchar 1043 1015, date 1082 1182, time 1083 1183, timestamp 1114 1115,
timestamptz 1184 1185, interval 1186 1187, timetz 1266 1270, bit 1560 1561, varbit 1562 1563, numeric 1700 1231,
refcursor 1790 2201, regprocedure 2202 2207, regoper 2203 2208, regoperator 2204 2209, regclass 2205 2210,
regtype 2206 2211, record 2249 2287, cstring 2275 1263, uuid 2950 2951, txid_snapshot 2970 2949, pg_lsn 3220 3221,
tsvector 3614 3643, tsquery 3615 3645, gtsvector 3642 3644, regconfig 3734 3735, regdictionary 3769 3770,
jsonb 3802 3807, int4range 3904 3905, numrange 3906 3907, tsrange 3908 3909, tstzrange 3910 3911, daterange 3912 3913,
int8range 3926 3927, jsonpath 4072 4073, regnamespace 4089 4090, regrole 4096 4097, regcollation 4191 4192,
int4multirange 4451 6150, nummultirange 4532 6151, tsmultirange 4533 6152, tstzmultirange 4534 6153,
datemultirange 4535 6155, int8multirange 4536 6157, pg_snapshot 5038 5039, xid8 5069 271]]

---@type table<integer, moonshard.ValueType>
types.built_in = {}
for name, oid, array_oid in BUILT_IN:gmatch "([%w_]+) (%d+) (%d+)" do
  local element = { name = name, schema = "pg_catalog" }
  types.built_in[assert(tonumber(oid))] = element
  types.built_in[assert(tonumber(array_oid))] = { element = element, delimiter = (name == "box" and ";" or ","):byte() }
end

---The names in pg_type of the types that SQL spells otherwise.
types.ALIASES = {
  boolean = "bool", smallint = "int2", int = "int4", integer = "int4", bigint = "int8", real = "float4",
  ["double precision"] = "float8", decimal = "numeric", character = "bpchar", ["character varying"] = "varchar",
  ["bit varying"] = "varbit", ["time without time zone"] = "time", ["time with time zone"] = "timetz",
  ["timestamp without time zone"] = "timestamp", ["timestamp with time zone"] = "timestamptz",
}

---Finds the built-in type that a name is a slip for, such as `numerc`, `JSONB` or `varchar(10)`.
---Any other unknown name may be that of a user's type, and so may any name with a schema of the user's.
---@param name string
---@return string? meant
function types.misspelling_of(name)
  local bare = name:gsub("^pg_catalog%.", "")
  if bare:find(".", 1, true) then return nil end
  local names = collections.sorted_keys(types.ALIASES)
  for _, each in pairs(types.built_in) do names[#names + 1] = each.name end
  if collections.index_of(names, bare) then return nil end
  return suggest.among((bare:gsub("%b()", "")), names, 1)
end

---Finds the names that may be slips for a user's type: `mod`, `Mood` and `pubic.mood` for public.mood.
---@param value_type moonshard.ValueType
---@param decoders table<string, function>
---@return string[] names none if the type has a decoder
function types.near_misses(value_type, decoders)
  local found, name = {}, value_type.name
  if not name or decoders[name] or decoders[value_type.schema .. "." .. name] then return found end
  for _, given in ipairs(collections.sorted_keys(decoders)) do
    if suggest.among(given:match "[^.]*$", { name }, 1) then found[#found + 1] = given end
  end
  return found
end

return types
