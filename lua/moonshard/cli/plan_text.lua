-- Lays out a plan for people to read.
local quote = require "moonshard.sql.quote"
local value = require "moonshard.util.value"

local function parameter_list(params)
  local list = {}
  for i = 1, #params do
    local text = value.text(params[i])
    list[i] = ("$%d = %s"):format(i, text and quote.string(text) or "NULL")
  end
  return table.concat(list, ", ")
end

---@param plan moonshard.Route
---@return string
return function(plan)
  local count = #plan.units
  local heading = ("%s, %d unit%s"):format(plan.tier, count, count == 1 and "" or "s")
  local lines = { plan.reason and heading .. ": " .. plan.reason or heading }

  local width = 0
  for _, unit in ipairs(plan.units) do width = math.max(width, #unit.source) end
  local margin = (" "):rep(width + 4)
  local shown, finish = table.move(plan.units, 1, count, 1, {}), plan.finish or {}
  table.move(finish, 1, #finish, count + 1, shown)
  for i, unit in ipairs(shown) do
    if i == count + 1 then lines[#lines + 1] = "then, over those rows:" end
    lines[#lines + 1] = "  " .. unit.source .. margin:sub(#unit.source + 3) .. unit.sql:gsub("\n", "\n" .. margin)
    local parameters = parameter_list(unit.params or {})
    if parameters ~= "" then lines[#lines + 1] = margin .. parameters end
  end
  return table.concat(lines, "\n")
end
