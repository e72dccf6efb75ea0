-- Every operator and method that an expression may use, by signature: "name(Class, Class)".
local calendar = require "moonshard.key.calendar"
local integer = require "moonshard.key.integer"
local java = require "moonshard.compat.java"
local numbers = require "moonshard.compat.groovy.numbers"
local strings = require "moonshard.compat.groovy.strings"

---Names joined by commas, the operands' classes, the result's class, and the code.
---The code gets the time zone after the operands, if `zoned`.
---@alias moonshard.GroovyMethod { [1]: string, [2]: string, [3]: string, [4]: function }

---@type table<string, { result: string, run: function, zoned: boolean? }>
local methods = {}

local function define(names, operands, result, run, zoned)
  for name in names:gmatch("[^,]+") do
    methods[name .. "(" .. operands .. ")"] = { result = result, run = run, zoned = zoned }
  end
end

for _, list in ipairs { numbers, strings } do
  for _, method in ipairs(list) do define(unpack(method)) end
end

for class, hash in pairs(java.hash) do
  define("hashCode", class, "Integer", hash, true)
  define("toString,as String,cast to String,String.valueOf", class, "String", java.text[class])
end

local function define_field(name, classes, field, shift)
  for _, class in ipairs(classes) do
    define(name, class, "Integer", function(micros) return calendar.fields(micros)[field] + shift end)
  end
end

local OLD, NEW = { "Timestamp", "Date" }, { "LocalDateTime", "LocalDate" }
define_field("getYear", OLD, "year", -1900)
define_field("getMonth", OLD, "month", -1)
define_field("getDate", OLD, "day", 0)
define_field("getHours", { "Timestamp" }, "hour", 0)
define_field("getYear", NEW, "year", 0)
define_field("getMonthValue", NEW, "month", 0)
define_field("getDayOfMonth", NEW, "day", 0)
define_field("getDayOfYear", NEW, "day_of_year", 0)
define_field("getHour", { "LocalDateTime" }, "hour", 0)

for _, class in ipairs(OLD) do
  define("getTime", class, "Long", function(micros, zone) return integer.floor_div(zone:to_utc(micros), 1000) end, true)
end
define("toLocalDateTime", "Timestamp", "LocalDateTime", function(micros) return micros end)
define("toLocalDate", "Date", "LocalDate", function(micros) return micros end)

return methods
