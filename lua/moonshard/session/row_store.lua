-- Keeps a cursor's rows by their numbers: the first megabytes in memory, and the rest in a temporary file.
local errors = require "moonshard.util.errors"
local rows = require "moonshard.ffi.rows"

local row_store = {}

local MEMORY_BYTES, PAGE_ROWS = 4 * 2 ^ 20, 256

---@class moonshard.StoredRows
---@field first integer the number of its first row
---@field count integer
---@field bytes? string unless it is in the file
---@field offset? integer in the file
---@field size integer

---@class moonshard.RowStore
---@field count integer the number of the last row
---@field private width integer
---@field private pages table<integer, moonshard.StoredRows?>
---@field private oldest integer
---@field private newest integer
---@field private in_memory integer
---@field private file? file*
local Store = {}
Store.__index = Store

---@param width integer the number of columns
---@return moonshard.RowStore
function row_store.new(width)
  return setmetatable({ count = 0, width = width, pages = {}, oldest = 1, newest = 0, in_memory = 0 }, Store)
end

local function checked(outcome, message)
  return outcome
    or errors.raise("system", "cannot keep a cursor's rows in a temporary file: %s", message or "it ends too early")
end

local function skip(bytes, offset, count, width)
  for _ = 1, count do offset = rows.locate(bytes, offset, width) end
  return offset
end

---@private
function Store:add_page(bytes, count)
  local page = { first = self.count + 1, count = count, size = #bytes }
  if self.in_memory + #bytes <= MEMORY_BYTES then
    page.bytes, self.in_memory = bytes, self.in_memory + #bytes
  else
    local file = self.file or checked(io.tmpfile())
    self.file, page.offset = file, checked(file:seek("end"))
    checked(file:write(bytes))
    checked(file:flush())
  end
  self.newest, self.count = self.newest + 1, self.count + count
  self.pages[self.newest] = page
end

---Pages are small, so that reading one row does not cost a large batch.
---@param batch moonshard.Batch
function Store:add(batch)
  local start = 0
  for done = 0, batch.count - 1, PAGE_ROWS do
    local count = math.min(PAGE_ROWS, batch.count - done)
    local stop = skip(batch.bytes, start, count, self.width)
    self:add_page(batch.bytes:sub(start + 1, stop), count)
    start = stop
  end
end

---@private
---@return moonshard.StoredRows
function Store:page_of(number)
  local low, high = self.oldest, self.newest
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if assert(self.pages[middle]).first <= number then low = middle else high = middle - 1 end
  end
  return assert(self.pages[low])
end

---@param first integer
---@param last integer
---@return moonshard.Batch batch row `first`, and as many of those up to `last` as are stored with it
function Store:read(first, last)
  local page = self:page_of(first)
  local bytes = page.bytes
  if not bytes then
    local file = assert(self.file)
    checked(file:seek("set", page.offset))
    bytes = checked(file:read(page.size))
  end
  local count = math.min(last + 1, page.first + page.count) - first
  local start = skip(bytes, 0, first - page.first, self.width)
  return { bytes = bytes:sub(start + 1, skip(bytes, start, count, self.width)), count = count }
end

---@param number integer no row up to this one will be read again
function Store:forget(number)
  local page = self.pages[self.oldest]
  while page and page.first + page.count - 1 <= number do
    self.pages[self.oldest], self.oldest = nil, self.oldest + 1
    if page.bytes then self.in_memory = self.in_memory - page.size end
    page = self.pages[self.oldest]
  end
end

function Store:close()
  if self.file then self.file:close() end
  self.pages, self.file = {}, nil
end

return row_store
