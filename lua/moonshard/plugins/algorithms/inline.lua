-- INLINE: a Groovy expression of the key gives the target's name.
local keys = require "moonshard.key"
local plugin = require "moonshard.plugin"

local java = keys.java

-- `${day.getMonthValue()}` does not compile for java.sql.Date, so the key is then taken as a java.time.LocalDate.
local MODERN = { Timestamp = "LocalDateTime", Date = "LocalDate" }

local function check_variables(expression, text, column)
  for i, variable in ipairs(expression.variables) do
    if i > 1 or column and variable:lower() ~= column:lower() then
      plugin.refuse("`%s` uses %s, but its only variable is the sharding column %s", text, variable,
        column or expression.variables[1])
    end
  end
end

-- `t_${id % 4}` uses its key only modulo 4, so its targets repeat every 4 keys.
local function period_of(text, variable)
  local period = variable and text:match("[{(]%s*" .. variable .. "%s*%%%s*([1-9]%d*)%s*[})+]")
  local _, uses = text:gsub("%f[%w_]" .. (variable or "") .. "%f[^%w_]", "")
  return uses == 1 and tonumber(period) or nil
end

return {
  kind = "algorithm",
  name = "INLINE",
  partial = true,
  props = {
    ["algorithm-expression"] = { type = "string", required = true },
    ["allow-range-query-with-inline-sharding"] = { type = "boolean" }, -- a range always goes to every target
    ["java-type"] = { type = "string", one_of = java.classes },
    zone = { type = "string", default = "UTC" },
  },

  new = function(props, _, columns)
    local text, override, in_zone = props["algorithm-expression"], props["java-type"], keys.zone(props.zone)
    local expression = java.groovy(text)
    check_variables(expression, text, columns and columns[1])

    local compiled, problems = {}, {}
    for _, class in ipairs { "Boolean", unpack(java.classes) } do
      local ok, result = pcall(expression.compile, expression, { class }, in_zone)
      if ok then compiled[class] = result else problems[class] = result end
    end
    if not override then
      for old, modern in pairs(MODERN) do compiled[old] = compiled[old] or compiled[modern] end
    end
    if override and not compiled[override] then error(problems[override], 0) end
    if not next(compiled) then error(problems.Long, 0) end

    return {
      key_period = expression.by_value and not override and period_of(text, expression.variables[1]) or nil,
      by_value = expression.by_value or override ~= nil,
      exact = function(key, type_name)
        local class, value = java.object(key, type_name, override, in_zone)
        if not class then return nil end
        local evaluate = compiled[class]
        if not evaluate then error(problems[class], 0) end
        return (evaluate(value))
      end,
    }
  end,
}
