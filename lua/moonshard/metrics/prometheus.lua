-- Writes samples in Prometheus's text format.
local meter = require "moonshard.metrics.meter"

local prometheus = {}

local FAMILIES = {
  { "statements_total", "counter", "Statements routed, by the tier that answers them.", label = "tier" },
  { "errors_total", "counter", "Calls that failed, by SQLSTATE class.", label = "class" },
  { "slow_statements_total", "counter", "Calls that reached slow-statement-milliseconds." },
  { "plan_cache_hits_total", "counter", "Statements routed by a cached plan." },
  { "plan_cache_misses_total", "counter", "Statements that had to be planned." },
  { "round_trip_seconds", "histogram", "Time from sending to a data source until it has answered.", label = "source" },
  { "pool_connections_in_use", "gauge", "Connections that statements and transactions hold.", label = "source" },
  { "pool_connections_idle", "gauge", "Open connections that wait in a pool.", label = "source" },
  { "pool_connections_max", "gauge", "Connections that the pools may hold.", label = "source" },
  { "recovery_passes_total", "counter", "Searches for interrupted commits.", label = "outcome" },
  { "recovered_transactions_total", "counter", "Prepared transactions that recovery ended.", label = "outcome" },
  { "clients", "gauge", "Clients that are logged in to moonshard serve.", is_optional = true },
}

local ESCAPES = { ["\\"] = "\\\\", ['"'] = '\\"', ["\n"] = "\\n" }

local function number(value)
  return value == math.huge and "+Inf" or ("%.15g"):format(value)
end

local function label(name, value)
  return ('%s="%s"'):format(name, (value:gsub('[\\"\n]', ESCAPES)))
end

local function label_values(samples, family)
  local values, pattern = {}, "^" .. family .. "%z(%Z*)$"
  for series in pairs(samples) do values[#values + 1] = series:match(pattern) end
  table.sort(values)
  return values
end

local function write_histogram(write, samples, series, labels)
  local count = 0
  for i, bound in ipairs(meter.BOUNDS) do
    count = count + (samples[series .. "\0" .. i] or 0)
    write(("_bucket{%s,%s}"):format(labels, label("le", number(bound))), count)
  end
  write("_sum{" .. labels .. "}", samples[series])
  write("_count{" .. labels .. "}", count)
end

---@param samples moonshard.Samples
---@return string
function prometheus.text(samples)
  local lines = {}
  for _, family in ipairs(FAMILIES) do
    local name, kind, help = unpack(family)
    local function write(suffix, value)
      lines[#lines + 1] = ("moonshard_%s%s %s\n"):format(name, suffix, number(value))
    end
    if samples[name] or not family.is_optional then
      lines[#lines + 1] = ("# HELP moonshard_%s %s\n# TYPE moonshard_%s %s\n"):format(name, help, name, kind)
      if not family.label then write("", samples[name] or 0) end
    end
    for _, value in ipairs(label_values(samples, name)) do
      local series, labels = name .. "\0" .. value, label(family.label, value)
      if kind == "histogram" then
        write_histogram(write, samples, series, labels)
      else
        write("{" .. labels .. "}", samples[series])
      end
    end
  end
  return table.concat(lines)
end

return prometheus
