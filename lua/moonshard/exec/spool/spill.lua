-- Streams a large spool's rows into a temporary table on the server that will read them. The table ends with the read's
-- own transaction, so it is safe behind PgBouncer. No other transaction spills: PREPARE refuses one that has used a
-- temporary table.
local buffer = require "string.buffer"
local copy = require "moonshard.pg.copy"
local copy_data = require "moonshard.ffi.copy"
local result = require "moonshard.pg.result"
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

---@class moonshard.Spill
---@field table moonshard.SpillTable
---@field transaction moonshard.Transaction
---@field spool moonshard.Spool
---@field lines string.buffer not yet sent
local Spill = {}
Spill.__index = Spill

---@param dispatcher moonshard.Dispatcher in a read's own transaction
---@param spool moonshard.Spool whose `from` has no rows
---@param target moonshard.SpillTarget
---@param has_domains? boolean COPY would reject an outer join's NULL in a domain that forbids it
---@return moonshard.Spill? spill nil if the server can make no temporary table
function spill.begin(dispatcher, spool, target, has_domains)
  local source, names, texts = target.source or spool.source, {}, {}
  if #spool.columns > temp_tables.MAX_COLUMNS then return nil end
  local allowed = dispatcher:run { { source = source, sql = "SELECT " .. temp_tables.ARE_ALLOWED } }
  if result.first_column(allowed[1])[1] ~= "t" then return nil end
  for i = 1, #spool.columns do names[i], texts[i] = "c" .. i, "moonshard_rows.c" .. i end
  local is_typed = not (target.as_text or has_domains) and temp_tables.can_store(spool)
  if is_typed then spool:check_row_types(dispatcher, source) end
  local name = temp_tables.new_name()
  dispatcher:run { temp_tables.create(spool, name, source, spool:targets(names, not is_typed and texts or nil)) }
  target.source = source
  return setmetatable({
    table = { source = source, name = name, is_typed = is_typed }, transaction = dispatcher.transaction, spool = spool,
    lines = buffer.new(),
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
  copy_data.append_text(self.lines, batch.bytes, #self.spool.columns, self.spool.longest)
  if #self.lines >= BYTES_PER_COPY then self:flush() end
end

return spill
