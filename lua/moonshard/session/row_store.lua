-- Keeps a cursor's rows by their numbers: the first megabytes in memory, and the rest in a temporary file.
-- The rows may hold decrypted columns, so the file is encrypted, under a key of its own that is only in memory.
local cipher = require "moonshard.ffi.cipher"
local errors = require "moonshard.util.errors"
local random = require "moonshard.ffi.random"
local rows = require "moonshard.ffi.rows"

local row_store = {}

local MEMORY_BYTES, PAGE_ROWS = 4 * 2 ^ 20, 256

---@class moonshard.StoredRows
---@field first integer the number of its first row
---@field count integer
---@field bytes? string unless it is in the file
---@field offset? integer in the file
---@field size integer as it is stored

---@class moonshard.RowStore
---@field count integer the number of the last row
---@field private width integer
---@field private pages table<integer, moonshard.StoredRows?>
---@field private oldest integer
---@field private newest integer
---@field private in_memory integer
---@field private file? file*
---@field private key string once there is a file
---@field private loaded? moonshard.StoredRows the page that was last read from the file
---@field private loaded_bytes string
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

-- Two random UUIDs hold 244 random bits.
local function new_key()
  return checked(cipher.from_hex(random.uuid(4, false) .. random.uuid(4, false)))
end

---@private
function Store:add_page(bytes, count)
  local page = { first = self.count + 1, count = count, size = #bytes }
  if self.in_memory + #bytes <= MEMORY_BYTES then
    page.bytes, self.in_memory = bytes, self.in_memory + #bytes
  else
    if not self.file then self.key, self.file = new_key(), checked(io.tmpfile()) end
    local file, sealed = assert(self.file), checked(cipher.seal(self.key, bytes), "they cannot be encrypted")
    page.offset, page.size = checked(file:seek("end")), #sealed
    checked(file:write(sealed))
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

---FETCH 1 reads the same page many times over, so the last one stays decrypted.
---@private
---@param page moonshard.StoredRows
---@return string
function Store:load(page)
  if self.loaded ~= page then
    local file = assert(self.file)
    checked(file:seek("set", page.offset))
    self.loaded_bytes = checked(cipher.open(self.key, checked(file:read(page.size))), "it has been changed")
    self.loaded = page
  end
  return self.loaded_bytes
end

---@param first integer
---@param last integer
---@return moonshard.Batch batch row `first`, and as many of those up to `last` as are stored with it
function Store:read(first, last)
  local page = self:page_of(first)
  local bytes = page.bytes or self:load(page)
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
  self.pages, self.file, self.loaded, self.loaded_bytes = {}, nil, nil, ""
end

return row_store
