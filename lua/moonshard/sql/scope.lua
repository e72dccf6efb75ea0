-- Looks up what a column reference means, by PostgreSQL's rules of visibility.
local tree = require "moonshard.sql.tree"

---Something that FROM reads: a table, subquery, WITH query, function or join.
---@class moonshard.Item
---@field kind "table"|"subquery"|"cte"|"function"|"join"|"excluded"
---@field node moonshard.Node
---@field query moonshard.Query the query whose FROM holds it
---@field name? string the name that qualifies its columns
---@field columns moonshard.Column[]
---@field open? boolean it may have columns besides those listed
---@field named? boolean the statement refers to it by name
---@field named_bare? boolean it does so without a schema
---@field hidden? boolean somewhere only its schema tells it from another item of its name
---@field captured? boolean of a table: a WITH query in scope has the name of one of its physical tables
---@field by_position? boolean its own or a join's column aliases count its columns
---@field whole_row? boolean the statement uses its rows as values
---@field system_column? string one that the statement reads, such as ctid
---@field body? moonshard.Query of a subquery or WITH query
---@field cte? table
---@field left? moonshard.Item of a join, like the three below
---@field right? moonshard.Item
---@field join? "inner"|"left"|"right"|"full"
---@field merged? moonshard.Column[][] the pairs of columns that USING or NATURAL compares
---@field index? integer of a table, like those below: its place in `statement.tables`
---@field table? moonshard.Table
---@field relation? moonshard.Relation
---@field has_before_trigger? boolean of a target: the stored row may differ from what the statement gives
---@field may_skip_row? boolean of a target: such a trigger may return NULL
---@field runs_user_code? boolean the statement runs a user's function or trigger
---@field parent_link? moonshard.ParentLink of a child table
---@field placed_as? moonshard.StoredColumn the parent's column, when a child's key must be hashed in its type
---@field name_span? moonshard.Span the table's name, with its schema
---@field span? moonshard.Span the same with ONLY or `*`
---@field sampled? boolean it has a TABLESAMPLE clause
---@field [string] any

---@class moonshard.Column
---@field name string
---@field item? moonshard.Item nil for a query's output
---@field from? moonshard.Column the column that it passes on unchanged
---@field stored? string of a table: its name there, whatever alias it has
---@field definition? table of a table: the catalog's entry
---@field expression? moonshard.Node of an output
---@field target? moonshard.Node of an output: its entry in the select list
---@field sides? moonshard.Column[] of a merged join column
---@field proposed? moonshard.Column of `excluded`: the target's column
---@field likely_from? moonshard.Column of one merged with an unknown column: `from`, if their types agree
---@field used? boolean

---@class moonshard.Scope
---@field query moonshard.Query
---@field parent? moonshard.Scope
---@field items moonshard.Item[] those whose columns need no qualifier
---@field ctes? table<string, table>

local scope = {}

---@param column moonshard.Column
function scope.use(column)
  if column.used then return end
  column.used = true
  for _, side in ipairs(column.sides or { column.from }) do
    scope.use(side)
  end
end

---Marks every column as needed, known or not.
---@param item moonshard.Item
function scope.use_all(item)
  for _, column in ipairs(item.columns) do
    scope.use(column)
  end
  if item.kind == "join" and item.open then
    scope.use_all(item.left)
    scope.use_all(item.right)
  end
end

---@param item moonshard.Item
---@param name string
---@return moonshard.Column? column
---@return boolean ambiguous
function scope.column_of(item, name)
  local found
  for _, column in ipairs(item.columns) do
    if column.name == name then
      if found then
        scope.use(found)
        scope.use(column)
        return nil, true
      end
      found = column
    end
  end
  return found, false
end

local function find_named(item, name, schema)
  if item.name == name then
    if not schema then return item end
    local stored = item.node.schemaname or (item.relation and item.relation.schema) or schema
    if item.kind == "table" and not item.node.alias and stored == schema then return item end
  end
  if item.kind ~= "join" or item.node.alias then return nil end
  if item.using_alias and item.using_alias.name == name then return item.using_alias end
  return find_named(item.left, name, schema) or find_named(item.right, name, schema)
end

---@param level moonshard.Scope?
---@param name string
---@param schema? string
---@return moonshard.Item?
function scope.item_named(level, name, schema)
  while level do
    for _, item in ipairs(level.items) do
      local found = find_named(item, name, schema)
      if found then return found end
    end
    level = level.parent
  end
end

---@param level moonshard.Scope
---@param name string
---@return moonshard.Column? column among this level's own items
---@return boolean uncertain it is ambiguous, or an item with unknown columns may have it
function scope.column_at(level, name)
  local found, uncertain = nil, false
  level.query.statement:spend(#level.items)
  for _, item in ipairs(level.items) do
    local column, ambiguous = scope.column_of(item, name)
    if column and found then
      scope.use(found)
      scope.use(column)
      return nil, true
    end
    found, uncertain = found or column, uncertain or ambiguous or item.open == true
  end
  return found, uncertain and not found
end

local function mark_correlated(level, owner)
  local query = level.query
  while query and query ~= owner do
    query.correlated = true
    query = query.parent
  end
end

local function bind_row(level, reference, item, is_value)
  reference.item, item.named = item, true
  item.whole_row = item.whole_row or is_value
  scope.use_all(item)
  mark_correlated(level, item.query)
end

-- Since PostgreSQL 18, RETURNING can call the written row `old` or `new`. What WHERE says of that row holds for at
-- most one of the two, so they stay unbound. But a subquery that reads them cannot run ahead of the write.
local function note_old_or_new(level, name)
  if name ~= "old" and name ~= "new" then return end
  local write = level.query
  while write and not (write.target and write.node.returningList) do write = write.parent end
  if write then mark_correlated(level, write) end
end

local SYSTEM_COLUMNS = { cmax = true, cmin = true, ctid = true, tableoid = true, xmax = true, xmin = true }

-- A join hides the system columns of its tables.
local function bind_system_column(level, outer, name)
  for _, item in ipairs(outer.items) do
    if item.kind == "table" and not item.open then
      item.system_column = name
      mark_correlated(level, outer.query)
      return true
    end
  end
  return false
end

local function bind_unqualified(level, reference, name)
  local outer, doubtful = level, false
  while outer do
    local column, uncertain = scope.column_at(outer, name)
    if column then
      scope.use(column)
      mark_correlated(level, outer.query)
      reference.column = not doubtful and column or nil
      return
    end
    if SYSTEM_COLUMNS[name] and not doubtful and bind_system_column(level, outer, name) then return end
    if uncertain then mark_correlated(level, outer.query) end
    outer, doubtful = outer.parent, doubtful or uncertain
  end
  local item = scope.item_named(level, name)
  if not item then return note_old_or_new(level, name) end
  item.named_bare = true
  bind_row(level, reference, item, true)
end

---Sets `column` on a reference to a known column, and `item` on one that names a FROM item.
---@param level moonshard.Scope
---@param reference moonshard.Node
---@param expands? boolean a star here becomes a list of columns
function scope.bind(level, reference, expands)
  local names = tree.names(reference.fields)
  local count = #names
  if count == 1 then return bind_unqualified(level, reference, names[1]) end
  local item = scope.item_named(level, names[count - 1], names[count - 2])
  if not item then return note_old_or_new(level, names[1]) end
  item.named_bare = item.named_bare or count == 2
  item.hidden = item.hidden or scope.item_named(level, item.name) ~= item and count > 2
  if tree.is_star(reference) then return bind_row(level, reference, item, not expands) end
  local column = scope.column_of(item, names[count])
  if not column and item.kind == "table" and SYSTEM_COLUMNS[names[count]] then item.system_column = names[count] end
  -- `t.f` calls the function f on the row when t has no such column.
  if not column then return bind_row(level, reference, item, not item.open) end
  reference.column, reference.item, item.named = column, item, true
  scope.use(column)
  mark_correlated(level, item.query)
end

---@param level moonshard.Scope
---@param name string
---@return table? cte the WITH query that hides any table of this name
function scope.cte_named(level, name)
  local outer = level
  while outer and not (outer.ctes and outer.ctes[name]) do
    outer = outer.parent
  end
  if not outer then return nil end
  local query = level.query
  while query and query ~= outer.query do
    query.reads_outer_cte = true
    query = query.parent
  end
  return outer.ctes[name]
end

---@param level moonshard.Scope?
---@param names table<string, any>
---@return boolean found a WITH query in scope has one of these names
function scope.has_cte_among(level, names)
  while level do
    for name in pairs(level.ctes or {}) do
      if names[name] then return true end
    end
    level = level.parent
  end
  return false
end

return scope
