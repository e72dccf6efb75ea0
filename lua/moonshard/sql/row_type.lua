-- Tells which table a type's name means.
local tree = require "moonshard.sql.tree"
local word_set = require("moonshard.util.collections").word_set

local row_type = {}

-- pg_catalog comes first in the search path, so its types hide tables of the same name.
local BUILT_IN = word_set [[
  aclitem bit bool box bpchar bytea char cid cidr circle cstring date datemultirange daterange float4 float8 inet
  int2 int2vector int4 int4multirange int4range int8 int8multirange int8range interval json jsonb jsonpath line lseg
  macaddr macaddr8 money name numeric nummultirange numrange oid oidvector path point polygon record refcursor
  regclass regcollation regconfig regdictionary regnamespace regoper regoperator regproc regprocedure regrole regtype
  text tid time timestamp timestamptz timetz trigger tsmultirange tsquery tsrange tstzmultirange tstzrange tsvector
  txid_snapshot unknown uuid varbit varchar void xid xid8 xml
]]

---@param type_name moonshard.Node
---@return boolean
function row_type.is_built_in(type_name)
  local names = type_name.names
  return names[2] and names[#names - 1].sval == "pg_catalog" or not names[2] and BUILT_IN[names[1].sval] == true
end

---@param rules moonshard.Rules
---@param type_name moonshard.Node
---@return moonshard.Table? table a sharded or single one that the rules name
function row_type.table_of(rules, type_name)
  if type_name.pct_type or row_type.is_built_in(type_name) then return nil end
  local names = tree.names(type_name.names)
  local logical = rules:table(names[#names - 1], names[#names])
  return logical.kind ~= "broadcast" and not logical.implicit and logical or nil
end

return row_type
