-- The pull interface through which all results pass, and its simplest sources.
local errors = require "moonshard.errors"
local rows = require "moonshard.ffi.rows"
local wire = require "moonshard.ffi.wire"

local cursor = {}

-- Types from here on are a database's own, and have another oid on each shard.
local FIRST_USER_OID = 16384

---@class moonshard.Cursor
---@field columns moonshard.ResultColumn[] shared: do not change; empty if the statement returns no rows
---@field count? integer the command tag's count, once drained
---@field tag? string once drained
---@field next fun(self): moonshard.Batch?
---@field close fun(self)

local Buffered = {}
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

---The rows of each cursor in turn; counts add up. Refuses cursors whose columns differ.
---@param parts moonshard.Cursor[]
---@return moonshard.Cursor
function cursor.concat(parts)
  if #parts <= 1 then return parts[1] or cursor.empty() end
  local whole = setmetatable({ columns = parts[1].columns, parts = parts, position = 1 }, Concat)
  for i = 2, #parts do
    if not columns_agree(whole.columns, parts[i].columns) then
      whole:close()
      errors.refuse("the shards returned different columns: their tables are not defined alike")
    end
  end
  return whole
end

return cursor
