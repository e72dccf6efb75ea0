-- The !MASK rule: columns whose values are masked in results.
local Definitions = require "moonshard.config.definitions"
local column_rules = require "moonshard.config.column_rules"
local form = require "moonshard.config.form"
local protection = require "moonshard.topology.protection"

local mask = { tag = "!MASK" }

local COLUMN = form.record { maskAlgorithm = form.required(form.string), logicColumn = form.ignored }

mask.form = form.record {
  tables = form.map(form.record { columns = form.map(COLUMN), name = form.ignored }),
  maskAlgorithms = Definitions.form,
}

---@param section moonshard.Record
---@param rules moonshard.Rules
---@param report moonshard.Report
function mask.apply(section, rules, report)
  local mask_named = column_rules.instances("mask", "mask", section.maskAlgorithms, report)
  column_rules.add(rules.masked, section.tables, function(entry)
    local instance = mask_named(entry.value.maskAlgorithm, entry.value.lines.maskAlgorithm)
    return instance and { mask = instance }
  end)
  protection.note(rules)
end

return mask
