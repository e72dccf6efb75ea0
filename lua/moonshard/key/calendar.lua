-- The proleptic Gregorian calendar, on seconds and microseconds since 1970.
local integer = require "moonshard.key.integer"

local calendar = {}

local floor = math.floor
local DAY = 86400
local DAYS_FROM_MARCH_OF_YEAR_0 = 719468

---Days since 1970. Counting years from March puts the leap day last.
---@param year integer
---@param month integer may lie outside 1..12
---@param day integer
---@return integer
function calendar.days(year, month, day)
  year, month = year + floor((month - 3) / 12), (month - 3) % 12
  local leap_days = floor(year / 4) - floor(year / 100) + floor(year / 400)
  return year * 365 + leap_days + floor((153 * month + 2) / 5) + day - 1 - DAYS_FROM_MARCH_OF_YEAR_0
end

---@param days integer since 1970
---@return integer year
---@return integer month
---@return integer day
function calendar.date(days)
  local year = 1970 + floor((days - 61) / 365.2425) -- the year that began last March, or the one before
  if days >= calendar.days(year + 1, 3, 1) then year = year + 1 end
  local of_year = days - calendar.days(year, 3, 1)
  local month = floor((5 * of_year + 2) / 153)
  return year + floor((month + 2) / 12), (month + 2) % 12 + 1, of_year - floor((153 * month + 2) / 5) + 1
end

---@param days integer since 1970
---@return integer weekday 1 for Monday to 7
function calendar.weekday(days)
  return (days + 3) % 7 + 1
end

---@param year integer
---@param month integer may lie outside 1..12
---@return integer
function calendar.month_length(year, month)
  return calendar.days(year, month + 1, 1) - calendar.days(year, month, 1)
end

---@param micros integer
---@return integer seconds rounded down
function calendar.seconds(micros)
  return integer.floor_div(micros, 1000000)
end

---@class moonshard.CalendarFields
---@field year integer
---@field month integer
---@field day integer
---@field hour integer
---@field minute integer
---@field second integer
---@field microsecond integer
---@field weekday integer 1 for Monday to 7
---@field day_of_year integer

---@param micros integer
---@return moonshard.CalendarFields
function calendar.fields(micros)
  local seconds = calendar.seconds(micros)
  local days = floor(seconds / DAY)
  local year, month, day = calendar.date(days)
  return {
    year = year, month = month, day = day,
    hour = floor(seconds / 3600) % 24, minute = floor(seconds / 60) % 60, second = seconds % 60,
    microsecond = integer.floor_mod(micros, 1000000),
    weekday = calendar.weekday(days), day_of_year = days - calendar.days(year, 1, 1) + 1,
  }
end

---@param micros integer
---@return string date as YYYY-MM-DD
---@return string time as HH:MM:SS, with a fraction if there is one
function calendar.text(micros)
  local at = calendar.fields(micros)
  local fraction = (".%06d"):format(at.microsecond):gsub("%.?0*$", "")
  return ("%04d-%02d-%02d"):format(at.year, at.month, at.day),
    ("%02d:%02d:%02d%s"):format(at.hour, at.minute, at.second, fraction)
end

return calendar
