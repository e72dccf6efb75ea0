-- Adds up the workers' meters in a shared dictionary, which outlives them and `nginx -s reload`.
local shared_metrics = {}

local CONVENTIONAL_NAME = "moonshard_metrics"
-- In seconds. A worker that stops renewing its gauges drops out of the sums.
local INTERVAL, GAUGE_LIFETIME = 1, 3
local COUNTER, GAUGE = "moonshard counter ", "moonshard gauge "

local boards_made = 0

---@class moonshard.nginx.Board: moonshard.SharedMetrics
---@field dict any
---@field meter moonshard.Meter
---@field number integer tells it from this worker's other boards
---@field published moonshard.Samples how much of each counter the dictionary has been given
---@field gauge_keys table<string, true>
local SharedMetrics = {}
SharedMetrics.__index = SharedMetrics

-- The `safe_` calls never evict. What does not fit now is offered again next time.
local function publish_counters(self)
  local dict, published = self.dict, self.published
  for series, total in pairs(self.meter:counters()) do
    if total ~= published[series] then
      dict:safe_add(COUNTER .. series, 0)
      if dict:incr(COUNTER .. series, total - (published[series] or 0)) then published[series] = total end
    end
  end
end

local function publish_gauges(self, gauges)
  local prefix, keys = ("%s%d.%d "):format(GAUGE, ngx.worker.pid(), self.number), {}
  for series, level in pairs(gauges) do
    keys[prefix .. series] = true
    self.dict:safe_set(prefix .. series, level, GAUGE_LIFETIME)
  end
  for key in pairs(self.gauge_keys) do
    if not keys[key] then self.dict:delete(key) end
  end
  self.gauge_keys = keys
end

local function publish(self)
  publish_counters(self)
  publish_gauges(self, ngx.worker.exiting() and {} or self.meter:gauges())
end

-- The timer holds the board weakly, so that a dropped engine stops it.
local function on_timer(_, weak)
  local self = weak[1]
  if not self then return end
  self.is_watching = false
  self:watch()
end

-- A worker that is shutting down gets no timer, and so publishes after each of its last statements.
function SharedMetrics:watch()
  if ngx.get_phase() == "init" then return end
  publish(self)
  self.is_watching = ngx.timer.at(INTERVAL, on_timer, setmetatable({ self }, { __mode = "v" })) and true or false
end

function SharedMetrics:read()
  if ngx.get_phase() ~= "init" then publish(self) end
  local samples = {}
  for _, key in ipairs(self.dict:get_keys(0)) do
    local series = key:match("^" .. COUNTER .. "(.*)") or key:match("^" .. GAUGE .. "%S+ (.*)")
    local value = series and self.dict:get(key)
    if value then samples[series] = (samples[series] or 0) + value end
  end
  return samples
end

---@param meter moonshard.Meter
---@param name? string of a `lua_shared_dict`
---@return moonshard.SharedMetrics? board nil if none is named and the conventional one is not declared
function shared_metrics.new(meter, name)
  local dict = ngx.shared[name or CONVENTIONAL_NAME]
  if not dict and name then error(("metrics_dict: there is no lua_shared_dict %q"):format(name), 0) end
  if not dict then return nil end
  boards_made = boards_made + 1
  return setmetatable(
    { dict = dict, meter = meter, number = boards_made, published = {}, gauge_keys = {}, is_watching = false },
      SharedMetrics)
end

return shared_metrics
