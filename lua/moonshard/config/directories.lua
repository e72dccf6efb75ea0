-- Reads the `directory` field of an algorithm's instance, and checks the table that it names.
local any = require("moonshard.util.collections").any
local directory = require "moonshard.topology.directory"
local names = require "moonshard.topology.names"

local directories = {}

local function is_complete(declared)
  return type(declared) == "table" and type(declared.table) == "string" and type(declared.key) == "string"
    and type(declared.value) == "string"
end

---Sets the rule's `directory`, if its algorithm has one.
---@param rule moonshard.StrategyRule
---@param rules moonshard.Builder
---@param report moonshard.Report
function directories.attach(rule, rules, report)
  local declared, definition = rule.algorithm.directory, rule.definition
  if declared == nil then return end
  local fault = not is_complete(declared) and "its directory must be { table = name, key = column, value = column }"
    or rule.kind == "hint" and "a directory needs a sharding column, by which a tenant's rows can be moved"
  if fault then
    report:problem(definition.line, '"%s": %s', definition.name, fault)
    return
  end
  local new = directory.new(nil, "", names.column(declared.key, names.fold), names.column(declared.value, names.fold))
  new.schema, new.name = names.split(names.fold(declared.table))
  rules.directories = rules.directories or {}
  for _, known in ipairs(rules.directories) do
    if known.schema == new.schema and known.name == new.name then
      if known.key_column ~= new.key_column or known.value_column ~= new.value_column then
        report:problem(definition.line, '"%s": another algorithm reads other columns of the directory "%s"; give each '
          .. "a table of its own", definition.name, new.name)
      end
      rule.directory = known
      return
    end
  end
  new.line, rule.directory = definition.line, new
  table.insert(rules.directories, new)
end

---Call when all the rules have been applied.
---@param rules moonshard.Builder
---@param report moonshard.Report
function directories.check(rules, report)
  for _, each in ipairs(rules.directories or {}) do
    local function is_read(column) return column.name == each.key_column or column.name == each.value_column end
    if rules:table(each.schema, each.name).kind ~= "broadcast" then
      report:problem(each.line, 'the directory "%s" needs a copy on each data source: list it under !BROADCAST',
        each.name)
    elseif any(rules:encrypted_columns(each.schema, each.name) or {}, is_read) then
      report:problem(each.line, 'the key and the value of the directory "%s" cannot be encrypted', each.name)
    end
  end
end

return directories
