-- The short check for a lone `INSERT INTO account VALUES (1, 'ann')`, whose unique values can be read from its text.
--
--   the row's source:    INSERT; lock the values; probe the other nodes there        and later COMMIT
--   then all the others: see that nobody has those locks; probe the nodes            in no transaction
--
-- Every writer of a value holds its lock on its own row's source until the row is visible, and takes that lock before
-- it looks elsewhere. So of two rivals, at least one meets the other's lock or row. Nothing here waits for a value's
-- lock. Whoever meets anything undoes its INSERT, and runs it again for exec/unique/check.lua to decide.
local attempt = require "moonshard.exec.locks.attempt"
local batches = require "moonshard.exec.unique.batch"
local canonical = require "moonshard.key.canonical"
local integer = require "moonshard.key.integer"
local keys = require "moonshard.route.keys"
local result = require "moonshard.pg.result"
local value_locks = require "moonshard.exec.unique.value_locks"

local one_row = {}

local READABLE = { text = true, uuid = true, integer = true }
local EXACT = { text = true, varchar = true, uuid = true, int2 = true, int4 = true, int8 = true }
local BLANK = (" "):byte()

---Units that go to a server right behind an Insert's only one.
---@class moonshard.Followers
---@field [integer] moonshard.SourceSql
---@field answers? moonshard.Cursor[] theirs, once they have run

---@class moonshard.OneRowCheck
---@field batches moonshard.KeyBatch[] one for each key
---@field is_certain boolean the INSERT stores exactly the values in `batches`, so it need not return them
---@field here moonshard.Followers
---@field elsewhere moonshard.SourceSql[]
---@field is_lock table<moonshard.SourceSql, true>

local function text_of(call, insert, definition)
  local cell, family = insert.cell_of[definition.name], canonical.family(definition.type)
  if not (cell and READABLE[family]) then return nil end
  local column = { type = definition.type, family = family, reader = canonical.reader(definition.type) }
  local key = keys.item(call, insert.rows, 0, cell, column)
  if type(key) == "number" or type(key) == "cdata" then return integer.text(key) end
  return type(key) == "string" and key or nil
end

---@return moonshard.UniqueValue? row nil unless the statement spells out all of the key's columns
local function expected_row(call, insert, key, node)
  if key.of_parent or key.relation.row_security then return nil end
  local row = { node = node }
  for i, name in ipairs(key.columns) do
    row[i] = text_of(call, insert, key.relation.column_named[name])
    if not row[i] then return nil end
  end
  return row
end

-- varchar(3) stores 'abc ' as 'abc', and a parameter with a declared type is cast before it is stored.
local function is_stored_as_written(call, key, row)
  for i, name in ipairs(key.columns) do
    local definition = key.relation.column_named[name]
    if definition.identity or not EXACT[definition.type] or row[i]:byte(-1) == BLANK then return false end
  end
  return not call.types
end

-- The INSERT must be all that the transaction does. If it later wrote the same value again, it would lock that on every
-- source, and could deadlock with a writer who waits for it here. Also, another source that already has a branch would
-- need a second connection for the probes.
local function is_whole_transaction(call, source)
  local transaction = assert(call.session.dispatcher.transaction)
  if call.session.block or call.whole or transaction.value_locks or transaction:keeps_snapshot() then return false end
  return not transaction.branches[2] and (transaction.branches[1] or { source = source }).source == source
end

local function add_units(self, units, source, probes)
  for _, batch in ipairs(self.batches) do
    local lock = value_locks.try(source, batch.key, (batches.params(batch.key, batch.rows)))
    units[#units + 1], self.is_lock[lock] = lock, true
  end
  for _, probe in ipairs(probes) do
    if probe.source == source then units[#units + 1] = probe end
  end
end

---@param call moonshard.Execution
---@param operator moonshard.UniqueCheck
---@param places moonshard.Place[]
---@param nodes_for fun(batch: { key: moonshard.UniqueKey, rows: table }): moonshard.DataNode[] those to ask
---@return moonshard.OneRowCheck? check nil if the write is not that simple
function one_row.plan(call, operator, places, nodes_for)
  local insert, logical = operator.plain_insert, operator.target.table
  if not (insert and places[1] and keys.count(call, insert.rows) == 1) then return nil end
  -- Other writers of such a table lock the value on some sources only, or not at all, and so might not meet our lock.
  if logical.parent_link or logical.lookup_indexes and logical.lookup_indexes[1] then return nil end
  local node, probes = places[1][operator.target.index], {}
  if not is_whole_transaction(call, node.source) then return nil end
  local self = { batches = {}, here = {}, elsewhere = {}, is_lock = {}, is_certain = true }
  for i, each in ipairs(operator.keys) do
    local batch = { key = each.key, rows = { expected_row(call, insert, each.key, node) } }
    if not batch.rows[1] then return nil end
    self.is_certain = self.is_certain and is_stored_as_written(call, each.key, batch.rows[1])
    batch.nodes, self.batches[i] = nodes_for(batch), batch
    for _, probe in ipairs(batches.probes(batch)) do probes[#probes + 1] = probe end
  end
  for _, source in ipairs(logical.sources) do
    add_units(self, source == node.source and self.here or self.elsewhere, source, probes)
  end
  return self
end

local function is_as_expected(self, returned)
  if self.is_certain then return true end
  for i, batch in ipairs(self.batches) do
    local stored = returned[i][1][1]
    for j, text in ipairs(batch.rows[1]) do
      if not stored or stored[j] ~= text then return false end
    end
  end
  return true
end

local function met_nothing(self, units, answers)
  for i, unit in ipairs(units) do
    if self.is_lock[unit] then
      if result.first_column(answers[i])[1] == "f" then return false end
    elseif (answers[i].count or 0) > 0 then
      return false
    end
  end
  return true
end

local function write_and_check(self, dispatcher, write, returned)
  local answer = write { followers = self.here }
  if not (is_as_expected(self, returned) and met_nothing(self, self.here, self.here.answers)) then return nil end
  local outside = setmetatable({ transaction = false }, { __index = dispatcher }) --[[@as moonshard.Dispatcher]]
  return (not self.elsewhere[1] or met_nothing(self, self.elsewhere, outside:run(self.elsewhere))) and answer or nil
end

---@param self moonshard.OneRowCheck
---@param dispatcher moonshard.Dispatcher
---@param write fun(demand: moonshard.Demand): moonshard.Cursor[] runs the INSERT
---@param returned any[][][][] filled by that: for each key and place, the values that were stored
---@return moonshard.Cursor[]? answer nil if the INSERT was undone, and the full check is due
function one_row.run(self, dispatcher, write, returned)
  return attempt.tentatively(dispatcher, write_and_check, self, dispatcher, write, returned)
end

return one_row
