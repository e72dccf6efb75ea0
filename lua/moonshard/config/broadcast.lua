-- The !BROADCAST rule: tables with a full copy on every data source.
local form = require "moonshard.config.form"
local layout = require "moonshard.topology.layout"
local names = require "moonshard.topology.names"

local broadcast = { tag = "!BROADCAST" }

broadcast.form = form.record { tables = form.list(form.string) }

---@param items { line: integer, value: string }[]
---@param rules moonshard.Builder
---@param report moonshard.Report
function broadcast.add_tables(items, rules, report)
  for _, item in ipairs(items) do
    for _, written in ipairs(names.comma_separated(item.value)) do
      if not rules:reserve_nodes(#rules.sources, item.line, report) then return end
      local places = layout.everywhere(rules.source_names, select(2, names.split(written)))
      rules:add_table({ kind = "broadcast", name = written, line = item.line, places = places }, report)
    end
  end
end

---@param section moonshard.Record
---@param rules moonshard.Builder
---@param report moonshard.Report
function broadcast.apply(section, rules, report)
  broadcast.add_tables(section.tables or {}, rules, report)
end

return broadcast
