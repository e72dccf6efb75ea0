-- Merges cursors that are each in order into one, where C compares their keys exactly as PostgreSQL does.
local cursor = require "moonshard.pg.cursor"
local native = require "moonshard.ffi.merge"

local merge = {}

---@class moonshard.MergeKey
---@field column integer from 1
---@field descending? boolean
---@field nulls_first? boolean in the output, whatever the direction
---@field bytewise? boolean its collation orders text by bytes

local BOOL, NAME, INT8, INT2, INT4, TEXT, OID, FLOAT4, FLOAT8 = 16, 19, 20, 21, 23, 25, 26, 700, 701
local VARCHAR, DATE, TIME, TIMESTAMP, TIMESTAMPTZ, NUMERIC, UUID = 1043, 1082, 1083, 1114, 1184, 1700, 2950

local ALWAYS = {
  [INT2] = native.INTEGER, [INT4] = native.INTEGER, [INT8] = native.INTEGER, [OID] = native.INTEGER,
  [NUMERIC] = native.DECIMAL, [BOOL] = native.BYTES, [UUID] = native.BYTES, [TIME] = native.BYTES,
}
local IF_EXACT = {
  [FLOAT4] = native.DECIMAL, [FLOAT8] = native.DECIMAL,
  [DATE] = native.MOMENT, [TIMESTAMP] = native.MOMENT, [TIMESTAMPTZ] = native.MOMENT,
}
local IF_BYTEWISE = { [TEXT] = native.BYTES, [VARCHAR] = native.BYTES, [NAME] = native.BYTES }

local Ordered = {}
Ordered.__index = Ordered

local function feed(self, input)
  local batch = self.parts[input]:next()
  if batch then self.heap:feed(input, batch.bytes) end
end

function Ordered:next()
  if not self.heap then return nil end
  if self.rows == 0 then
    for input = 1, #self.parts do feed(self, input) end
  elseif self.starved then
    feed(self, self.starved)
  end
  local batch, starved = self.heap:take()
  if batch then
    self.rows, self.starved = self.rows + batch.count, starved
  else
    self.count, self.tag, self.heap = self.rows, ("SELECT %d"):format(self.rows), nil
  end
  return batch
end

function Ordered:close()
  self.heap = nil
  for _, part in ipairs(self.parts) do part:close() end
end

local function kind_of(whole, key)
  local type = assert(whole.columns[key.column], "a sort key is not among the columns").type
  return ALWAYS[type] or whole.exact_text and IF_EXACT[type]
    or key.bytewise and not whole.transcoded and IF_BYTEWISE[type]
end

---Rows with equal keys come in the order of their cursors. Refuses cursors whose columns differ.
---@param parts moonshard.Cursor[] each sorted by `keys`
---@param keys moonshard.MergeKey[]
---@return moonshard.Cursor? cursor nil, with nothing consumed, if PostgreSQL has to do the comparing
function merge.ordered(parts, keys)
  if #parts <= 1 then return cursor.concat(parts) end
  local whole, kinds = cursor.joining(parts), {}
  for i, key in ipairs(keys) do
    kinds[i] = kind_of(whole, key)
    if not kinds[i] then return nil end
  end
  whole.heap, whole.rows = native.heap(#parts, #whole.columns, keys, kinds), 0
  return setmetatable(whole, Ordered)
end

return merge
