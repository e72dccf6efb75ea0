-- Rows on their way to staged tables: a bucket of COPY text for each, and the COPY that is open on each data source.
local collections = require "moonshard.util.collections"
local copy = require "moonshard.pg.copy"
local rows = require "moonshard.admin.reshard.rows"
local splitter = require "moonshard.ffi.splitter"

local batches = {}

-- A bucket is sent early, so that its server stores those rows while we read more.
local BUCKET_BYTES, TOTAL_BYTES = 128 * 2 ^ 10, 8 * 2 ^ 20

---@class moonshard.ReshardBatch
---@field buckets moonshard.Bucket[]
---@field index_of table<moonshard.ReshardPlace, integer> rows for any other table are dropped
---@field places moonshard.ReshardPlace[]
---@field writers table<string, moonshard.ReshardConnection>
---@field columns string as SQL, in parentheses if there are any
---@field open table<string, { place: moonshard.ReshardPlace, going: moonshard.CopyIn }> by source
local Batch = {}
Batch.__index = Batch

-- A connection takes one COPY at a time, but the sources work side by side.
---@param least_bytes integer smaller buckets wait
function Batch:send(least_bytes)
  for i, place in ipairs(self.places) do
    local bucket, open = self.buckets[i], self.open[place.source]
    if #bucket.data >= least_bytes then
      if not (open and open.place == place) then
        if open then open.going:finish() end
        open = { place = place, going = copy.from_stdin(self.writers[place.source].connection,
          ("COPY %s %s FROM STDIN"):format(place.staged_sql, self.columns)) }
        self.open[place.source] = open
      end
      open.going:send(bucket.data:get())
      bucket.data:free()
      bucket.lines:free()
    end
  end
end

---Keeps memory flat: call it whenever rows have been added.
function Batch:send_some()
  local bytes = 0
  for _, bucket in ipairs(self.buckets) do bytes = bytes + #bucket.data end
  self:send(bytes < TOTAL_BYTES and BUCKET_BYTES or 1)
end

---Has `fill` add rows to a new batch, and stores them. Whatever happens, no COPY is left open.
---@param job moonshard.ReshardJob
---@param move moonshard.ReshardMove
---@param places moonshard.ReshardPlace[] staged nodes
---@param fill fun(batch: moonshard.ReshardBatch)
function batches.store(job, move, places, fill)
  local columns = rows.columns(move):gsub(".+", "(%0)")
  local self = setmetatable({ places = places, writers = job.writers, columns = columns, open = {},
    buckets = collections.map(places, splitter.bucket), index_of = {} }, Batch)
  for i, place in ipairs(places) do self.index_of[place] = i end
  local ok, failure = pcall(function()
    fill(self)
    self:send(1)
    for _, open in pairs(self.open) do open.going:finish() end
  end)
  if ok then return end
  for _, open in pairs(self.open) do open.going:abort "its batch has failed" end
  error(failure, 0)
end

return batches
