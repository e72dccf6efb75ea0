-- Finds each query's aggregates, window functions, set-returning functions and volatile functions.
local any = require("moonshard.util.collections").any
local tree = require "moonshard.sql.tree"

local query_properties = {}

---@class moonshard.QueryProperties
---@field aggregates moonshard.Node[]
---@field windows moonshard.Node[]
---@field grouped boolean it has aggregates, GROUP BY or HAVING
---@field hoisted? boolean one of its aggregates is written inside a subquery, or as a field
---@field returns_sets? boolean
---@field volatile? boolean it or a subquery calls a volatile function

-- An aggregate belongs to the innermost query whose columns it reads: `SELECT (SELECT max(t.a)) FROM t` gives one row.
local function owner_of(query, call)
  local read = {}
  tree.walk(call, function(node)
    local item = node.tag == "ColumnRef" and (node.column and node.column.item or node.item)
    if item then read[item.query] = true end
  end)
  local owner = query
  while owner and not read[owner] do
    owner = owner.parent
  end
  return owner or query
end

local function note_call(query, call, catalog)
  local routine = catalog:routine(call.funcname[#call.funcname].sval) or {}
  call.routine = routine
  if call.over then
    table.insert(query.properties.windows, call)
  elseif routine.aggregate or call.agg_star or call.agg_distinct or call.agg_order or call.agg_filter then
    local owner = owner_of(query, call)
    table.insert(owner.properties.aggregates, call)
    owner.properties.grouped, owner.properties.hoisted = true, owner.properties.hoisted or owner ~= query
  end
  local outer = routine.volatile and query
  while outer do
    outer.properties.volatile, outer = true, outer.parent
  end
end

-- The names that may call a function as if it were a field: `t.f` and `(x).f` mean f(t) and f(x) with no such field.
local function doubtful_fields(node)
  if node.tag == "ColumnRef" then
    local is_call = node.item and not node.column and not node.item.open and node.fields[2]
    return is_call and { node.fields[#node.fields] } or nil
  end
  if node.tag ~= "A_Indirection" then return nil end
  local row = node.arg.tag == "ColumnRef" and not node.arg.column and node.arg.item
  for _, column in ipairs(row and row.columns or {}) do
    if column.name == node.indirection[1].sval then return { unpack(node.indirection, 2) } end
  end
  return node.indirection
end

-- `t.count` may be the aggregate count(t). Only a server can tell, so the query is never split into partial aggregates.
local function note_fields(query, node, catalog)
  for _, field in ipairs(doubtful_fields(node) or {}) do
    local routine = field.sval and catalog:routine(field.sval) or {}
    if routine.returns_set then query.properties.returns_sets = true end
    local owner = routine.aggregate and owner_of(query, node)
    if owner and owner.kind == "select" then owner.properties.grouped, owner.properties.hoisted = true, true end
  end
end

---Visits the nodes of one query, leaving out its subqueries.
---@param root moonshard.Node the query's node, or an expression in it
---@param visit fun(node: moonshard.Node): boolean?
function query_properties.each_own(root, visit)
  tree.walk(root, function(node)
    if node ~= root and node.tag and node.tag:find("Stmt$") then return false end
    return visit(node)
  end)
end

---@param root moonshard.Node as for `each_own`
---@param test fun(node: moonshard.Node): any
---@return boolean found one of those nodes passes the test
function query_properties.any_own(root, test)
  local found = false
  query_properties.each_own(root, function(node)
    if test(node) then found = true end
  end)
  return found
end

---Sets `properties` on every query of a resolved statement, and `routine` on every call.
---@param statement moonshard.Statement
---@param catalog moonshard.Catalog
function query_properties.find(statement, catalog)
  if statement.query.properties then return end
  for _, query in ipairs(statement.queries) do
    local node = query.node
    query.properties = { aggregates = {}, windows = {}, grouped = (node.groupClause or node.havingClause) ~= nil }
  end
  for _, query in ipairs(statement.queries) do
    query_properties.each_own(query.node, function(node)
      if node.tag == "FuncCall" then note_call(query, node, catalog) end
    end)
    for _, list in ipairs({ query.node.targetList or {}, query.node.sortClause or {} }) do
      for _, entry in ipairs(list) do
        query_properties.each_own(entry, function(node)
          if node.routine and node.routine.returns_set then query.properties.returns_sets = true end
          note_fields(query, node, catalog)
        end)
      end
    end
    if query.node.havingClause then
      query_properties.each_own(query.node.havingClause, function(node) note_fields(query, node, catalog) end)
    end
  end
end

local function add_keys(list, keys)
  for _, key in ipairs(keys) do
    if key.tag == "GroupingSet" or key.row_format == "COERCE_IMPLICIT_CAST" then
      add_keys(list, key)
    else
      list[#list + 1] = key
    end
  end
  return list
end

---@param query moonshard.Query
---@return moonshard.Node[] keys of GROUP BY, in whatever sets
function query_properties.group_keys(query)
  return add_keys({}, query.node.groupClause or {})
end

---@param query moonshard.Query
---@return boolean
function query_properties.has_grouping_sets(query)
  return any(query.node.groupClause or {}, function(key) return key.tag == "GroupingSet" end)
end

---@param query moonshard.Query
---@return boolean
function query_properties.has_distinct_on(query)
  local keys = query.node.distinctClause
  return keys ~= nil and keys[1].tag ~= nil
end

---@param query moonshard.Query
---@return boolean
function query_properties.is_limited(query)
  return (query.node.limitCount or query.node.limitOffset) ~= nil
end

---The output that a key of ORDER BY, GROUP BY or DISTINCT ON names or numbers.
---@param statement moonshard.Statement
---@param query moonshard.Query
---@param key moonshard.Node
---@return moonshard.Column?
function query_properties.output_of(statement, query, key)
  return key.output or (not query.open and query.outputs[statement:ordinal(key)]) or nil
end

---Like `group_keys`, with the output's expression in place of its name or position.
---@param statement moonshard.Statement
---@param query moonshard.Query
---@return moonshard.Node[]
function query_properties.group_expressions(statement, query)
  local keys = query_properties.group_keys(query)
  for i, key in ipairs(keys) do
    local output = query_properties.output_of(statement, query, key)
    keys[i] = output and output.expression or key
  end
  return keys
end

return query_properties
