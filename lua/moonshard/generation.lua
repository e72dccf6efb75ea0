-- One reading of a rules file, with the pools, catalog and plans that serve it. A reload makes the next one.
local SchemaCache = require "moonshard.exec.catalog.schema_cache"
local fingerprint = require "moonshard.topology.fingerprint"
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
---@field switchover? moonshard.Switchover its rules are the previous or the new ones of a resharding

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
  return is_same(a.all_sources, b.all_sources) and is_same(a.commit, b.commit)
    and a.limits.consistent_reads == b.limits.consistent_reads
    and a.limits.lock_timeout == b.limits.lock_timeout
end

local function leases_for(rules, used, lenders)
  local epochs = key_epochs.of(rules)
  for _, lender in ipairs(lenders) do
    if lender.pools == used and lender.rules.default_source == rules.default_source
      and lender.worker_leases.epochs == epochs then return lender.worker_leases end
  end
  -- During a resharding, a lease must also keep out the hosts that use the other file's default source.
  return worker_leases.new(rules.source_named[rules.default_source], used.host, rules.all_sources, epochs)
end

local function build(rules, declared, used, options, meter, lenders)
  local schema_cache = SchemaCache.new(rules)
  local catalog = offline_catalog(schema_cache, declared)
  return {
    worker_leases = leases_for(rules, used, lenders), rules = rules, pools = used, schema_cache = schema_cache,
    records = record_guard.new(rules, used, schema_cache), options = options, meter = meter,
    offline = function() return catalog end, cached_values = setmetatable({}, { __mode = "k" }),
  }
end

local function declared_by(rules)
  return rules.schema_file and schema_file.load(rules.schema_file)
end

---@param current moonshard.Generation
---@return moonshard.Generation[] both those of its switchover with the new one first, or just itself
function generation.with_partner(current)
  local pair = current.switchover
  return pair and { pair.new, pair.old } or { current }
end

---Opens nothing. If it raises, `last` is as it was.
---@param rules moonshard.Rules
---@param host moonshard.Host
---@param options moonshard.Options
---@param meter moonshard.Meter
---@param last? moonshard.Generation lends its pools, if they fit
---@return moonshard.Generation
function generation.new(rules, host, options, meter, last)
  local lenders, declared = last and generation.with_partner(last) or {}, declared_by(rules)
  local previous = rules.previous and fingerprint.changed(rules.previous, rules)[1] and rules.previous
  local declared_before = previous and declared_by(previous)
  local used = last and connect_alike(lenders[1].rules, rules) and last.pools or pools.new(rules, host, meter)
  local new = build(rules, declared, used, options, meter, lenders)
  if previous then
    local old = build(previous, declared_before, used, options, meter, { new, unpack(lenders) })
    old.records.watch.successor, old.switchover = rules, { old = old, new = new }
    new.switchover = old.switchover
  end
  used.records = new.records
  return new
end

return generation
