-- The !SHARDING rule: tables, their strategies and their key generators.
local Definitions = require "moonshard.config.definitions"
local audit = require "moonshard.config.audit"
local binding = require "moonshard.config.binding"
local broadcast = require "moonshard.config.broadcast"
local children = require "moonshard.config.children"
local directories = require "moonshard.config.directories"
local dynamic_nodes = require "moonshard.topology.dynamic_nodes"
local form = require "moonshard.config.form"
local layout = require "moonshard.topology.layout"
local lookup_indexes = require "moonshard.config.lookup_indexes"
local names = require "moonshard.topology.names"
local nodes = require "moonshard.config.nodes"
local strategy = require "moonshard.topology.strategy"

local sharding = { tag = "!SHARDING" }

local STRATEGY = form.record {
  standard = form.record { shardingColumn = form.string, shardingAlgorithmName = form.required(form.string) },
  complex = form.record {
    shardingColumns = form.required(form.string), shardingAlgorithmName = form.required(form.string),
  },
  hint = form.record { shardingAlgorithmName = form.required(form.string) },
  none = form.node,
}
local KEY_STRATEGY = form.record { column = form.required(form.string), keyGeneratorName = form.string }
local UNIQUE_KEYS = form.scalar { type = "string", one_of = { "GLOBAL", "PER_NODE" } }

sharding.form = form.record {
  tables = form.map(form.record {
    actualDataNodes = form.string,
    lookupIndexes = form.list(form.string),
    databaseStrategy = STRATEGY,
    tableStrategy = STRATEGY,
    uniqueKeys = UNIQUE_KEYS,
    keyGenerateStrategy = KEY_STRATEGY,
    auditStrategy = audit.strategy,
    logicTable = form.ignored,
  }),
  autoTables = form.map(form.record {
    actualDataSources = form.string,
    lookupIndexes = form.list(form.string),
    shardingStrategy = STRATEGY,
    uniqueKeys = UNIQUE_KEYS,
    keyGenerateStrategy = KEY_STRATEGY,
    auditStrategy = audit.strategy,
    logicTable = form.ignored,
  }),
  childTables = children.form(UNIQUE_KEYS, KEY_STRATEGY),
  bindingTables = form.list(form.string),
  broadcastTables = form.list(form.string),
  defaultDatabaseStrategy = STRATEGY,
  defaultTableStrategy = STRATEGY,
  defaultShardingColumn = form.string,
  defaultKeyGenerateStrategy = KEY_STRATEGY,
  defaultAuditStrategy = audit.strategy,
  shardingAlgorithms = Definitions.form,
  keyGenerators = Definitions.form,
  auditors = audit.auditors,
  shardingCache = form.ignored,
  scaling = form.ignored,
  scalingName = form.ignored,
}

-- Stands for a strategy whose problem has been reported.
local UNUSABLE = {}

local Loader = {}
Loader.__index = Loader

local COLUMNS_OF = {}

function COLUMNS_OF.standard(self, standard)
  local column = standard.shardingColumn or self.section.defaultShardingColumn
  if not column and not standard.faulty then
    self.report:problem(standard.line, "a standard strategy needs a shardingColumn, or a defaultShardingColumn")
  elseif column and column:find(",", 1, true) then
    column = self.report:problem(standard.line, "a standard strategy has one shardingColumn")
  end
  return column and { column }
end

function COLUMNS_OF.complex(self, complex)
  if not complex.shardingColumns then return nil end
  local columns, seen = names.comma_separated(complex.shardingColumns), {}
  for _, column in ipairs(columns) do
    if seen[names.fold(column)] then return self.report:problem(complex.line, '"%s" is listed twice', column) end
    seen[names.fold(column)] = true
  end
  return columns[1] and columns or self.report:problem(complex.line, "shardingColumns is empty")
end

function COLUMNS_OF.hint()
  return {}
end

---Resolves a strategy to its kind, algorithm and columns; nil for `none`.
function Loader:choice(record)
  local kind
  for _, each in ipairs(record and { "standard", "complex", "hint", "none" } or {}) do
    if kind and record.lines[each] then
      self.report:problem(record.line, "a strategy is %s or %s, not both", kind, each)
    end
    kind = kind or record[each] and each
  end
  if not COLUMNS_OF[kind] then return record and record.faulty and UNUSABLE or nil end
  local columns, name = COLUMNS_OF[kind](self, record[kind]), record[kind].shardingAlgorithmName
  local definition = name and self.algorithms:find(name, record[kind].lines.shardingAlgorithmName)
  return definition and columns and { kind = kind, definition = definition, columns = columns } or UNUSABLE
end

---A strategy that is left empty counts as absent, and so takes the default.
local function is_given(record)
  return record ~= nil and (record.faulty or next(record.lines) ~= nil)
end

function Loader:choice_or_default(record, default_key)
  return self:choice(is_given(record) and record or self.section[default_key])
end

---@return moonshard.StrategyRule|nil
function Loader:strategy_rule(choice, table_name, places, field)
  if not choice or choice == UNUSABLE then return nil end
  local rule = { kind = choice.kind, definition = choice.definition, columns = choice.columns, table_name = table_name }
  rule.targets = layout.distinct(places, field)
  -- The plugin gets lists of its own, which it may sort or keep.
  rule.algorithm = self.algorithms:instantiate(choice.definition,
    ('"%s" for table "%s"'):format(choice.definition.name, table_name), "exact",
    layout.distinct(places, field), strategy.columns(rule, names.keep), choice.kind)
  if rule.algorithm then directories.attach(rule, self.rules, self.report) end
  return rule.algorithm and rule
end

function Loader:generator(record)
  local name, definitions = record.keyGeneratorName, self.generators
  if not name then
    if record.faulty then return nil end
    name = "default key generator"
    local entry = { name = name, line = record.line, value = { type = "SNOWFLAKE", lines = { type = record.line } } }
    definitions = Definitions.read("key_generator", { entry }, self.report)
  end
  local definition = definitions:find(name, record.lines.keyGeneratorName)
  if definition and self.generator_named[name] == nil then
    self.generator_named[name] = definitions:instantiate(definition, ('"%s"'):format(name), "next") or false
  end
  return self.generator_named[name], name, definition
end

function Loader:warn_unplaced(added, line)
  if added.table then return end
  if #added.nodes > #added.sources then
    self.report:warn(line, '"%s" has several tables on a data source and no table strategy, so it takes no inserts',
      added.name)
  elseif #added.sources > 1 and not added.database then
    self.report:warn(line, '"%s" is on several data sources and has no strategy, so it takes no inserts', added.name)
  end
end

function Loader:key_rule(record)
  local key = is_given(record.keyGenerateStrategy) and record.keyGenerateStrategy
    or self.section.defaultKeyGenerateStrategy
  if not is_given(key) then return nil end
  local generator, name, definition = self:generator(key)
  if not (generator and key.column) then return nil end
  return { column = key.column, generator = generator, name = name, definition = definition }
end

local function give_key(spellings, key)
  for _, spelling in ipairs(key and spellings or {}) do
    local column = names.column(key.column, spelling.spell)
    spelling.table.key = { column = column, generator = key.generator, generator_name = key.name }
    spelling.table.key_definition = key.definition
  end
end

---Adds the table, and returns its spellings; nil if its nodes or strategies are unusable.
function Loader:add(entry, places, database_choice, table_choice)
  local record, name = entry.value, select(2, names.split(entry.name))
  local key, requires_key = self:key_rule(record), self.requires_key
  if is_given(record.auditStrategy) then
    requires_key = audit.requires_key(record.auditStrategy, self.section.auditors, self.report)
  end
  if not places then return nil end
  local by_source = self:strategy_rule(database_choice, name, places, "source")
  local by_name = self:strategy_rule(table_choice, name, places, "table")
  local spellings = self.rules:add_table({ kind = "sharded", name = entry.name, line = entry.line, places = places },
    self.report)
  for _, spelling in ipairs(spellings) do
    local added, spell = spelling.table, spelling.spell
    added.requires_key = requires_key
    added.unique_per_node = record.uniqueKeys == "PER_NODE" or nil
    added.database = by_source and strategy.wrap(by_source, spell, names.keep)
    added.table = by_name and strategy.wrap(by_name, spell, spell)
    added.hinted = by_source and by_source.kind == "hint" or by_name and by_name.kind == "hint" or nil
    dynamic_nodes.allow(added, by_name, spell)
  end
  give_key(spellings, key)
  lookup_indexes.apply(record, spellings, self.rules, self.report)
  if record.faulty or (database_choice and not by_source) or (table_choice and not by_name) then return nil end
  self:warn_unplaced(spellings[1].table, entry.line)
  return spellings
end

function Loader:add_listed(entry, name)
  local record = entry.value
  local places = nodes.listed(name, record, self.rules, self.report)
  local database_choice, table_choice = self:choice_or_default(record.databaseStrategy, "defaultDatabaseStrategy"), nil
  if record.actualDataNodes or record.faulty then
    table_choice = self:choice_or_default(record.tableStrategy, "defaultTableStrategy")
  elseif self:choice(record.tableStrategy) then
    self.report:problem(record.lines.tableStrategy, 'table "%s" has a table strategy but no actualDataNodes', name)
  end
  return self:add(entry, places, database_choice, table_choice)
end

function Loader:add_auto(entry, name)
  local record = entry.value
  local choice = self:choice_or_default(record.shardingStrategy, "defaultTableStrategy")
  if not choice and not record.faulty then
    self.report:problem(entry.line, 'auto table "%s" needs a standard shardingStrategy', name)
  end
  return self:add(entry, nodes.dealt(name, record, choice and choice.definition, self.rules, self.report), nil, choice)
end

function Loader:add_all(entries, add, sharded)
  for _, entry in ipairs(entries or {}) do
    local spellings = entry.value and add(self, entry, (select(2, names.split(entry.name))))
    sharded[#sharded + 1] = { name = entry.name, spellings = spellings }
  end
end

---@param section moonshard.Record
---@param rules moonshard.Builder
---@param report moonshard.Report
function sharding.apply(section, rules, report)
  local loader = setmetatable({
    section = section, rules = rules, report = report, generator_named = {},
    algorithms = Definitions.read("algorithm", section.shardingAlgorithms, report),
    generators = Definitions.read("key_generator", section.keyGenerators, report),
    requires_key = audit.requires_key(section.defaultAuditStrategy, section.auditors, report),
  }, Loader)
  local sharded = {}
  loader:add_all(section.tables, Loader.add_listed, sharded)
  loader:add_all(section.autoTables, Loader.add_auto, sharded)
  binding.apply(section.bindingTables or {}, sharded, report)
  dynamic_nodes.settle(rules.spellings)
  children.apply(section.childTables or {}, sharded, loader, function(record, spellings)
    give_key(spellings, loader:key_rule(record))
    lookup_indexes.apply(record, spellings, rules, report)
    for _, spelling in ipairs(spellings) do
      spelling.table.requires_key = loader.requires_key
      spelling.table.unique_per_node = record.uniqueKeys == "PER_NODE" or nil
    end
  end)
  lookup_indexes.settle(rules, report)
  broadcast.add_tables(section.broadcastTables or {}, rules, report)
end

return sharding
