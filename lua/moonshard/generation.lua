-- One reading of a rules file, with the pools, catalog and plans that serve it. A reload makes the next one.
local SchemaCache = require "moonshard.exec.catalog.schema_cache"
local key_epochs = require "moonshard.exec.key_epochs"
local pools = require "moonshard.exec.pools"
local record_guard = require "moonshard.exec.record.guard"
local schema_file = require "moonshard.catalog.schema_file"
local worker_leases = require "moonshard.exec.worker_leases"

local generation = {}

---@class moonshard.Generation
---@field rules moonshard.Rules
---@field pools moonshard.Pools
---@field schema_cache moonshard.SchemaCache
---@field records moonshard.RecordGuard
---@field worker_leases moonshard.WorkerLeases
---@field cached_values table<moonshard.SequenceDefault, any[][]> drawn ahead under CACHE, the next one last
---@field options moonshard.Options
---@field meter moonshard.Meter
---@field offline fun(): moonshard.Catalog

-- Answers from what the servers have said, else from the schema file, and asks nobody.
local function offline_catalog(schema_cache, declared)
  local function ask(method)
    return function(_, ...)
      local learnt = schema_cache.catalog
      return learnt[method](learnt, ...) or (declared and declared[method](declared, ...)) or nil
    end
  end
  return { get = ask "get", routine = ask "routine", index = ask "index" }
end

local function is_same(a, b)
  if a == b or type(a) ~= "table" or type(b) ~= "table" then return a == b end
  for key, value in pairs(a) do
    -- A plugin is code, and may refer to itself.
    if key == "plugin" and value ~= b[key] then return false end
    if key ~= "line" and key ~= "plugin" and not is_same(value, b[key]) then return false end
  end
  for key in pairs(b) do
    if a[key] == nil then return false end
  end
  return true
end

local function connect_alike(a, b)
  return is_same(a.sources, b.sources) and is_same(a.commit, b.commit)
    and a.limits.consistent_reads == b.limits.consistent_reads
    and a.limits.lock_timeout == b.limits.lock_timeout
end

---Opens nothing. If it raises, `previous` is as it was.
---@param rules moonshard.Rules
---@param host moonshard.Host
---@param options moonshard.Options
---@param meter moonshard.Meter
---@param previous? moonshard.Generation lends its pools, if they fit
---@return moonshard.Generation
function generation.new(rules, host, options, meter, previous)
  local schema_cache = SchemaCache.new(rules)
  local catalog = offline_catalog(schema_cache, rules.schema_file and schema_file.load(rules.schema_file))
  local kept = previous and connect_alike(previous.rules, rules) and previous.pools
  local epochs = key_epochs.of(rules)
  local leases = previous and kept and previous.rules.default_source == rules.default_source
    and previous.worker_leases.epochs == epochs and previous.worker_leases
  local used = kept or pools.new(rules, host, meter)
  used.records = record_guard.new(rules, used, schema_cache)
  return {
    worker_leases = leases or worker_leases.new(rules.source_named[rules.default_source], host, rules.sources, epochs),
    rules = rules, pools = used, records = used.records, schema_cache = schema_cache, options = options,
    meter = meter, offline = function() return catalog end, cached_values = setmetatable({}, { __mode = "k" }),
  }
end

return generation
