-- Tells where repeated rows cannot change an answer, and which columns can be grouped without changing their values.
local all = require("moonshard.util.collections").all
local any = require("moonshard.util.collections").any
local query_properties = require "moonshard.sql.query_properties"
local tree = require "moonshard.sql.tree"
local word_set = require("moonshard.util.collections").word_set

local duplicates = {}

local IDEMPOTENT = word_set "min max bool_and bool_or every bit_and bit_or"
local TESTS_MEMBERSHIP = { EXISTS_SUBLINK = true, ANY_SUBLINK = true, ALL_SUBLINK = true }
local ONE_SPELLING = word_set "int2 int4 int8 oid bool uuid date time timestamp timestamptz text varchar name bytea"
local ONE_SPELLING_WITH_MODIFIER = word_set "numeric bpchar"

---@param call moonshard.Node an aggregate
---@return boolean
function duplicates.ignored_by_aggregate(call)
  return call.agg_distinct == true or (call.routine.builtin and IDEMPOTENT[tree.builtin_name(call.funcname)]) == true
end

---Whether whatever reads a query's rows treats them as a set, as IN and UNION do.
---@param query moonshard.Query
---@return boolean
function duplicates.ignored_in_result(query)
  local parent, kind = query.parent, query.sublink and query.sublink.subLinkType
  if kind == "EXISTS_SUBLINK" then return not query.node.limitOffset end
  if not parent or query.cte or query_properties.is_limited(query) then return false end
  if kind then return TESTS_MEMBERSHIP[kind] == true end
  if query.holder then return duplicates.ignored_in_from(parent) end
  if not parent.arms then return false end
  return not parent.node.all or (parent.node.op == "SETOP_UNION" and duplicates.ignored_in_result(parent))
end

---Whether a query's answer stays the same if a row of its FROM clause is repeated.
---@param query moonshard.Query
---@return boolean
function duplicates.ignored_in_from(query)
  local properties = query.properties
  if query.kind ~= "select" or properties.volatile or properties.hoisted then return false end
  if properties.grouped then return all(properties.aggregates, duplicates.ignored_by_aggregate) end
  return not properties.windows[1] and (query.node.distinctClause ~= nil or duplicates.ignored_in_result(query))
end

---Whether a column's equal values are identical. GROUP BY would keep only one of 1.0 and 1.00, or of 0 and -0.
---@param column moonshard.Column
---@return boolean
function duplicates.can_group_by(column)
  local definition = column.definition
  if not definition or definition.deterministic == false then return false end
  return (definition.enum or ONE_SPELLING[definition.type]
    or ONE_SPELLING_WITH_MODIFIER[definition.type] and definition.typmod >= 0) == true
end

---Whether some columns of a table include a unique key. No two rows then agree on them, so grouping saves nothing.
---@param item moonshard.Item
---@param keys table<moonshard.Column, true>
---@return boolean
function duplicates.are_impossible(item, keys)
  local relation, named = item.relation, {}
  if not relation then return false end
  for column in pairs(keys) do
    if column.item == item then named[column.stored] = true end
  end
  local function is_covered(names) return all(names, function(name) return named[name] end) end
  return relation.primary_key ~= nil and is_covered(relation.primary_key)
    or any(relation.indexes or {}, function(index) return index.unique and is_covered(index.columns) end)
end

return duplicates
