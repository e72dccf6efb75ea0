-- A table's rule as plain data that can be stored, and back from that data to the place of a key.
local canonical = require "moonshard.key.canonical"
local conditions = require "moonshard.plan.analysis.conditions"
local directory = require "moonshard.topology.directory"
local names = require "moonshard.topology.names"
local registry = require "moonshard.registry"
local strategy = require "moonshard.topology.strategy"

local description = {}

description.LEVELS = { "database", "table" }

-- Where a key lies, if not in a known physical table: on another data source, or in any node of this one.
description.ELSEWHERE, description.ANY_NODE = "", "*"
-- Stands for the column of a hint strategy, which has none.
description.HINT = ""

---@class moonshard.RecordedStrategy
---@field kind "standard"|"complex"|"hint"
---@field algorithm string its type
---@field props? table<string, string> nil for a user's plugin, whose props may hold a secret
---@field columns string[] as the rule writes them, like `targets`
---@field targets string[]

---What one data source remembers of one table.
---@class moonshard.PlacementRecord
---@field kind "sharded"|"broadcast"
---@field source string what the rules called this database
---@field replaces? moonshard.PlacementRecord the record before it, while a handover is under way
---@field members string[] the ids of all the table's data sources
---@field nodes string[] its physical tables here
---@field keys table<string, string> the type of each sharding column
---@field database? moonshard.RecordedStrategy
---@field table? moonshard.RecordedStrategy
---@field parent? { name: string, key: string, join_key: string }
---@field trials? { keys: table<string, string>, outcome: string }[] where a user's plugin put some made-up keys
---@field declared_with string[] the sharded and broadcast tables of the rules file

---@param a any
---@param b any
---@return boolean
function description.is_same(a, b)
  if type(a) ~= "table" or type(b) ~= "table" then return a == b end
  for key, value in pairs(a) do
    if not description.is_same(value, b[key]) then return false end
  end
  for key in pairs(b) do
    if a[key] == nil then return false end
  end
  return true
end

---@param rule moonshard.StrategyRule
---@return moonshard.RecordedStrategy
local function describe_strategy(rule)
  local plugin, props = rule.definition.plugin, {}
  for name, value in pairs(rule.definition.props) do
    props[name] = type(value) == "number" and ("%.17g"):format(value) or tostring(value)
  end
  return {
    kind = rule.kind, algorithm = plugin.name, props = registry.is_built_in(plugin) and props or nil,
    columns = rule.columns, targets = rule.targets,
  }
end

---@param logical moonshard.Table
---@param relation moonshard.Relation
---@param parent_keys? table<string, string> a child is placed by the type of its parent's key
---@return table<string, string>? types nil if a sharding column is missing, or cannot be a key
function description.key_types(logical, relation, parent_keys)
  local types, link = {}, logical.parent_link
  if link and link.looked_up then return types end
  local item = { table = logical, relation = relation }
  for name, key in pairs(conditions.keys(item --[[@as moonshard.Item]])) do
    if not key.family then return nil end
    types[name] = link and parent_keys and parent_keys[link.parent_key] or key.type
  end
  if logical.hinted then types[description.HINT] = "int4" end
  return types
end

---@param logical moonshard.Table
---@param source string
---@param keys table<string, string>
---@return moonshard.PlacementRecord record with no members yet
function description.of(logical, source, keys)
  local record = { kind = logical.kind, source = source, keys = keys, nodes = {}, members = {}, declared_with = {} }
  for _, node in ipairs(logical.nodes_on[source]) do
    record.nodes[#record.nodes + 1] = not node.dynamic and node.table or nil
  end
  local link = logical.parent_link
  record.parent = link and { name = link.parent.name, key = link.parent_key, join_key = link.join_key }
  for _, level in ipairs(link and {} or description.LEVELS) do
    record[level] = logical[level] and describe_strategy(logical[level].rule)
  end
  return record
end

---@param record moonshard.PlacementRecord
---@return boolean
function description.has_plugin(record)
  return (record.database and not record.database.props or record.table and not record.table.props) == true
end

---@param record moonshard.PlacementRecord
---@return string text for messages, such as "sharded on id by MOD (sharding-count 2)"
function description.text(record)
  local parent, parts = record.parent, {}
  if parent then return ("a child of %s by %s = %s"):format(parent.name, parent.join_key, parent.key) end
  for _, level in ipairs(description.LEVELS) do
    local recorded = record[level]
    if recorded then
      parts[#parts + 1] = ("on %s by %s"):format(recorded.columns[1] and table.concat(recorded.columns, ", ")
        or "a hint", recorded.algorithm)
    end
  end
  return parts[1] and "sharded " .. table.concat(parts, " and ") or record.kind
end

---@alias moonshard.Strategies { database: moonshard.Strategy?, table: moonshard.Strategy? }

---@param record moonshard.PlacementRecord whose algorithms are all built in
---@param name string of its table
---@return moonshard.Strategies
function description.strategies(record, name)
  local built, spell = {}, names.fold(name) == name and names.fold or names.keep
  for _, level in ipairs(description.LEVELS) do
    local recorded = record[level]
    if recorded then
      local plugin = assert(registry.find("algorithm", recorded.algorithm))
      local rule = {
        kind = recorded.kind, targets = recorded.targets, columns = recorded.columns, table_name = name,
        definition = { name = plugin.name, plugin = plugin, props = recorded.props },
      }
      rule.algorithm = registry.instantiate(plugin, recorded.props, table.move(rule.targets, 1, #rule.targets, 1, {}),
        strategy.columns(rule, names.keep), rule.kind)
      built[level] = strategy.wrap(rule, spell, level == "table" and spell or names.keep)
    end
  end
  return built
end

local ONLY_HINT = { description.HINT }

---@param by? moonshard.Strategy
---@param types table<string, string>
---@param texts table<string, string> keys by column
---@return string|false|nil target false if no target takes the keys; nil if they do not tell
function description.target(by, types, texts)
  if not by then return nil end
  local keys, key_types = {}, {}
  for i, column in ipairs(by.columns[1] and by.columns or ONLY_HINT) do
    key_types[i] = types[column]
    keys[i] = texts[column] and types[column] and canonical.reader(types[column]).text(texts[column])
    if keys[i] == nil then return nil end
  end
  local ok, target = pcall(by.exact, keys[2] and keys or keys[1], keys[2] and key_types or key_types[1])
  if ok then return target or false end
end

---Where keys lie as one data source sees it, which does not depend on what the sources are called.
---@param strategies moonshard.Strategies
---@param record moonshard.PlacementRecord
---@return fun(texts: table<string, string>): string? outcome a table here, ANY_NODE or ELSEWHERE; nil for no place
function description.outcomes(strategies, record)
  -- Made-up keys are in no directory. Only stored rows can tell whether such a rule fits.
  if directory.routes(strategies) then return function() return nil end end
  local is_here = {}
  for _, name in ipairs(record.nodes) do is_here[name] = true end
  return function(texts)
    local source = description.target(strategies.database, record.keys, texts)
    local name = description.target(strategies.table, record.keys, texts)
    if strategies.database and not source or strategies.table and not name then return nil end
    if source and source ~= record.source then return description.ELSEWHERE end
    if not name then return record.nodes[2] and description.ANY_NODE or record.nodes[1] end
    return is_here[name] and name or not source and description.ELSEWHERE or nil
  end
end

return description
