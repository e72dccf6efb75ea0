-- Streams a large spool's rows into a temporary table on the server that will read them. The table ends with the read's
-- own transaction, so it is safe behind PgBouncer. PREPARE refuses a transaction that has used a temporary table, so
-- a write uses another kind (work_tables.lua).
local ask = require "moonshard.exec.ask"
local buffer = require "string.buffer"
local copy = require "moonshard.pg.copy"
local copy_out = require "moonshard.ffi.copy_out"
local temp_tables = require "moonshard.exec.spool.temp_tables"

local spill = {}

-- Each COPY is whole, because between two of them the same connection may have to fetch more rows.
local BYTES_PER_COPY = 1024 * 1024

---Where the spools that one query reads may go.
---@class moonshard.SpillTarget
---@field source? string if nil, the first spool that spills chooses its own
---@field as_text? boolean the query reads the shards' text

---@class moonshard.SpillTable
---@field source string
---@field name string
---@field is_typed boolean its columns c1, c2... have the rows' types; otherwise they are text

---Makes the tables that rows spill into.
---@class moonshard.SpillStore
---@field create fun(self, spool: moonshard.Spool, source: string, targets: string): string? gives a name, if it can
---@field finish fun(self, filled: moonshard.SpillTable, count: integer): string gives a FROM item that reads it

---@class moonshard.Spill
---@field store moonshard.SpillStore
---@field table moonshard.SpillTable
---@field transaction moonshard.Transaction
---@field spool moonshard.Spool
---@field lines string.buffer not yet sent
local Spill = {}
Spill.__index = Spill

---@param dispatcher moonshard.Dispatcher in a read's own transaction
---@return moonshard.SpillStore
function spill.temporary(dispatcher)
  local function create(_, spool, source, targets)
    if ask.value(dispatcher, source, "SELECT " .. temp_tables.ARE_ALLOWED) ~= "t" then return nil end
    local name = temp_tables.new_name()
    dispatcher:run { temp_tables.create(spool, name, source, targets) }
    return name
  end
  return { create = create, finish = function(_, filled) return filled.name end }
end

---@param dispatcher moonshard.Dispatcher in a transaction
---@param store moonshard.SpillStore
---@param spool moonshard.Spool whose `from` has no rows
---@param target moonshard.SpillTarget
---@param as_text? boolean whatever the target says
---@return moonshard.Spill? spill nil if the server can make no table
function spill.begin(dispatcher, store, spool, target, as_text)
  local source, names, texts = target.source or spool.source, {}, {}
  if #spool.columns > temp_tables.MAX_COLUMNS then return nil end
  for i = 1, #spool.columns do names[i], texts[i] = "c" .. i, "moonshard_rows.c" .. i end
  local is_typed = not (target.as_text or as_text) and temp_tables.can_store(spool)
  if is_typed then spool:check_row_types(dispatcher, source) end
  local name = store:create(spool, source, spool:targets(names, not is_typed and texts or nil))
  if not name then return nil end
  target.source = source
  return setmetatable({
    table = { source = source, name = name, is_typed = is_typed }, transaction = dispatcher.transaction, spool = spool,
    store = store, lines = buffer.new(),
  }, Spill)
end

function Spill:flush()
  if #self.lines == 0 then return end
  self.transaction:check_usable()
  local connection = self.transaction.branch_on[self.table.source].connection
  if connection.reader then connection.reader:settle() end
  local going = copy.from_stdin(connection, ("COPY %s FROM STDIN"):format(self.table.name))
  going:send(self.lines:get())
  going:finish()
end

---@param batch moonshard.Batch
function Spill:add(batch)
  copy_out.append_text(self.lines, batch.bytes, #self.spool.columns, self.spool.longest)
  if #self.lines >= BYTES_PER_COPY then self:flush() end
end

---@return string from a FROM item that reads all the rows
function Spill:finish()
  self:flush()
  return self.store:finish(self.table, self.spool.count)
end

return spill
