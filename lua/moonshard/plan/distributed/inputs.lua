-- Makes the Spool for rows that are fetched first and then written into other SQL, and tells what can be fetched so.
local catalog = require "moonshard.catalog"
local colocation = require "moonshard.plan.analysis.colocation"
local row_type = require "moonshard.sql.row_type"
local tree = require "moonshard.sql.tree"

local inputs = {}

local function label_of(tables)
  local names, listed = {}, {}
  for _, item in ipairs(tables) do
    local name = item.table.name
    if not listed[name] then names[#names + 1], listed[name] = name, true end
  end
  return table.concat(names, ", ")
end

local function joins_nothing(query)
  local first = query.from[1]
  if query.from[2] or (first and first.join) or query.sublinks[1] or query.ctes[1] then return false end
  return not query.parent or joins_nothing(query.parent)
end

---@param operator moonshard.Operator
---@param tables moonshard.Item[]
---@param names? string[]
---@return moonshard.SpoolOperator spool
---@return moonshard.Hole hole for a SELECT that gives its rows
function inputs.new(operator, tables, names)
  local spool = { kind = "spool", inputs = { operator }, label = label_of(tables), names = names }
  spool.apart = tables[1] and joins_nothing(tables[1].query)
  spool.hole = { as = "sql", input = spool, placeholder = { "SELECT * FROM <rows of " .. spool.label .. ">" } }
  return spool, spool.hole
end

---Whether a query can run by itself, with no query around it.
---@param query moonshard.Query
---@return boolean
function inputs.stands_alone(query)
  return not query.correlated and not query.reads_outer_cte
end

---@param query moonshard.Query
---@return boolean
function inputs.reads_shards(query)
  for _, item in ipairs(colocation.tables(query)) do
    if item.table.kind ~= "broadcast" then return true end
  end
  return false
end

local function makes_record(node)
  if node.tag == "RowExpr" then return true end
  return node.tag == "ColumnRef" and not node.column and node.item ~= nil and not node.item.open
end

local KEEPS_TYPE = { CoalesceExpr = true, CaseExpr = true, CaseWhen = true, A_ArrayExpr = true, MinMaxExpr = true }
local POLYMORPHIC = { array_agg = true, first_value = true, last_value = true, lag = true, lead = true, unnest = true }

---Whether a value can travel as text. A row cannot: its type has no name that another server knows.
---@param node moonshard.Node?
---@return boolean
function inputs.can_carry(node)
  if not node then return true end
  if makes_record(node) then return false end
  if node.column then return inputs.can_carry_column(node.column) end
  if node.query then return node.subLinkType == "EXISTS_SUBLINK" or inputs.can_carry_outputs(node.query) end
  if KEEPS_TYPE[node.tag] or (node.funcname and POLYMORPHIC[tree.builtin_name(node.funcname)]) then
    for _, child in ipairs(node) do
      if not inputs.can_carry(child) then return false end
    end
  end
  return true
end

---@param column moonshard.Column
---@return boolean
function inputs.can_carry_column(column)
  if column.from then return inputs.can_carry_column(column.from) end
  return inputs.can_carry(column.expression)
end

---@param query moonshard.Query
---@return boolean
function inputs.can_carry_outputs(query)
  if query.arms then return inputs.can_carry_outputs(query.arms[1]) end
  for _, output in ipairs(query.outputs) do
    if not inputs.can_carry_column(output) then return false end
  end
  return true
end

---Whether some value of the statement may have a collation other than its type's.
---@param statement moonshard.Statement
---@return boolean
function inputs.has_collations(statement)
  for _, item in ipairs(statement.tables) do
    for _, column in ipairs(item.columns) do
      if column.used and column.definition and column.definition.collation then return true end
    end
  end
  return tree.find(statement.root, function(node)
    return node.tag == "CollateClause" or (node.typeName and node.typeName.names[1].sval == "name")
  end) ~= nil
end

local function is_own_type(definition)
  return definition.domain or (definition.type_oid or 0) >= catalog.FIRST_USER_OID
end

---Whether a node calls a user's function, or names a type that is not built in.
---@param node moonshard.Node
---@return boolean
function inputs.may_give_own_type(node)
  if node.routine then return not node.routine.builtin end
  return node.tag == "TypeName" and not row_type.is_built_in(node)
end

---@param item moonshard.Item a table
---@return boolean any of the columns that are used has a type or a collation that may not be built in
function inputs.has_own_columns(item)
  for _, column in ipairs(item.columns) do
    local definition = column.used and column.definition
    if definition and (definition.collation or definition.enum or is_own_type(definition)) then return true end
  end
  return false
end

---Whether some value of the statement may be of a domain, or be a field with a collation. Results describe neither.
---@param statement moonshard.Statement after `query_properties.find`
---@return boolean
function inputs.has_own_types(statement)
  for _, item in ipairs(statement.tables) do
    for _, column in ipairs(item.columns) do
      local definition = column.used and not (column.definition or {}).enum and column.definition
      if definition and is_own_type(definition) then return true end
    end
  end
  return tree.find(statement.root, inputs.may_give_own_type) ~= nil
end

---A user's function or type may exist on only some of the data sources, and a volatile function would run on each.
---@param node moonshard.Node
---@return boolean
function inputs.needs_one_server(node)
  return node.routine and node.routine.volatile or inputs.may_give_own_type(node)
end

---@param query moonshard.Query
---@return boolean locks it or a subquery has FOR UPDATE or FOR SHARE
function inputs.locks_rows(query)
  local found = query.node.lockingClause ~= nil
  for _, child in ipairs(query.children) do
    found = found or inputs.locks_rows(child)
  end
  return found
end

---Whether two reads of a table under one snapshot give the same rows. A view, a sample or a policy may not.
---@param item moonshard.Item
---@return boolean
function inputs.can_read_twice(item)
  local relation = item.relation
  if not relation or relation.row_security or item.sampled or item == item.query.target then return false end
  return relation.kind == "r" or relation.kind == "p" or relation.kind == "m"
end

return inputs
