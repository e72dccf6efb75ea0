-- The pull interface through which all results pass, and its simplest sources.
local catalog = require "moonshard.catalog"
local errors = require "moonshard.util.errors"
local rows = require "moonshard.ffi.rows"
local wire = require "moonshard.ffi.wire"

local cursor = {}

local FIRST_USER_OID = catalog.FIRST_USER_OID
local BYTES_PER_TURN = 128 * 1024

---@class moonshard.Cursor
---@field columns moonshard.ResultColumn[] shared: do not change; empty if the statement returns no rows
---@field count? integer the command tag's count, once drained
---@field tag? string once drained
---@field defines? boolean it answers DDL, whose tag is SELECT too when it fills a new table
---@field source? string of a write's rows: the data source whose type numbers its columns have
---@field exact_text boolean false if a float or a time in it may not be printed exactly and in ISO style
---@field transcoded? boolean its server stores text in an encoding whose bytes sort unlike UTF-8's
---@field next fun(self): moonshard.Batch?
---@field close fun(self)

local Buffered = { exact_text = true }
Buffered.__index = Buffered

function Buffered:next()
  local position = (self.position or 0) + 1
  local batch = self[position]
  -- A batch handed over is let go, so that decoding does not hold the result twice.
  if batch then self.position, self[position] = position, nil end
  return batch
end

function Buffered:close()
  repeat until not self:next()
end

---Turns a reply into a cursor, in place.
---@param reply moonshard.Reply
---@return moonshard.Cursor
function cursor.buffered(reply)
  return setmetatable(reply, Buffered) --[[@as moonshard.Cursor]]
end

---@param columns moonshard.ResultColumn[]
---@param texts (string|lightuserdata)[][] rows of text or NULL
---@param count? integer rows affected; without it, this is the result of a SELECT
---@param tag? string
---@return moonshard.Cursor
function cursor.of(columns, texts, count, tag)
  local reply = { columns = columns, count = count or #texts, tag = tag or not count and "SELECT " .. #texts or nil }
  local messages = {}
  for i, row in ipairs(texts) do messages[i] = rows.encode(row, #columns) end
  if messages[1] then reply[1] = { bytes = table.concat(messages), count = #messages } end
  return cursor.buffered(reply)
end

---@param tag? string
---@return moonshard.Cursor
function cursor.empty(tag)
  return cursor.buffered { columns = {}, tag = tag, count = tag and wire.tag_count(tag) }
end

local Concat = {}
Concat.__index = Concat

function Concat:next()
  local part = self.parts[self.position]
  while part do
    local batch = part:next()
    if batch then return batch end
    if part.count then self.count = (self.count or 0) + part.count end
    self.position = self.position + 1
    local tag = part.tag
    part = self.parts[self.position]
    if not part then self.tag = tag and self.count and tag:gsub("%d+$", ("%d"):format(self.count)) or tag end
  end
  return nil
end

function Concat:close()
  for _, part in ipairs(self.parts) do part:close() end
  self.position = #self.parts + 1
end

local function has_column(columns, name)
  for _, column in ipairs(columns) do
    if column.name == name then return true end
  end
  return false
end

-- A name alone may differ, since it can come from the physical table; a name that has moved may not.
local function columns_agree(ours, theirs)
  if ours == theirs then return true end
  if #ours ~= #theirs then return false end
  for i, our in ipairs(ours) do
    local their = theirs[i]
    if our.type ~= their.type and math.min(our.type, their.type) < FIRST_USER_OID then return false end
    if our.name ~= their.name and has_column(ours, their.name) then return false end
  end
  return true
end

---The fields of a cursor made of several. Refuses, and closes, cursors whose columns differ.
---@param parts moonshard.Cursor[] at least one
---@return table
function cursor.joining(parts)
  local whole = { columns = parts[1].columns, parts = parts, position = 1, exact_text = true }
  for _, part in ipairs(parts) do
    if not columns_agree(whole.columns, part.columns) then
      Concat.close(whole)
      errors.refuse("the shards returned different columns: their tables are not defined alike")
    end
    whole.exact_text = whole.exact_text and part.exact_text
    whole.transcoded = whole.transcoded or part.transcoded
  end
  return whole
end

---The rows of each cursor in turn; counts add up. Refuses cursors whose columns differ.
---@param parts moonshard.Cursor[]
---@return moonshard.Cursor
function cursor.concat(parts)
  if #parts <= 1 then return parts[1] or cursor.empty() end
  return setmetatable(cursor.joining(parts), Concat)
end

local Interleaved = { close = Concat.close }
Interleaved.__index = Interleaved

function Interleaved:next()
  local parts, position = self.parts, self.position
  if self.turn_bytes >= BYTES_PER_TURN and parts[position] then
    table.insert(parts, table.remove(parts, position))
    self.turn_bytes = 0
  end
  local batch = Concat.next(self)
  self.turn_bytes = (self.position == position and self.turn_bytes or 0) + (batch and #batch.bytes or 0)
  return batch
end

---Like `concat`, but long cursors take turns, so that all their servers keep working.
---@param parts moonshard.Cursor[]
---@return moonshard.Cursor
function cursor.interleave(parts)
  if #parts <= 1 then return cursor.concat(parts) end
  local whole = cursor.joining(parts)
  whole.parts, whole.turn_bytes = table.move(parts, 1, #parts, 1, {}), 0
  return setmetatable(whole, Interleaved)
end

local function close_inner(self)
  self.inner:close()
end

local function wrap(inner, columns, class)
  return setmetatable(
    { inner = inner, columns = columns, exact_text = inner.exact_text, transcoded = inner.transcoded }, class)
end

local Slice = { close = close_inner }
Slice.__index = Slice

local function cut(batch, width, skipped, count)
  if count == batch.count then return batch end
  local bytes, start = batch.bytes, 0
  for _ = 1, skipped do start = rows.locate(bytes, start, width) end
  local stop = start
  for _ = 1, count do stop = rows.locate(bytes, stop, width) end
  return { bytes = bytes:sub(start + 1, stop), count = count }
end

function Slice:next()
  while self.given < self.limit do
    local batch = self.inner:next()
    if not batch then break end
    local skipped = math.min(self.offset, batch.count)
    local count = math.min(batch.count - skipped, self.limit - self.given)
    self.offset, self.given = self.offset - skipped, self.given + count
    if self.given == self.limit then self:close() end
    if count > 0 then return cut(batch, #self.columns, skipped, count) end
  end
  self:close()
  self.count, self.tag = self.given, ("SELECT %d"):format(self.given)
  return nil
end

---OFFSET and LIMIT. The inner cursor is closed as soon as it has given enough.
---@param inner moonshard.Cursor
---@param offset number
---@param limit? number
---@return moonshard.Cursor
function cursor.slice(inner, offset, limit)
  local slice = wrap(inner, inner.columns, Slice)
  slice.offset, slice.limit, slice.given = tonumber(offset), limit and tonumber(limit) or math.huge, 0
  return slice
end

local Relabelled = { close = close_inner }
Relabelled.__index = Relabelled

function Relabelled:next()
  local inner = self.inner
  local batch, width, kept = inner:next(), #inner.columns, #self.columns
  if not batch then
    self.count, self.tag = inner.count, inner.tag
  elseif kept < width then
    return { bytes = rows.project(batch.bytes, width, kept), count = batch.count }
  end
  return batch
end

---The same rows under other column metadata. Columns beyond those given are dropped.
---@param inner moonshard.Cursor
---@param columns moonshard.ResultColumn[]
---@return moonshard.Cursor
function cursor.relabel(inner, columns)
  assert(#columns <= #inner.columns, "a cursor cannot gain columns")
  return wrap(inner, columns, Relabelled)
end

---Keeps the first `count` columns, which may be none.
---@param inner moonshard.Cursor
---@param count integer
---@return moonshard.Cursor
function cursor.project(inner, count)
  if count == #inner.columns then return inner end
  return cursor.relabel(inner, table.move(inner.columns, 1, count, 1, {}))
end

return cursor
