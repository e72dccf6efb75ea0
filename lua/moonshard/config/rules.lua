-- The loaded rules: the data sources, and which table a name in a statement means.
local column_rules = require "moonshard.config.column_rules"
local layout = require "moonshard.topology.layout"
local limits = require "moonshard.config.limits"
local names = require "moonshard.topology.names"
local registry = require "moonshard.registry"
local suggest = require "moonshard.util.suggest"
local transaction = require "moonshard.config.transaction"

---@class moonshard.Rules
---@field path string
---@field sources moonshard.Source[]
---@field source_names string[]
---@field source_named table<string, moonshard.Source>
---@field default_source string
---@field group_of table<string, string> the group that has taken a primary or a replica out of `sources`
---@field tables moonshard.Table[] in file order, under their folded names
---@field spellings moonshard.Table[] the same, and also as written where a name has capitals
---@field schema_file? string
---@field props table<string, string>
---@field limits moonshard.Limits
---@field commit moonshard.CommitRules
---@field warnings moonshard.Finding[]
---@field ignored moonshard.Finding[]
---@field homes table<string, string> the source of tables in no rule, by schema, UNQUALIFIED or ANY
---@field encrypted table<string, moonshard.EncryptedColumns>
---@field masked table<string, table>
---@field local_functions table<string, true> by `name` or `schema.name`
---@field plugins moonshard.Registry the global ones as they were at the load, and the file's own
---@field decorators moonshard.Rewriter[] in order
---@field generators table<string, moonshard.Rewriter> by name in lower case
---@field private named table<string, table<string, moonshard.Table>> by schema, UNQUALIFIED or ANY, then name
---@field private line_of table<moonshard.Table, integer>
---@field private implicit table<string, moonshard.Table>
---@field private node_count integer
local Rules = {}
Rules.__index = Rules

Rules.MAX_NODES = 250000

-- Stand-ins for a schema. No real name holds a NUL.
Rules.ANY, Rules.UNQUALIFIED = "\0any", "\0unqualified"

local NONE = {}

---@param path string
---@return moonshard.Rules
function Rules.new(path)
  return setmetatable({
    path = path, sources = {}, source_names = {}, source_named = {}, tables = {}, spellings = {}, props = {},
    homes = {}, named = { [Rules.ANY] = {} }, line_of = {}, implicit = setmetatable({}, { __mode = "v" }),
    node_count = 0, encrypted = {}, masked = {}, limits = limits.defaults(), commit = transaction.defaults(),
    plugins = registry.copy(), decorators = {}, generators = {}, group_of = {}, local_functions = {},
  }, Rules)
end

local function is_system(schema)
  return schema == "information_schema" or schema:find "^pg_" ~= nil
end

---@param schema string|nil
---@param name string both as PostgreSQL folded them
---@return moonshard.Table
function Rules:table(schema, name)
  local scope, source = schema or Rules.UNQUALIFIED, self.default_source
  if not is_system(scope) then
    local found = (self.named[scope] or NONE)[name] or self.named[Rules.ANY][name]
    if found then return found end
    source = self.homes[scope] or self.homes[Rules.ANY] or source
  end
  local key = scope .. "\0" .. name
  local implicit = self.implicit[key]
  if not implicit then
    implicit = layout.build("single", nil, name, { { source = source, table = name } }, names.keep)
    implicit.implicit, self.implicit[key] = true, implicit
  end
  return implicit
end

---@param schema string|nil
---@param name string
---@return moonshard.EncryptedColumns|nil
function Rules:encrypted_columns(schema, name)
  return column_rules.find(self.encrypted, schema, name)
end

---@param schema string|nil
---@param name string
---@return table|nil columns a list of `{ table, name, mask }`, with a map of them in `named`
function Rules:masked_columns(schema, name)
  return column_rules.find(self.masked, schema, name)
end

---@param logical moonshard.Table one of `tables`
---@return integer line of its rule
function Rules:line(logical)
  return self.line_of[logical]
end

-- The rest is for the sections, while the file loads.

---@param source moonshard.Source
function Rules:add_source(source)
  table.insert(self.sources, source)
  table.insert(self.source_names, source.name)
  self.source_named[source.name], self.default_source = source, self.default_source or source.name
end

---@param sources moonshard.Source[] with each group in the place of its members
---@param group_of table<string, string>
function Rules:regroup(sources, group_of)
  self.sources, self.source_names, self.source_named, self.default_source = {}, {}, {}, nil
  self.group_of = group_of
  for _, source in ipairs(sources) do self:add_source(source) end
end

---@param name string
---@param line integer
---@param report moonshard.Report
---@return boolean
function Rules:check_source(name, line, report)
  if self.source_named[name] then return true end
  if self.group_of[name] then
    report:problem(line, 'data source "%s" is a member of "%s"; name that group instead', name, self.group_of[name])
  elseif #self.sources > 0 then
    report:problem(line, 'unknown data source "%s"%s', name, suggest.advice(name, self.source_names))
  end
  return false
end

---Takes nodes from the file's allowance.
---@param count number
---@param line integer
---@param report moonshard.Report
---@return boolean
function Rules:reserve_nodes(count, line, report)
  if self.node_count + count > Rules.MAX_NODES then
    report:problem(line, "more than %d data nodes in one rules file", Rules.MAX_NODES)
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
function Rules:cover(scope, added, line, report)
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
function Rules:add_table(rule, report)
  local schema, name = names.split(rule.name)
  local fault = names.fault(name) or (schema and names.fault(schema)) or (name:find "%." and "has too many dots")
  if schema and is_system(names.fold(schema)) then fault = "is in a system schema" end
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
function Rules:sort_tables()
  local line_of, position = self.line_of, {}
  for i, listed in ipairs(self.tables) do position[listed] = i end
  table.sort(self.tables, function(a, b)
    if line_of[a] ~= line_of[b] then return line_of[a] < line_of[b] end
    return position[a] < position[b]
  end)
end

return Rules
