-- An engine's running totals in this process: plain counters, so that a statement pays a few additions.
local errors = require "moonshard.util.errors"

local meter = {}

local BOUNDS = { 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, math.huge }
meter.BOUNDS = BOUNDS

---Values by series: a family's name and its label values, joined by NULs.
---@alias moonshard.Samples table<string, number>

---Adds up the meters of a host's processes.
---@class moonshard.SharedMetrics
---@field is_watching boolean a timer will publish what is counted now
---@field watch fun(self)
---@field read fun(self): moonshard.Samples

---@class moonshard.Meter
---@field tiers table<string, integer>
---@field error_classes table<string, integer>
---@field latencies table<string, { seconds: number, [integer]: integer }> by source; each bucket counts only its own
---@field plan_hits integer
---@field plan_misses integer
---@field slow integer
---@field recovery moonshard.RecoveryTotals
---@field pools table<moonshard.Pools, true> of every generation that is still in use
---@field shared_metrics moonshard.SharedMetrics|false
local Meter = {}
Meter.__index = Meter

---@return moonshard.Meter
function meter.new()
  return setmetatable({
    tiers = {}, error_classes = {}, latencies = {}, plan_hits = 0, plan_misses = 0, slow = 0, shared_metrics = false,
    recovery = { passes = 0, failed_passes = 0, committed = 0, rolled_back = 0, cleaned = 0, pending = 0 },
    pools = setmetatable({}, { __mode = "k" }),
  }, Meter)
end

---@param tier string
---@param was_planned boolean
function Meter:routed(tier, was_planned)
  self.tiers[tier] = (self.tiers[tier] or 0) + 1
  if was_planned then self.plan_misses = self.plan_misses + 1 else self.plan_hits = self.plan_hits + 1 end
end

---@param failure any
function Meter:failed(failure)
  if not errors.is(failure) then return end
  local class = failure.sqlstate:sub(1, 2)
  self.error_classes[class] = (self.error_classes[class] or 0) + 1
end

local function add_source(self, source)
  local histogram = { seconds = 0 }
  for i = 1, #BOUNDS do histogram[i] = 0 end
  self.latencies[source] = histogram
  return histogram
end

-- Halves the range without a loop, which would end the caller's trace.
local function bucket_of(seconds)
  local at = seconds > BOUNDS[8] and 8 or 0
  if seconds > BOUNDS[at + 4] then at = at + 4 end
  if seconds > BOUNDS[at + 2] then at = at + 2 end
  return seconds > BOUNDS[at + 1] and at + 2 or at + 1
end

---@param source string
---@param seconds number
function Meter:round_trip(source, seconds)
  local histogram, bucket = self.latencies[source] or add_source(self, source), bucket_of(seconds)
  histogram[bucket], histogram.seconds = histogram[bucket] + 1, histogram.seconds + seconds
end

---Call when a statement is over, so that its counts reach the other processes.
function Meter:settle()
  local shared_metrics = self.shared_metrics
  if shared_metrics and not shared_metrics.is_watching then shared_metrics:watch() end
end

---@return moonshard.Samples totals which only grow
function Meter:counters()
  local recovered = self.recovery
  local samples = {
    plan_cache_hits_total = self.plan_hits,
    plan_cache_misses_total = self.plan_misses,
    slow_statements_total = self.slow,
    ["recovery_passes_total\0complete"] = recovered.passes - recovered.failed_passes,
    ["recovery_passes_total\0failed"] = recovered.failed_passes,
    ["recovered_transactions_total\0committed"] = recovered.committed,
    ["recovered_transactions_total\0rolled_back"] = recovered.rolled_back,
  }
  for tier, count in pairs(self.tiers) do samples["statements_total\0" .. tier] = count end
  for class, count in pairs(self.error_classes) do samples["errors_total\0" .. class] = count end
  for source, histogram in pairs(self.latencies) do
    local series = "round_trip_seconds\0" .. source
    samples[series] = histogram.seconds
    for i, count in ipairs(histogram) do samples[series .. "\0" .. i] = count end
  end
  return samples
end

---@return moonshard.Samples levels as of now
function Meter:gauges()
  local samples = {}
  local function add(family, source, amount)
    local series = family .. "\0" .. source
    samples[series] = (samples[series] or 0) + amount
  end
  for all in pairs(self.pools) do
    for source, pool in pairs(all.named) do
      local is_current = not (pool.closed or pool.retired)
      if is_current or pool.in_use > 0 then
        add("pool_connections_in_use", source, pool.in_use)
        add("pool_connections_idle", source, #pool.idle)
        add("pool_connections_max", source, is_current and pool.source.pool.size or 0)
      end
    end
  end
  return samples
end

---@return moonshard.Samples samples of every process on the board, or else of this one
function Meter:read()
  if self.shared_metrics then return self.shared_metrics:read() end
  local samples = self:counters()
  for series, level in pairs(self:gauges()) do samples[series] = level end
  return samples
end

return meter
