-- `localFunctions`: the functions and procedures that are meant to see only the node where they run.
local form = require "moonshard.config.form"
local names = require "moonshard.topology.names"

local local_functions = {}

local_functions.form = form.list(form.string)

---@param items { line: integer, value: string }[] each `name` or `schema.name`
---@param rules moonshard.Rules
---@param report moonshard.Report
function local_functions.apply(items, rules, report)
  for _, item in ipairs(items) do
    local schema, name = names.split(item.value)
    local fault = names.fault(name) or schema and names.fault(schema) or name:find "%." and "has too many dots"
      or name:find "%(" and "must be written without arguments"
    if fault then report:problem(item.line, 'the function name "%s" %s', item.value, fault) end
    rules.local_functions[item.value], rules.local_functions[names.fold(item.value)] = true, true
  end
end

return local_functions
