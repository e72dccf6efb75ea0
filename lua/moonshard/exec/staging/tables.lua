-- The work tables in which a staged INSERT's rows wait, one beside each node, and the SQL that fills and reads them:
--   INSERT INTO t_0 (a) VALUES (1), (2) ON CONFLICT ...
--   ->  INSERT INTO rows VALUES (1), (2), and later INSERT INTO t_0 (a) SELECT a FROM rows ORDER BY ... ON CONFLICT ...
local Statement = require "moonshard.sql.statement"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"
local shape = require "moonshard.ffi.shape"
local tree = require "moonshard.sql.tree"
local work_tables = require "moonshard.exec.spool.work_tables"

local tables = {}

local CREATE = "CREATE UNLOGGED TABLE %s AS SELECT %s FROM %s WITH NO DATA"
local ADD_ORDINAL = "ALTER TABLE %s ADD moonshard_ordinal pg_catalog.int8 GENERATED ALWAYS AS IDENTITY"
local KEEP_RETURNED = "CREATE UNLOGGED TABLE %s AS WITH moonshard_written (%s) AS (%s) "
  .. "SELECT *, pg_catalog.row_number() OVER () AS n FROM moonshard_written"
local REWRITTEN = "a decorator has rewritten the INSERT into %s in such a way that its rows cannot be sent in batches"

---@class moonshard.StagedTable
---@field source string
---@field node_name string the physical table that its rows are for
---@field name string as SQL
---@field given string the node's columns that it has values for, as SQL; empty for the first ones
---@field columns string its own

---What an INSERT kept of each row that it wrote.
---@class moonshard.ReturnedTable
---@field source string
---@field name string
---@field columns string

---@class moonshard.StagedTables
---@field [integer] moonshard.StagedTable
---@field private dispatcher moonshard.Dispatcher
---@field private schema_on table<string, string> by source
---@field private returned moonshard.ReturnedTable[]
local Tables = {}
Tables.__index = Tables

---@param dispatcher moonshard.Dispatcher in a transaction
---@param logical moonshard.Table
---@return moonshard.StagedTables? tables nil if the role may create none on one of the table's sources
function tables.open(dispatcher, logical)
  local schema_on = {}
  for _, source in ipairs(logical.sources) do
    schema_on[source] = work_tables.schema(dispatcher, source)
    if not schema_on[source] then return nil end
  end
  return setmetatable({ dispatcher = dispatcher, schema_on = schema_on, returned = {} }, Tables)
end

local function numbered(count)
  local names = {}
  for i = 1, count do names[i] = "c" .. i end
  return table.concat(names, ", ")
end

local function says_default(statement, list)
  shape.ensure(statement.text)
  for i = 0, shape.state.cell_count - 1 do
    if shape.state.cells[i].kind == shape.DEFAULT then return true end
  end
  return tree.find(list, tree.is_default) ~= nil
end

-- Cuts a node's INSERT around its VALUES list.
local function cut(sql)
  local statement = assert(Statement.parse(sql))
  local root, whole = statement.root, statement:whole()
  local list, names = root.selectStmt, {}
  if not (list and list.valuesLists) or says_default(statement, list) then
    errors.refuse(REWRITTEN, root.relation.relname)
  end
  -- The table or its alias may be called "values" too. The keyword is the last one ahead of the list.
  local first = statement:span(list.valuesLists[1].items[1]).first
  while statement.depth[first] > 0 or statement:word(first) ~= "values" do first = first - 1 end
  local last = first
  repeat last = statement.partner[last + 1] + 1 until statement.tokens.kind[last] ~= ","
  for i, column in ipairs(root.cols or {}) do names[i] = quote.name(column.name) end
  local from, to = statement:start_of(first), statement:stop_of(last - 1)
  return {
    relation = root.relation, given = table.concat(names, ", "), width = #list.valuesLists[1].items,
    head = sql:sub(1, from), values = sql:sub(from + 1, to), tail = sql:sub(to + 1, statement:stop_of(whole.last)),
  }
end

---@private
---@return moonshard.StagedTable?
function Tables:find(source, node_name, given)
  for _, staged in ipairs(self) do
    if staged.source == source and staged.node_name == node_name then
      if staged.given ~= given then errors.refuse(REWRITTEN, node_name) end
      return staged
    end
  end
end

---Makes a node's table on first use. Its columns have the types of the node's, and no constraints.
---@param source string
---@param relation { schemaname: string?, relname: string } the node
---@param given string
---@param width? integer how many columns it has, if none are named
---@return moonshard.StagedTable
function Tables:of(source, relation, given, width)
  local staged = self:find(source, relation.relname, given)
  if staged then return staged end
  local name, columns = work_tables.new_name(self.schema_on[source]), given == "" and numbered(width) or given
  local from = quote.qualified(relation.schemaname, relation.relname)
  if given == "" then from = ("%s AS node (%s)"):format(from, columns) end
  self.dispatcher:run({
    { source = source, sql = CREATE:format(name, columns, from) },
    { source = source, sql = ADD_ORDINAL:format(name) },
  }, true)
  self[#self + 1] = { source = source, node_name = relation.relname, name = name, given = given, columns = columns }
  return self[#self]
end

---Puts the rows of the nodes' INSERT statements into the work tables.
---@param units moonshard.SourceSql[]
function Tables:add(units)
  local inserts = {}
  for i, unit in ipairs(units) do
    local parts = cut(unit.sql)
    local staged = self:of(unit.source, parts.relation, parts.given, parts.width)
    inserts[i] = { source = unit.source, sql = ("INSERT INTO %s %s"):format(staged.name, parts.values) }
  end
  if inserts[1] then self.dispatcher:run(inserts, true) end
end

---Call after a rollback that has undone the newest tables.
---@param count integer how many there were at the savepoint
function Tables:keep_first(count)
  for i = #self, count + 1, -1 do self[i] = nil end
end

---Call ahead of the nodes' INSERT statements, since an earlier try may have been undone.
function Tables:forget_returned()
  self.returned = {}
end

---Makes a node's INSERT take the staged rows in place of its own.
---@param unit moonshard.SourceSql changed in place
---@param width integer how many columns it returns; they stay on the server
---@return moonshard.ReturnedTable? returned
function Tables:redirect(unit, width)
  local parts = cut(unit.sql)
  local staged = assert(self:find(unit.source, parts.relation.relname, parts.given))
  unit.sql = ("%sSELECT %s FROM %s ORDER BY moonshard_ordinal%s")
    :format(parts.head, staged.columns, staged.name, parts.tail)
  if width == 0 then return nil end
  local returned = { source = unit.source, name = work_tables.new_name(self.schema_on[unit.source]),
    columns = numbered(width) }
  unit.sql = KEEP_RETURNED:format(returned.name, returned.columns, unit.sql)
  table.insert(self.returned, returned)
  return returned
end

---After a failure, the rollback does this.
function Tables:drop()
  local units = {}
  for _, list in ipairs { self, self.returned } do
    for _, each in ipairs(list) do units[#units + 1] = { source = each.source, sql = "DROP TABLE " .. each.name } end
  end
  if units[1] then self.dispatcher:run(units, true) end
end

return tables
