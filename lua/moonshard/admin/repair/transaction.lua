-- One transaction of `verify --repair`. It locks each table that it uses against writers, though not readers: a write
-- that ran beside a move could miss the row on both nodes. It disables the user's triggers, since a repair must store
-- rows exactly as they are.
local Upkeep = require "moonshard.exec.lookup_index.upkeep"
local catalog = require "moonshard.catalog"
local common_sql = require "moonshard.admin.common_sql"
local directory = require "moonshard.topology.directory"
local directory_reader = require "moonshard.exec.directory.reader"
local errors = require "moonshard.util.errors"
local introspect = require "moonshard.exec.catalog.introspect"
local map = require("moonshard.util.collections").map
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"
local table_locks = require "moonshard.exec.locks.tables"

---@class moonshard.RepairTransaction
---@field rules moonshard.Rules
---@field private session moonshard.Session
---@field private relations table<moonshard.Table, moonshard.Relation> of the locked tables
---@field private is_locked table<moonshard.Table, true>
---@field private is_quiet table<moonshard.DataNode, true> its triggers are disabled
---@field package enabling moonshard.SourceSql[]
local Transaction = {}
Transaction.__index = Transaction

local TRIGGERS = [[
SELECT tgname, tgenabled FROM pg_catalog.pg_trigger WHERE tgrelid = pg_catalog.to_regclass($1) AND NOT tgisinternal
  AND tgenabled IN ('O', 'A') AND NOT pg_catalog.starts_with(tgname, 'moonshard_')]]

local function must(session, sql)
  local answer, message, sqlstate = session:raw(sql)
  if not answer then error(errors.new(assert(sqlstate), assert(message)), 0) end
end

---@param logical moonshard.Table
---@param node moonshard.DataNode
---@return string sql
function Transaction.name(logical, node)
  return quote.qualified(logical.schema, node.table)
end

---@param source string
---@param sql string
---@param params? table
---@return { columns: { name: string }[], rows: any[][] }
function Transaction:read(source, sql, params)
  return result.raw(self.session.dispatcher:run({ { source = source, sql = sql, params = params } })[1])
end

---@param logical moonshard.Table
---@return moonshard.Relation? relation nil if there is no such table
function Transaction:find(logical)
  return self.relations[logical]
    or introspect.catalog(self.session.dispatcher, self.rules, catalog.new()):get(logical.schema, logical.name)
end

---@param logical moonshard.Table
---@param node moonshard.DataNode
---@return boolean exists false for one that is made on first use, and has not been
function Transaction:exists(logical, node)
  return not node.dynamic or self:read(node.source, "SELECT WHERE pg_catalog.to_regclass($1) IS NOT NULL",
    { Transaction.name(logical, node) }).rows[1] ~= nil
end

---Goes through the engine, which refuses rules that are not those that the databases have recorded.
---@private
---@param tables moonshard.Table[]
function Transaction:take_locks(tables)
  local names, units, is_set = {}, {}, {}
  for i, logical in ipairs(tables) do
    names[i], self.is_locked[logical] = quote.qualified(logical.schema, logical.name), true
    for _, source in ipairs(logical.sources) do
      if not is_set[source] then
        units[#units + 1] = { source = source, sql = common_sql.SET_FORMATS }
        -- PostgreSQL cannot enable a table's triggers again while a check on it is deferred.
        units[#units + 1] = { source = source, sql = "SET CONSTRAINTS ALL IMMEDIATE" }
      end
      is_set[source] = true
    end
  end
  must(self.session, ("LOCK TABLE %s IN EXCLUSIVE MODE"):format(table.concat(names, ", ")))
  self.session.dispatcher:run(units)
end

---@param logical moonshard.Table
---@return moonshard.Relation
function Transaction:lock(logical)
  if self.relations[logical] then return self.relations[logical] end
  if not self.is_locked[logical] then self:take_locks { logical } end
  self.session.generation.records:check(self.session.dispatcher, logical, logical.schema)
  local relation = assert(self:find(logical))
  if relation.relatives then
    errors.refuse('table "%s" has partitions or inheritance, so its rows must be repaired by hand', logical.name)
  end
  self.relations[logical] = relation
  return relation
end

---Takes the locks of several tables, all or none. One by one, they would deadlock with transactions that write to
---those tables in another order.
---@param tables moonshard.Table[]
---@param timeout string
---@param first moonshard.SourceSql[] take other locks, which must not be held while the tables are waited for
function Transaction:lock_all(tables, timeout, first)
  must(self.session, "SET LOCAL lock_timeout = " .. quote.string(timeout))
  local locks = { mode = "EXCLUSIVE", first = first }
  for _, logical in ipairs(tables) do
    for _, node in ipairs(logical.nodes) do
      locks[#locks + 1] = self:exists(logical, node)
        and { source = node.source, schema = logical.schema, table = node.table, name = logical.name } or nil
    end
  end
  table_locks.with(self.session.dispatcher, locks, false, function() return true end)
  if tables[1] then self:take_locks(tables) end
end

---Call once a table is locked.
---@return boolean
function Transaction:is_resharding()
  return self.session.generation.records.watch.is_active == true
end

---@private
function Transaction:disable_triggers(logical, node)
  local name, units = Transaction.name(logical, node), {}
  for i, row in ipairs(self:read(node.source, TRIGGERS, { name }).rows) do
    local function unit(action)
      return { source = node.source, sql = ("ALTER TABLE %s %s TRIGGER %s"):format(name, action, quote.name(row[1])) }
    end
    units[i] = unit "DISABLE"
    table.insert(self.enabling, unit(row[2] == "A" and "ENABLE ALWAYS" or "ENABLE"))
  end
  if units[1] then self.session.dispatcher:run(units, true) end
  self.is_quiet[node] = true
end

---@param logical moonshard.Table
---@param node moonshard.DataNode
---@param statements { sql: string, params: table }[]
---@param expected integer the rows that they must change in all; a rewrite rule could make it fewer
function Transaction:write(logical, node, statements, expected)
  if not self.is_quiet[node] then self:disable_triggers(logical, node) end
  local units, changed = {}, 0
  for i, each in ipairs(statements) do units[i] = { source = node.source, sql = each.sql, params = each.params } end
  for _, cursor in ipairs(self.session.dispatcher:run(units, true)) do changed = changed + (cursor.count or 0) end
  if changed ~= expected then
    errors.refuse("%s.%s changed %d rows in place of %d", node.source, node.table, changed, expected)
  end
end

---One write of `write_together`. Its SQL is the parts, with one of the params between each two.
---@alias moonshard.RepairWrite { table: moonshard.Table, node: moonshard.DataNode, parts: string[], params: table }

---Runs the writes of each data source as one statement. Foreign keys are checked at its end, so the rows may refer to
---each other in any order.
---@param writes moonshard.RepairWrite[]
---@param expected integer the rows that they must change in all
function Transaction:write_together(writes, expected)
  local units, unit_on, changed = {}, {}, 0
  for _, write in ipairs(writes) do
    if not self.is_quiet[write.node] then self:disable_triggers(write.table, write.node) end
    local source, sql = write.node.source, { write.parts[1] }
    if not unit_on[source] then
      unit_on[source] = { source = source, params = {}, queries = {}, counts = {} }
      units[#units + 1] = unit_on[source]
    end
    local unit = unit_on[source]
    for i, value in ipairs(write.params) do
      table.insert(unit.params, value)
      sql[i + 1] = "$" .. #unit.params .. write.parts[i + 1]
    end
    local name = "moonshard_write_" .. #unit.queries
    table.insert(unit.queries, ("%s AS (%s RETURNING 1)"):format(name, table.concat(sql)))
    table.insert(unit.counts, ("(SELECT pg_catalog.count(*) FROM %s)"):format(name))
  end
  for _, unit in ipairs(units) do
    unit.sql = ("WITH %s SELECT %s"):format(table.concat(unit.queries, ", "), table.concat(unit.counts, " + "))
  end
  for _, cursor in ipairs(units[1] and self.session.dispatcher:run(units, true) or {}) do
    changed = changed + tonumber(result.first_column(cursor)[1])
  end
  if changed ~= expected then errors.refuse("a move changed %d rows in place of %d", changed, expected) end
end

---@param relation moonshard.Relation
---@param columns { name: string }[] of a result
---@param row any[]
---@param first integer where `*` begins in it
---@return string[] names of the columns that can be written
---@return any[] values
function Transaction.stored_values(relation, columns, row, first)
  local names, values = {}, {}
  for i = first, #columns do
    local column = relation.column_named[columns[i].name]
    if not (column and column.generated) then names[#names + 1], values[#values + 1] = columns[i].name, row[i] end
  end
  return names, values
end

---@param table_name string SQL
---@param names string[]
---@param values any[]
---@return { sql: string, params: table }
function Transaction.insertion(table_name, names, values)
  local list, marks = {}, {}
  for i, name in ipairs(names) do list[i], marks[i] = quote.name(name), "$" .. i end
  return { params = values, sql = ("INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE VALUES (%s)")
    :format(table_name, table.concat(list, ", "), table.concat(marks, ", ")) }
end

---Calls `fn` in a transaction, which is committed on all data sources or on none.
---@generic T
---@param engine moonshard.Engine
---@param fn fun(transaction: moonshard.RepairTransaction): T
---@param lock_timeout? string
---@param schema? string takes the place of the search path
---@return T? answer
---@return moonshard.Error? failure
function Transaction.run(engine, fn, lock_timeout, schema)
  local session = engine:session()
  local ok, answer = errors.try(function()
    if schema then must(session, "SET search_path = " .. quote.name(schema)) end
    must(session, "BEGIN ISOLATION LEVEL READ COMMITTED")
    must(session, "SET LOCAL lock_timeout = " .. quote.string(lock_timeout or "30s"))
    local rules = session.generation.rules
    local self = setmetatable({ session = session, rules = rules, relations = {}, is_locked = {}, is_quiet = {},
      enabling = {} }, Transaction)
    -- No row may follow an entry whose copies differ, since the repair of that entry may be yet to come.
    local copies = map(rules.source_names, function(source) return directory_reader.on(session.dispatcher, source) end)
    local entries = directory_reader.scope(table.remove(copies), copies)
    local function work() return directory.within(entries, fn, self) end
    local function with_upkeep() return Upkeep.run({ call = { session = session } } --[[@as any]], work) end
    local worked, outcome = session.dispatcher:try_with({}, rules.lookup_indexes and with_upkeep or work)
    if not worked then error(outcome, 0) end
    if self.enabling[1] then session.dispatcher:run(self.enabling, true) end
    must(session, "COMMIT")
    return outcome
  end)
  session:close()
  if ok then return answer end
  return nil, answer
end

return Transaction
