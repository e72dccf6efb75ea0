-- COMPLEX_INLINE: a Groovy expression of several keys gives the target's name.
local keys = require "moonshard.key"
local plugin = require "moonshard.plugin"

local java = keys.java

local MODERN = { Timestamp = "LocalDateTime", Date = "LocalDate" }
local LIKELY_CLASSES, MAX_TRIED = { "Long", "String", "Timestamp", "LocalDateTime" }, 4

-- The sharding column that each of the expression's variables names.
local function columns_of(expression, columns, listed)
  local named, used = {}, {}
  for _, column in ipairs(columns) do named[column:lower()] = column end
  local function find(name)
    return named[name:lower()]
      or plugin.refuse("%s is not among the sharding columns (%s)", name, table.concat(columns, ", "))
  end
  for name in (listed or ""):gmatch "[^,%s]+" do find(name) end
  for i, variable in ipairs(expression.variables) do used[i] = find(variable) end
  return used
end

-- The columns' types are not known at load. So try the likely Java classes, and fail only if none compiles.
local function check_compiles(expression, in_zone)
  local count, first_problem = #expression.variables, nil
  if count > MAX_TRIED then return end
  for choice = 0, (#LIKELY_CLASSES) ^ count - 1 do
    local classes = {}
    for i = 1, count do
      classes[i] = LIKELY_CLASSES[math.floor(choice / (#LIKELY_CLASSES) ^ (i - 1)) % #LIKELY_CLASSES + 1]
    end
    local ok, problem = pcall(expression.compile, expression, classes, in_zone)
    if ok then return end
    first_problem = first_problem or problem
  end
  error(first_problem, 0)
end

local function compile(expression, classes, in_zone)
  local ok, evaluate = pcall(expression.compile, expression, classes, in_zone)
  if ok then return evaluate end
  for i, class in ipairs(classes) do classes[i] = MODERN[class] or class end
  return expression:compile(classes, in_zone)
end

return {
  kind = "algorithm",
  name = "COMPLEX_INLINE",
  partial = true,
  props = {
    ["algorithm-expression"] = { type = "string", required = true },
    ["sharding-columns"] = { type = "string" },
    ["allow-range-query-with-inline-sharding"] = { type = "boolean" },
    ["java-type"] = { type = "string", one_of = java.classes },
    zone = { type = "string", default = "UTC" },
  },

  new = function(props, _, columns)
    local override, in_zone = props["java-type"], keys.zone(props.zone)
    local expression, compiled = java.groovy(props["algorithm-expression"]), {}
    local used = columns_of(expression, columns, props["sharding-columns"])
    check_compiles(expression, in_zone)
    return {
      by_value = expression.by_value or override ~= nil,
      exact = function(given, types)
        local classes, values = {}, {}
        for i, column in ipairs(used) do
          classes[i], values[i] = java.object(given[column], types[column], override, in_zone)
          if not classes[i] then return nil end
        end
        local name = table.concat(classes, " ")
        compiled[name] = compiled[name] or compile(expression, classes, in_zone)
        return (compiled[name](unpack(values, 1, #used)))
      end,
    }
  end,
}
