-- Java's DateTimeFormatter patterns, as far as they do not depend on a locale.
local calendar = require "moonshard.key.calendar"
local errors = require "moonshard.util.errors"
local integer = require "moonshard.key.integer"

local date_pattern = {}

-- Each letter's field, and how often it may repeat.
local LETTERS = {
  y = { "year", 4 }, u = { "year", 4 }, Q = { "quarter", 2 }, M = { "month", 2 }, D = { "day_of_year", 3 },
  d = { "day", 2 }, H = { "hour", 2 }, m = { "minute", 2 }, s = { "second", 2 }, S = { "fraction", 9 },
}

---@class moonshard.Pattern
---@field source string
---@field width table<string, integer> the number of letters, for each field present
---@field private parts table[]
---@field private matcher string
local Pattern = {}
Pattern.__index = Pattern

local function part_text(part, at)
  local field, width = part.field, part.width
  if not field then return part.text end
  if field == "fraction" then return ("%06d000"):format(at.microsecond):sub(1, width) end
  local value = field == "quarter" and math.ceil(at.month / 3) or at[field]
  if field == "year" and width == 2 then value = value % 100 end
  local digits = ("%d"):format(value)
  return (field == "year" and width == 4 and #digits > 4 and "+" or ("0"):rep(width - #digits)) .. digits
end

---@param micros integer
---@return string
function Pattern:format(micros)
  local at, out = calendar.fields(micros), {}
  for i, part in ipairs(self.parts) do out[i] = part_text(part, at) end
  return table.concat(out)
end

---Fields that the pattern lacks are those of 1970-01-01 00:00:00.
---@param text string
---@return integer? micros
function Pattern:parse(text)
  local captures, taken = { text:match(self.matcher) }, 0
  if #captures == 0 then return nil end
  local at = { year = 1970, day = 1, day_of_year = 1, quarter = 1, hour = 0, minute = 0, second = 0, fraction = 0 }
  for _, part in ipairs(self.parts) do
    if part.field then
      taken = taken + 1
      local digits = captures[taken]
      if part.field == "fraction" then digits = (digits .. "00000"):sub(1, 6) end
      at[part.field] = tonumber(digits) + (part.field == "year" and part.width == 2 and 2000 or 0)
    end
  end
  local month = at.month or at.quarter * 3 - 2
  if at.year > 99999 or month < 1 or month > 12 or at.day < 1 or at.day > 31 or at.day_of_year < 1
    or at.day_of_year > 366 or at.hour > 23 or at.minute > 59 or at.second > 59 then
    return nil
  end
  local days = self.width.day_of_year and calendar.days(at.year, 1, at.day_of_year)
    or calendar.days(at.year, month, math.min(at.day, calendar.month_length(at.year, month))) -- Java clamps the day
  return integer.narrow((((days * 24 + at.hour) * 60 + at.minute) * 60 + at.second) * 1000000LL + at.fraction)
end

local MAX_FIELDS = 16

---@param source string
---@return moonshard.Pattern
function date_pattern.compile(source)
  local parts, width, matcher, at, fields = {}, {}, "^", 1, 0
  while at <= #source do
    local char, token = source:sub(at, at), source:match("^'[^']*'", at)
    if LETTERS[char] then
      token, fields = source:match("^" .. char .. "+", at), fields + 1
      local field, longest = unpack(LETTERS[char])
      if #token > longest or fields > MAX_FIELDS then
        errors.raise("bad_rules", "%q is not supported in the date pattern %q", token, source)
      end
      parts[#parts + 1], width[field] = { field = field, width = #token }, #token
      local varies = field ~= "fraction" and (#token == 1 or #token == 3 and field == "year")
      matcher = matcher .. "(" .. ("%d"):rep(#token) .. (varies and "%d?%d?%d?%d?)" or ")")
    elseif token or not char:find("[%a'%[%]{}#]") then
      local text = token == "''" and "'" or token and token:sub(2, -2) or char
      parts[#parts + 1], matcher = { text = text }, matcher .. text:gsub("%p", "%%%0")
    else
      errors.raise("bad_rules", "%q is not supported in the date pattern %q (use y Q M d D H m s S)", char, source)
    end
    at = at + #(token or char)
  end
  return setmetatable({ source = source, parts = parts, width = width, matcher = matcher .. "$" }, Pattern)
end

return date_pattern
