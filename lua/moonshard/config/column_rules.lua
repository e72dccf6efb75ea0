-- Rules that name a table's columns, as !ENCRYPT and !MASK do. The table itself may be of any kind.
local Definitions = require "moonshard.config.definitions"
local names = require "moonshard.topology.names"

local column_rules = {}

---Gives a function that finds a definition's one instance by name. Equal instances mean equal stored values.
---@param kind string
---@param method string
---@param entries moonshard.Entry[]?
---@param report moonshard.Report
---@return fun(name: string, line: integer): table?, moonshard.Definition?
function column_rules.instances(kind, method, entries, report)
  local definitions, made = Definitions.read(kind, entries, report), {}
  return function(name, line)
    local definition = definitions:find(name, line)
    if definition and made[name] == nil then
      made[name] = definitions:instantiate(definition, ('%s "%s"'):format(kind, name), method) or false
    end
    return made[name] or nil, definition
  end
end

---Files each table's column rules under its name: folded, and also as written if that has capitals.
---@param into table<string, table>
---@param tables moonshard.Entry[]?
---@param build fun(entry: moonshard.Entry, owner: moonshard.Record, spell: fun(name: string): string): table?
function column_rules.add(into, tables, build)
  for _, listed in ipairs(tables or {}) do
    local schema, name = names.split(listed.name)
    for _, spell in ipairs({ names.fold, names.fold(name) ~= name and names.keep or nil }) do
      local list = { named = {}, schema = schema and names.fold(schema), table = spell(name) }
      for _, entry in ipairs(listed.value and listed.value.columns or {}) do
        local rule = entry.value and not entry.value.faulty and build(entry, listed.value, spell)
        if rule then
          rule.table, rule.name, rule.line = list.table, names.column(entry.name, spell), entry.line
          list[#list + 1], list.named[rule.name] = rule, rule
        end
      end
      if list[1] then into[(list.schema or "") .. "\0" .. list.table] = list end
    end
  end
end

return column_rules
