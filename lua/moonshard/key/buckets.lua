-- Consecutive spans of time, numbered from 0, stepped as java.time steps them.
local calendar = require "moonshard.key.calendar"
local errors = require "moonshard.util.errors"
local integer = require "moonshard.key.integer"

local buckets = {}

local DAY = 86400000000
local MICROS_IN = {
  millis = 1e3, seconds = 1e6, minutes = 6e7, hours = 36e8, halfdays = DAY / 2, days = DAY, weeks = DAY * 7,
}
local MONTHS_IN = { months = 1, years = 12, decades = 120, centuries = 1200, millennia = 12000 }
local MONTHS_IN_CYCLE = 4800

---@class moonshard.Buckets
---@field start fun(index: integer): integer
---@field index fun(micros: integer): integer for a time that is not before the first bucket
---@field months? integer the step, if it is counted in months
---@field micros? integer the step otherwise

local function by_micros(lower, step)
  return {
    micros = step,
    start = function(index) return integer.narrow((0LL + index) * step + lower) end,
    index = function(micros) return integer.quotient(integer.narrow(0LL + micros - lower), step) end,
  }
end

local function by_months(lower, step)
  local year, month, day = calendar.date(integer.floor_div(lower, DAY))
  local time = integer.floor_mod(lower, DAY)
  -- Each step starts from the last, so a day cut short by a month's end stays short: Jan 31, Feb 29, Mar 29.
  local cut_at = { [28] = math.huge, [29] = math.huge, [30] = math.huge, [31] = math.huge }
  for index = day > 28 and MONTHS_IN_CYCLE or 0, 1, -1 do
    cut_at[calendar.month_length(year, month + index * step)] = index
  end
  local function start(index)
    local longest = index >= cut_at[28] and 28 or index >= cut_at[29] and 29 or index >= cut_at[30] and 30 or 31
    return integer.narrow((0LL + calendar.days(year, month + index * step, math.min(day, longest))) * DAY + time)
  end
  return {
    months = step,
    start = start,
    index = function(micros)
      local in_year, in_month = calendar.date(integer.floor_div(micros, DAY))
      local index = math.floor(((in_year - year) * 12 + in_month - month) / step)
      if (day > 1 or time > 0) and micros < start(index) then return index - 1 end
      return index
    end,
  }
end

---@param lower integer where the first bucket starts, in microseconds
---@param amount integer
---@param unit string the name of a ChronoUnit, in any case
---@return moonshard.Buckets
function buckets.new(lower, amount, unit)
  local name = unit:lower():gsub("_", "")
  local size = MONTHS_IN[name] or MICROS_IN[name]
  if not size then
    errors.raise("bad_rules", "unknown interval unit %q: use one such as Hours, Days or Months", unit)
  end
  if amount < 1 or amount * size > (MONTHS_IN[name] and MONTHS_IN.millennia or 2 ^ 53) then
    errors.raise("bad_rules", "an interval of %d %s is out of range", amount, unit)
  end
  return (MONTHS_IN[name] and by_months or by_micros)(lower, amount * size)
end

return buckets
