-- The file's `props`: the bounds on statements that span nodes. The rest tune Java and the proxy, and move no row.
local props = require "moonshard.util.props"
local sorted_keys = require("moonshard.util.collections").sorted_keys
local suggest = require "moonshard.util.suggest"

local limits = {}

---@class moonshard.Limits
---@field rows integer the most that one statement may gather from the shards
---@field bytes integer
---@field held_rows integer the most that a write may hold as Lua values
---@field held_bytes integer the most that a statement may hold in memory, where its rows cannot spill
---@field read_connections integer the most that one read may use on one data source
---@field result_bytes? integer the most that one data source may answer in one round trip
---@field allow_gather boolean
---@field consistent_reads boolean
---@field require_key boolean
---@field lock_timeout? integer milliseconds; 0 for none
---@field statement_timeout integer milliseconds; 0 for none
---@field catalog_age integer seconds
---@field slow_statement? integer milliseconds

-- Spooled rows go back in one message, which PostgreSQL limits to 1 GB. Escaping can double their size.
local MAX_HELD_BYTES = 500 * 2 ^ 20
local HELD_ROWS, HELD_BYTES = 1000000, 256 * 2 ^ 20
local UNITS = { kb = 2 ^ 10, mb = 2 ^ 20, gb = 2 ^ 30 }

local function size_within(text, min, max)
  local digits, unit = text:lower():match "^(%d+) ?([kmg]b)$"
  return (props.convert({ type = "integer", min = min, max = max }, digits and digits * UNITS[unit] or text))
end

-- The minimum leaves room for the answers to catalog queries, and for the batches of a stream.
local function result_size(text)
  local bytes = size_within(text, 4 * UNITS.mb)
  return bytes, not bytes and "must be a number of bytes, or a size such as 64MB, from 4MB" or nil
end

local function size(text)
  local bytes = size_within(text, 1)
  return bytes, not bytes and "must be a number of bytes, or a size such as 64MB" or nil
end

local function count(text)
  return props.convert({ type = "integer", min = 1 }, text)
end

local function switch(text)
  return props.convert({ type = "boolean" }, text)
end

local function milliseconds(text)
  return props.convert({ type = "integer", min = 0, max = 2 ^ 31 - 1 }, text)
end

local SETTINGS = {
  ["allow-gather"] = { field = "allow_gather", read = switch, default = true },
  ["consistent-reads"] = { field = "consistent_reads", read = switch, default = true },
  ["cross-source-lock-timeout-milliseconds"] = { field = "lock_timeout", read = milliseconds },
  ["max-catalog-age-seconds"] = { field = "catalog_age", read = count, default = 60 },
  ["max-gather-bytes"] = { field = "bytes", read = size, default = 16 * UNITS.gb },
  ["max-gather-rows"] = { field = "rows", read = count, default = 100000000 },
  ["max-read-connections"] = { field = "read_connections", read = count, default = 4 },
  ["max-result-bytes"] = { field = "result_bytes", read = result_size },
  ["require-sharding-key"] = { field = "require_key", read = switch, default = false },
  ["slow-statement-milliseconds"] = { field = "slow_statement", read = milliseconds },
  ["statement-timeout-milliseconds"] = { field = "statement_timeout", read = milliseconds, default = 0 },
}
local NAMES = sorted_keys(SETTINGS)

---@return moonshard.Limits
function limits.defaults()
  local defaults = {}
  for _, setting in pairs(SETTINGS) do defaults[setting.field] = setting.default --[[@as any]] end
  defaults.held_rows, defaults.held_bytes = HELD_ROWS, HELD_BYTES
  return defaults
end

---Call it once the tables are added.
---@param entries moonshard.Entry[]
---@param rules moonshard.Rules
---@param report moonshard.Report
function limits.apply(entries, rules, report)
  for _, prop in ipairs(entries) do
    rules.props[prop.name] = prop.value
    local setting = SETTINGS[prop.name]
    if setting and prop.value then
      local value, complaint = setting.read(prop.value)
      rules.limits[setting.field] = value
      if value and setting.field == "rows" then rules.limits.held_rows = value end
      if value and setting.field == "bytes" then rules.limits.held_bytes = math.min(value, MAX_HELD_BYTES) end
      if complaint then report:problem(prop.line, "props.%s %s", prop.name, complaint) end
    elseif not setting and suggest.among(prop.name, NAMES) then
      report:problem(prop.line, 'unknown key "%s" in props%s', prop.name, suggest.advice(prop.name, NAMES))
    elseif not setting then
      report:ignore(prop.line, "props." .. prop.name)
    end
  end
  for _, source in ipairs(rules.sources) do source.max_result_bytes = rules.limits.result_bytes end
  for _, each in ipairs(rules.limits.require_key and rules.spellings or {}) do
    if each.kind == "sharded" then each.requires_key = true end
  end
end

return limits
