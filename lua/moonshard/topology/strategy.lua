-- Wraps an algorithm plugin, so that the router sees only target names and coded failures.
local directory = require "moonshard.topology.directory"
local errors = require "moonshard.util.errors"
local map = require("moonshard.util.collections").map
local names = require "moonshard.topology.names"
local new_table = require "table.new"
local plugin_errors = require "moonshard.util.plugin_errors"
local signature = require "moonshard.topology.signature"

local strategy = {}

---With several columns, `exact` takes a list of keys and a list of types, in their order.
---@class moonshard.Strategy
---@field kind "standard"|"complex"|"hint"
---@field columns string[]
---@field rule moonshard.StrategyRule
---@field algorithm_name string
---@field algorithm_type string
---@field props table<string, any> the algorithm's
---@field algorithm table the plugin's instance
---@field directory? moonshard.Directory the table that it looks keys up in
---@field clear? moonshard.Strategy if its column is encrypted: the same for keys in the clear
---@field targets string[] source names, or distinct physical names
---@field signature string equal signatures put equal keys of one type on the same target
---@field pattern string equal patterns put them at the same position in `targets`
---@field by_value boolean int2, int4 and int8 keys of equal value go to the same target
---@field exact fun(key: any, type: any): string|nil
---@field period? integer|false an integer key that is not negative goes to `by_residue[key % period]`
---@field by_residue? table<integer, string|false>
---@field attempt fun(key: any, type: string): string|nil never raises; nil leaves the answer to `exact`
---@field range fun(low: any, high: any, type: string): string[]|nil both ends inclusive; nil for all targets

---What a table's rule makes of a strategy, with names as written.
---@class moonshard.StrategyRule
---@field kind "standard"|"complex"|"hint"
---@field definition moonshard.Definition
---@field algorithm table
---@field targets string[]
---@field columns string[] in double quotes where the rule has them
---@field table_name string
---@field directory? moonshard.Directory

---@param rule moonshard.StrategyRule
---@param spell fun(name: string): string
---@return string[]
function strategy.columns(rule, spell)
  return map(rule.columns, function(column) return names.column(column, spell) end)
end

local function failure_of(rule)
  local definition = rule.definition
  return function(format, ...)
    errors.raise("plugin_failed", 'algorithm "%s" (plugin "%s") of table "%s" %s', definition.name,
      definition.plugin.name, rule.table_name, format:format(...))
  end
end

---Turns what a plugin returned into a position in the targets, or nil for no node.
local function locator_of(rule, fail)
  local position_of, partial = {}, rule.definition.plugin.partial
  for position, target in ipairs(rule.targets) do
    position_of[target], position_of[position - 1] = position, position
  end
  return function(result, fn)
    local position = position_of[type(result) == "cdata" and tonumber(result) or result]
    if position or partial or result == nil then return position end
    fail("returned %s, which is neither a target's name nor an index from 0 to %d (%s)",
      type(result) == "string" and '"' .. result .. '"' or tostring(result), #rule.targets - 1,
      plugin_errors.place(fn))
  end
end

-- `written` is the plugin's own function, which `exact` may wrap.
local function exact_of(exact, written, targets, locate, fail)
  return function(key, key_type)
    local ok, result = pcall(exact, key, key_type)
    if not ok then fail("failed: %s", plugin_errors.describe(written, result)) end
    local position = locate(result, written)
    return position and targets[position]
  end
end

local function attempt_of(exact, targets, rule)
  local target_of = {}
  for position, target in ipairs(rule.targets) do
    target_of[target], target_of[position - 1] = targets[position], targets[position]
  end
  return function(key, key_type)
    local ok, result = pcall(exact, key, key_type)
    return ok and target_of[result] or nil
  end
end

local function decline() end

local LONGEST_PERIOD = 65536

local function by_residue(attempt, period)
  local targets = new_table(period, 0)
  for residue = 0, period - 1 do targets[residue] = attempt(residue, "int8") or false end
  return targets
end

local function range_of(range, targets, locate, fail)
  return function(low, high, key_type)
    if not range then return nil end
    local ok, results = pcall(range, low, high, key_type)
    if not ok then fail("failed: %s", plugin_errors.describe(range, results)) end
    if results == nil then return nil end
    if type(results) ~= "table" then
      fail("returned a %s for a range, not a list or nil (%s)", type(results), plugin_errors.place(range))
    end
    local chosen, seen = {}, {}
    -- Not ipairs: a nil in the middle would hide the targets after it.
    for i = 1, table.maxn(results) do
      local position = locate(results[i], range)
      if position and not seen[position] then seen[position], chosen[#chosen + 1] = true, position end
    end
    table.sort(chosen)
    for i, position in ipairs(chosen) do chosen[i] = targets[position] end
    return chosen
  end
end

-- The plugin of a complex strategy gets its keys and their types by column, as the rule spells those.
local function by_column(exact, columns)
  return function(keys, types, look_up)
    if not columns[2] then keys, types = { keys }, { types } end
    local key_of, type_of = {}, {}
    for i, column in ipairs(columns) do key_of[column], type_of[column] = keys[i], types[i] end
    return (exact(key_of, type_of, look_up))
  end
end

---@param rule moonshard.StrategyRule
---@param spell_column fun(name: string): string
---@param spell_target fun(name: string): string
---@return moonshard.Strategy
function strategy.wrap(rule, spell_column, spell_target)
  local targets = map(rule.targets, spell_target)
  local definition, algorithm, fail = rule.definition, rule.algorithm, failure_of(rule)
  local locate = locator_of(rule, fail)
  local columns, exact = strategy.columns(rule, names.keep), algorithm.exact
  local pattern = signature.pattern(definition, rule.targets, columns, rule.table_name) .. "\0" .. rule.kind
  if rule.kind == "complex" then
    exact = by_column(exact, columns)
    -- Only an expression shows which column plays which part.
    if definition.plugin.name ~= "COMPLEX_INLINE" then pattern = pattern .. "\0" .. table.concat(columns, "\0") end
  end
  if rule.directory then exact = directory.bind(exact, rule.directory, rule.targets[1]) end
  -- The short paths, which use `attempt`, do not have a directory's entries confirmed.
  local attempt = rule.directory and decline or attempt_of(exact, targets, rule)
  local period = rule.kind == "standard" and not rule.directory
    and (algorithm.key_period or math.huge) <= LONGEST_PERIOD and algorithm.key_period
  return {
    kind = rule.kind,
    rule = rule,
    columns = strategy.columns(rule, spell_column),
    algorithm_name = definition.name,
    algorithm_type = definition.plugin.name,
    props = definition.props,
    algorithm = algorithm,
    directory = rule.directory,
    targets = targets,
    pattern = pattern,
    signature = pattern .. "\0\0" .. table.concat(targets, "\0"),
    by_value = algorithm.by_value == true,
    period = period, by_residue = period and by_residue(attempt, period),
    exact = exact_of(exact, algorithm.exact, targets, locate, fail),
    attempt = attempt,
    range = range_of(rule.kind == "standard" and algorithm.range, targets, locate, fail),
  }
end

return strategy
