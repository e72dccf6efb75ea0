-- Lays out a plan for people to read.
local quote = require "moonshard.sql.quote"
local value = require "moonshard.value"

local function parameter_list(params)
  local list = {}
  for i = 1, params.n or #params do
    local text = value.text(params[i])
    list[i] = ("$%d = %s"):format(i, text and quote.string(text) or "NULL")
  end
  return table.concat(list, ", ")
end

---@param plan { tier: string, reason: string?, units: { source: string, sql: string, params: table? }[] }
---@return string
return function(plan)
  local count = #plan.units
  local heading = ("%s, %d unit%s"):format(plan.tier, count, count == 1 and "" or "s")
  local lines = { plan.reason and heading .. ": " .. plan.reason or heading }

  local width = 0
  for _, unit in ipairs(plan.units) do width = math.max(width, #unit.source) end
  local margin = (" "):rep(width + 4)
  for _, unit in ipairs(plan.units) do
    lines[#lines + 1] = "  " .. unit.source .. margin:sub(#unit.source + 3) .. unit.sql:gsub("\n", "\n" .. margin)
    local parameters = parameter_list(unit.params or {})
    if parameters ~= "" then lines[#lines + 1] = margin .. parameters end
  end
  return table.concat(lines, "\n")
end
