-- Tells which columns are the same column, seen through joins and subqueries, and which can be keys.
local all = require("moonshard.util.collections").all
local canonical = require "moonshard.key.canonical"
local query_properties = require "moonshard.sql.query_properties"

local columns = {}

local function is_window(node)
  return node.over ~= nil
end

---Whether a filter on a query's plain outputs can be applied to its input instead.
---In `SELECT * FROM (SELECT id FROM t) s WHERE id = 1` it can. With LIMIT or a window inside, the answer would change.
---@param query moonshard.Query?
---@return boolean
function columns.is_transparent(query)
  if not query or query.kind ~= "select" then return false end
  if query.transparent == nil then
    local shared = query.cte and (query.cte.recursive or #query.cte.readers ~= 1)
    local picks = query_properties.is_limited(query) or query_properties.has_distinct_on(query)
    local has_window = query_properties.any_own(query.node, is_window)
    query.transparent = not (shared or picks or has_window or query_properties.has_grouping_sets(query))
  end
  return query.transparent
end

---@param column moonshard.Column
---@return string? family of a table column whose `=` is equality of canonical keys; "any" with no catalog
function columns.family(column)
  local definition = column.definition
  if not definition then return column.stored and "any" end
  return definition.deterministic ~= false and canonical.family(definition.type) or nil
end

---@param a moonshard.Column
---@param b moonshard.Column
---@return boolean
function columns.are_comparable(a, b)
  local first, second = columns.family(a), columns.family(b)
  return first ~= nil and second ~= nil and (first == second or first == "any" or second == "any")
end

local function passes_on(column)
  local item, from = column.item, column.from
  if not from then return nil end
  if column.sides then
    -- Each side is followed once, or a chain of joins with USING would take exponential time.
    local left, right = columns.base(column.sides[1]), columns.base(column.sides[2])
    return columns.are_comparable(left, right) and (from == column.sides[1] and left or right) or nil
  end
  if not item or not item.body then return from end
  local inner = from.from
  return columns.is_transparent(item.body) and inner and inner.item.query == item.body and inner or nil
end

---@param column moonshard.Column
---@return moonshard.Column base the innermost column that a filter on this one also filters
function columns.base(column)
  local inner = passes_on(column)
  return inner and columns.base(inner) or column
end

---@param node moonshard.Node?
---@return moonshard.Column?
function columns.of(node)
  return node and node.tag == "ColumnRef" and node.column and columns.base(node.column) or nil
end

---@param item moonshard.Item a table
---@param name string
---@return moonshard.Column?
function columns.stored(item, name)
  for _, column in ipairs(item.columns) do
    if column.stored == name then return column end
  end
end

---@param type_name string
---@return boolean
function columns.is_text(type_name)
  return canonical.family(type_name) == "text"
end

local WITHOUT_EQUALITY = {}
for name in ("box circle json jsonpath line lseg path pg_snapshot point polygon txid_snapshot xml"):gmatch("%S+") do
  WITHOUT_EQUALITY[name], WITHOUT_EQUALITY["_" .. name] = true, true
end

---@param column moonshard.Column
---@return boolean lacks it cannot be a key of GROUP BY
function columns.lacks_equality(column)
  return column.definition ~= nil and WITHOUT_EQUALITY[column.definition.type] == true
end

-- Adds the columns that a key of GROUP BY puts in every grouping set.
local function add_grouped(statement, query, key, grouped)
  if key.row_format == "COERCE_IMPLICIT_CAST" then
    for _, part in ipairs(key.args) do add_grouped(statement, query, part, grouped) end
  elseif key.kind == "GROUPING_SET_SETS" then
    local sets_with = {}
    for _, set in ipairs(key.content) do
      for column in pairs(add_grouped(statement, query, set, {})) do
        sets_with[column] = (sets_with[column] or 0) + 1
        if sets_with[column] == #key.content then grouped[column] = true end
      end
    end
  elseif key.tag ~= "GroupingSet" then
    local output = query_properties.output_of(statement, query, key) or key.likely_output
    local column = output and output.from or not output and key.column or nil
    while column do
      grouped[column] = true
      column = column.item.kind == "join" and (column.from or column.likely_from) or nil
    end
  end
  return grouped
end

local function grouped_columns(statement, query)
  local grouped = {}
  for _, key in ipairs(query.node.groupClause or {}) do add_grouped(statement, query, key, grouped) end
  return grouped
end

---Whether PostgreSQL allows an ungrouped column because GROUP BY has its table's primary key: SELECT name GROUP BY id.
---@param statement moonshard.Statement
---@param query moonshard.Query
---@param column moonshard.Column
---@return boolean
function columns.depends_on_groups(statement, query, column)
  local item, grouped = column.item, grouped_columns(statement, query)
  local key = item and item.relation and item.relation.primary_key
  if not item or not key or item.query ~= query then return false end
  return all(key, function(name) return grouped[columns.stored(item, name)] end)
end

return columns
