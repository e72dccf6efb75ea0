-- The rules while their file loads: the sections add data sources and tables through it.
local Rules = require "moonshard.topology.rules"
local layout = require "moonshard.topology.layout"
local limits = require "moonshard.config.limits"
local names = require "moonshard.topology.names"
local registry = require "moonshard.registry"
local suggest = require "moonshard.util.suggest"
local transaction = require "moonshard.config.transaction"

---@class moonshard.Builder: moonshard.Rules
---@field private node_count integer
local Builder = setmetatable({}, Rules)
Builder.__index = Builder

local MAX_NODES = 250000

---@param path string
---@return moonshard.Builder
function Builder.new(path)
  return setmetatable({
    path = path, sources = {}, source_names = {}, source_named = {}, tables = {}, spellings = {}, props = {},
    homes = {}, named = { [Rules.ANY] = {} }, line_of = {}, implicit = setmetatable({}, { __mode = "v" }),
    node_count = 0, encrypted = {}, masked = {}, limits = limits.defaults(), commit = transaction.defaults(),
    plugins = registry.copy(), decorators = {}, generators = {}, group_of = {}, local_functions = {},
  }, Builder)
end

---@param source moonshard.Source
function Builder:add_source(source)
  table.insert(self.sources, source)
  table.insert(self.source_names, source.name)
  self.source_named[source.name], self.default_source = source, self.default_source or source.name
end

---@param sources moonshard.Source[] with each group in the place of its members
---@param group_of table<string, string>
function Builder:regroup(sources, group_of)
  self.sources, self.source_names, self.source_named, self.default_source = {}, {}, {}, nil
  self.group_of = group_of
  for _, source in ipairs(sources) do self:add_source(source) end
end

---@param name string
---@param line integer
---@param report moonshard.Report
---@return boolean
function Builder:check_source(name, line, report)
  if self.source_named[name] then return true end
  if self.group_of[name] then
    report:problem(line, 'data source "%s" is a member of "%s"; name that group instead', name, self.group_of[name])
  elseif #self.sources > 0 then
    report:problem(line, 'unknown data source "%s"%s', name, suggest.advice(name, self.source_names))
  end
  return false
end

---Counts nodes against the limit for one file, before they are built.
---@param count number
---@param line integer
---@param report moonshard.Report
---@return boolean
function Builder:reserve_nodes(count, line, report)
  if self.node_count + count > MAX_NODES then
    report:problem(line, "more than %d data nodes in one rules file", MAX_NODES)
    return false
  end
  self.node_count = self.node_count + count
  return true
end

---Makes `name` in `scope` mean a table.
---@param scope string
---@param added moonshard.Table
---@param line integer
---@param report moonshard.Report
function Builder:cover(scope, added, line, report)
  self.named[scope] = self.named[scope] or {}
  local taken = self.named[scope][added.name] or (scope == Rules.UNQUALIFIED and self.named[Rules.ANY][added.name])
  if taken and taken ~= added then
    local first, second = math.min(line, self.line_of[taken]), math.max(line, self.line_of[taken])
    report:problem(second, 'table "%s" already has a rule, on line %d', names.fold(added.name), first)
  end
  self.named[scope][added.name], self.line_of[added] = added, line
end

---Adds the table that a rule names: folded, and also as written if its name has capitals.
---@param rule { kind: string, name: string, line: integer, places: moonshard.NodeName[] } `name` may have a schema
---@param report moonshard.Report
---@return { table: moonshard.Table, spell: fun(name: string): string }[] spellings the folded one first
function Builder:add_table(rule, report)
  local schema, name = names.split(rule.name)
  local fault = names.fault(name) or (schema and names.fault(schema)) or (name:find "%." and "has too many dots")
  if schema and Rules.is_system(names.fold(schema)) then fault = "is in a system schema" end
  if fault then report:problem(rule.line, 'the table name "%s" %s', rule.name, fault) end
  if schema == "public" and rule.kind ~= "single" then
    report:warn(rule.line, 'the rule for "%s" does not cover the bare name "%s"', rule.name, name)
  end
  local spellings = { { spell = names.fold }, names.fold(name) ~= name and { spell = names.keep } or nil }
  for _, spelling in ipairs(spellings) do
    spelling.table = layout.build(rule.kind, schema, name, rule.places, spelling.spell)
    table.insert(self.spellings, spelling.table)
    self:cover(schema and names.fold(schema) or Rules.ANY, spelling.table, rule.line, report)
    if schema then self:cover(schema, spelling.table, rule.line, report) end
  end
  table.insert(self.tables, spellings[1].table)
  return spellings
end

---Puts the tables in file order, whatever order the sections ran in.
function Builder:sort_tables()
  local line_of, position = self.line_of, {}
  for i, listed in ipairs(self.tables) do position[listed] = i end
  table.sort(self.tables, function(a, b)
    if line_of[a] ~= line_of[b] then return line_of[a] < line_of[b] end
    return position[a] < position[b]
  end)
end

---@return moonshard.Rules rules without the methods that change them
function Builder:finish()
  return setmetatable(self, Rules)
end

return Builder
