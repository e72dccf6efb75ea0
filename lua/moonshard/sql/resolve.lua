-- Resolves the names of a SELECT, INSERT, UPDATE, DELETE or MERGE into queries, items and columns.
local errors = require "moonshard.util.errors"
local items = require "moonshard.sql.items"
local labels = require "moonshard.sql.labels"
local scope = require "moonshard.sql.scope"
local tree = require "moonshard.sql.tree"

local NONE = {}
-- The first is PostgreSQL's own bound on a select list with its sort and group keys.
local MAX_ENTRIES, MAX_TABLES, MAX_QUERIES = 1664, 2500, 10000
local BOUNDED_LISTS = { "targetList", "returningList", "sortClause", "groupClause", "distinctClause" }

---@class moonshard.Query
---@field kind "select"|"values"|"set"|"insert"|"update"|"delete"|"merge"
---@field node moonshard.Node
---@field statement moonshard.Statement
---@field parent? moonshard.Query
---@field children moonshard.Query[]
---@field from moonshard.Item[] for a write, its target comes first
---@field outputs moonshard.Column[] the select list or RETURNING, with stars expanded
---@field open? boolean some outputs are unknown
---@field sublinks moonshard.Node[] its subqueries in expressions, those in FROM aside
---@field ctes table[] its WITH queries: `node`, `body` and `readers`
---@field arms? moonshard.Query[] of a set operation
---@field target? moonshard.Item of a write
---@field source? moonshard.Query of an INSERT
---@field holder? moonshard.Item the FROM subquery that it is the body of
---@field correlated? boolean it reads columns of a query around it
---@field repeats? moonshard.Query an earlier subquery of its parent that has the same text
---@field reads_outer_cte? boolean
---@field first_table integer it and its subqueries hold `statement.tables[first_table .. last_table]`
---@field last_table integer
---@field [string] any

---@class moonshard.Resolver
---@field statement moonshard.Statement
---@field rules moonshard.Rules
---@field catalog moonshard.Catalog
local Resolver = {}
Resolver.__index = Resolver

local WRITES = { InsertStmt = "insert", UpdateStmt = "update", DeleteStmt = "delete", MergeStmt = "merge" }

---@param node moonshard.Node?
---@param level moonshard.Scope
---@param sublinks? moonshard.Node[] where to list the subqueries found
function Resolver:expression(node, level, sublinks)
  if not node then return end
  sublinks = sublinks or level.query.sublinks
  if node.tag == "ColumnRef" then
    scope.bind(level, node)
    table.insert(self.statement.references, node)
  elseif node.tag == "SubLink" then
    self:expression(node.testexpr, level, sublinks)
    node.query = self:query(node.subselect, level)
    node.query.sublink, sublinks[#sublinks + 1] = node, node
  else
    for i = 1, #node do
      self:expression(node[i], level, sublinks)
    end
  end
end

function Resolver:expressions(list, level)
  for _, node in ipairs(list or NONE) do
    self:expression(node, level)
  end
end

function Resolver:with(clause, level)
  if not clause then return level end
  local query = level.query
  local visible = { query = query, parent = level, items = {}, ctes = {} }
  for i, node in ipairs(clause.ctes) do
    query.ctes[i] = { node = node, readers = {}, recursive = clause.recursive }
    if clause.recursive then visible.ctes[node.ctename] = query.ctes[i] end
  end
  for _, cte in ipairs(query.ctes) do
    cte.body = self:query(cte.node.ctequery, visible)
    cte.body.cte, visible.ctes[cte.node.ctename] = cte, cte
  end
  return visible
end

function Resolver:from(list, level)
  local from = level.query.from
  for _, node in ipairs(list or NONE) do
    from[#from + 1] = items.build(self, node, level, from)
  end
  return { query = level.query, parent = level, items = from }
end

function Resolver:star(target, level)
  local query, reference = level.query, target.val
  local expanded = level.items
  if #reference.fields > 1 then
    scope.bind(level, reference, true)
    expanded = { reference.item }
    query.open = query.open or not reference.item
  end
  table.insert(self.statement.references, reference)
  for _, item in ipairs(expanded) do
    scope.use_all(item)
    query.open = query.open or item.open
    self.statement:spend(#item.columns)
    for _, column in ipairs(item.columns) do
      table.insert(query.outputs, { name = column.name, from = column, target = target })
    end
  end
end

function Resolver:outputs(targets, level)
  local query = level.query
  for _, target in ipairs(targets or NONE) do
    local value = target.val
    if value.tag == "ColumnRef" and tree.is_star(value) then
      self:star(target, level)
    else
      self:expression(value, level)
      if tree.is_star(value) then
        query.open = true
      else
        local name, is_guess = labels.of(target)
        table.insert(query.outputs, { name = name, from = value.column, expression = value, target = target })
        query.open = query.open or is_guess or nil
      end
    end
  end
end

local function output_named(query, node)
  if node.tag ~= "ColumnRef" or #node.fields > 1 then return nil end
  for _, output in ipairs(query.outputs) do
    if output.name == node.fields[1].sval then return output end
  end
end

-- ORDER BY and DISTINCT ON prefer an output's name to an input's.
function Resolver:sort_key(node, level)
  node.output = output_named(level.query, node)
  if not node.output then self:expression(node, level) end
end

-- GROUP BY prefers an input's name to an output's.
function Resolver:group_key(node, level)
  if node.tag == "GroupingSet" or node.row_format == "COERCE_IMPLICIT_CAST" then
    for _, part in ipairs(node) do
      self:group_key(part, level)
    end
    return
  end
  local output = output_named(level.query, node)
  local input, uncertain = scope.column_at(level, output and output.name or "")
  if output and not input and not uncertain then
    node.output = output
  else
    -- It means the output unless a function in FROM has a column of that name, which only a server knows.
    node.likely_output = not input and output or nil
    self:expression(node, level)
  end
end

function Resolver:select(node, level)
  local query = level.query
  if node.larg then
    query.kind, query.arms = "set", { self:query(node.larg, level), self:query(node.rarg, level) }
    query.open = query.arms[1].open
    for i, output in ipairs(query.arms[1].outputs) do
      query.outputs[i] = { name = output.name }
    end
  elseif node.valuesLists then
    query.kind = "values"
    self:expressions(node.valuesLists, level)
    for i = 1, #node.valuesLists[1].items do
      query.outputs[i] = { name = "column" .. i }
      query.open = query.open or tree.is_star(node.valuesLists[1].items[i])
    end
  else
    level = self:from(node.fromClause, level)
    self:outputs(node.targetList, level)
    self:expression(node.whereClause, level)
    self:expression(node.havingClause, level)
    self:expressions(node.windowClause, level)
    for _, key in ipairs(node.groupClause or NONE) do
      self:group_key(key, level)
    end
    for _, key in ipairs(node.distinctClause or NONE) do
      self:sort_key(key, level)
    end
  end
  for _, sort in ipairs(node.sortClause or NONE) do
    self:sort_key(sort.node, level)
  end
  self:expressions({ node.limitCount }, level)
  self:expressions({ node.limitOffset }, level)
  for _, lock in ipairs(node.lockingClause or NONE) do
    for _, name in ipairs(lock.lockedRels or NONE) do
      local item = scope.item_named(level, name.relname)
      if item then item.named, item.named_bare = true, true end
    end
  end
end

function Resolver:conflict(clause, level)
  local target = level.query.target
  local excluded = { kind = "excluded", node = {}, name = "excluded", query = level.query, columns = {} }
  for i, column in ipairs(target.columns) do
    excluded.columns[i] = { name = column.name, item = excluded, proposed = column }
  end
  excluded.open = target.open
  self:expression(clause.infer, level)
  local both = { query = level.query, parent = level.parent, items = { target, excluded } }
  self:expressions(clause.targetList, both)
  self:expression(clause.whereClause, both)
end

-- In `UPDATE t SET a = 2 WHERE a = 1 RETURNING (SELECT ... WHERE u.a = t.a)`, the subquery sees 2, not 1.
-- So its `t.a` becomes a column of its own, to which `a = 1` does not apply.
local function separate_new_values(query)
  local changed = {}
  for _, assignment in ipairs(query.node.targetList) do
    changed[assignment.name] = true
  end
  local function separate(reference)
    local old = reference.tag == "ColumnRef" and reference.column
    if old and old.item == query.target and (changed[old.stored] or old.definition and old.definition.generated) then
      reference.column = { name = old.name, stored = old.stored, item = old.item, definition = old.definition }
    end
  end
  tree.walk(query.node.returningList, function(node)
    if node.subselect then tree.walk(node, separate) end
    return not node.subselect
  end)
end

function Resolver:write(node, level)
  local query = level.query
  query.target = items.table(self, node.relation, level)
  if node.selectStmt then query.source = self:query(node.selectStmt, level) end
  query.from[1] = query.target
  level = self:from(node.fromClause or node.usingClause or { node.sourceRelation }, level)
  if node.onConflictClause then self:conflict(node.onConflictClause, level) end
  self:expressions(node.targetList, level)
  for _, clause in ipairs(node.mergeWhenClauses or NONE) do
    -- WHEN NOT MATCHED sees only the source.
    local source_only = { query = query, parent = level.parent, items = { query.from[2] } }
    self:expression(clause, clause.matched and level or source_only)
  end
  self:expression(node.whereClause or node.joinCondition, level)
  self:outputs(node.returningList, level)
  if query.kind == "update" and node.returningList then separate_new_values(query) end
end

local function too_many_entries()
  errors.raise("too_many_columns", "target lists can have at most %d entries", MAX_ENTRIES)
end

local function check_size(statement, node)
  for _, name in ipairs(BOUNDED_LISTS) do
    if #(node[name] or NONE) > MAX_ENTRIES then too_many_entries() end
  end
  if #(node.fromClause or node.usingClause or NONE) > MAX_TABLES or #statement.tables > MAX_TABLES then
    errors.raise("too_complex", "the statement names tables more than %d times", MAX_TABLES)
  end
  if #statement.queries > MAX_QUERIES then
    errors.raise("too_complex", "the statement has over %d queries", MAX_QUERIES)
  end
end

---@param node moonshard.Node
---@param outer moonshard.Scope?
---@return moonshard.Query
function Resolver:query(node, outer)
  local statement, parent = self.statement, outer and outer.query
  local query = {
    kind = WRITES[node.tag] or "select",
    node = node,
    statement = statement,
    parent = parent,
    children = {},
    from = {},
    outputs = {},
    sublinks = {},
    ctes = {},
    first_table = #statement.tables + 1,
    last_table = 0,
  }
  table.insert(statement.queries, query)
  check_size(statement, node)
  if parent then table.insert(parent.children, query) end
  local level = self:with(node.withClause, { query = query, parent = outer, items = {} })
  if WRITES[node.tag] then
    self:write(node, level)
  else
    self:select(node, level)
  end
  query.last_table = #statement.tables
  check_size(statement, NONE)
  if #query.outputs > MAX_ENTRIES then too_many_entries() end
  return query
end

local resolve = {}

---@param node moonshard.Node
---@return boolean
function resolve.is_query(node)
  return node.tag == "SelectStmt" or WRITES[node.tag] ~= nil
end

---Fills the statement's `query`, `queries`, `tables` and `references`.
---@param statement moonshard.Statement
---@param node moonshard.Node the statement, or the one inside an EXPLAIN or a DDL statement
---@param rules moonshard.Rules
---@param catalog moonshard.Catalog
function resolve.statement(statement, node, rules, catalog)
  statement.queries, statement.tables, statement.references = {}, {}, {}
  statement.query = setmetatable({ statement = statement, rules = rules, catalog = catalog }, Resolver):query(node)
end

---Resolves a query inside DDL. The results go into a copy of the statement, since that is no query itself.
---@param statement moonshard.Statement
---@param node moonshard.Node
---@param rules moonshard.Rules
---@param catalog moonshard.Catalog
---@return moonshard.Statement copy
function resolve.embedded(statement, node, rules, catalog)
  local copy = setmetatable({}, { __index = statement })
  resolve.statement(copy, node, rules, catalog)
  return copy
end

return resolve
