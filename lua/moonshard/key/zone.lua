-- Time zones: fixed offsets, and IANA names read from the system's zoneinfo (RFC 8536).
local calendar = require "moonshard.key.calendar"
local errors = require "moonshard.util.errors"
local integer = require "moonshard.key.integer"

local zone = {}

local DAY = 86400
local CYCLE = 146097 * DAY -- dates and weekdays repeat every 400 years
local WIDEST_JUMP = 2 * DAY
local HEADER_SIZE = 44

---@class moonshard.Zone
---@field package starts number[] the instants at which the offset changes, the first being -infinity
---@field package offsets integer[] seconds east of UTC from each start on
---@field package repeats_from number the start of the 400 years that stand for all later ones
local Zone = {}
Zone.__index = Zone

---@private
---@return integer index of the offset in force
---@return integer seconds the same instant of the 400-year cycle, within the table
function Zone:find(seconds)
  if seconds > self.repeats_from then seconds = self.repeats_from + (seconds - self.repeats_from) % CYCLE end
  local starts, low = self.starts, 1
  local high = #starts
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if starts[middle] <= seconds then low = middle else high = middle - 1 end
  end
  return low, seconds
end

local function shifted(micros, seconds)
  return seconds == 0 and micros or integer.narrow(seconds * 1000000LL + micros)
end

---@param micros integer an instant
---@return integer micros what the zone's clocks show
function Zone:to_local(micros)
  if #self.offsets == 1 then return shifted(micros, self.offsets[1]) end
  return shifted(micros, self.offsets[self:find(calendar.seconds(micros))])
end

---A time that occurs twice is the later instant, and a skipped one has the old offset, as in java.sql.Timestamp.
---@param micros integer what the zone's clocks show
---@return integer micros
function Zone:to_utc(micros)
  local index, early = self:find(calendar.seconds(micros) - WIDEST_JUMP)
  local starts, offsets = self.starts, self.offsets
  while starts[index + 1] and starts[index + 1] + offsets[index + 1] <= early + WIDEST_JUMP do index = index + 1 end
  return shifted(micros, -offsets[index])
end

---A lower bound on what the clocks show from an instant on: they may be about to go back.
---@param micros integer
---@return integer micros
function Zone:earliest_from(micros)
  local index, seconds = self:find(calendar.seconds(micros))
  local starts, offsets = self.starts, self.offsets
  local offset = offsets[index]
  while starts[index + 1] and starts[index + 1] <= seconds + WIDEST_JUMP do
    index = index + 1
    offset = math.min(offset, starts[index] - seconds - 1 + offsets[index])
  end
  return shifted(micros, offset)
end

---An upper bound on what the clocks have shown up to an instant: they may just have gone back.
---@param micros integer
---@return integer micros
function Zone:latest_until(micros)
  local index, seconds = self:find(calendar.seconds(micros))
  local starts, offsets = self.starts, self.offsets
  local offset = offsets[index]
  while starts[index] >= seconds - WIDEST_JUMP do
    offset = math.max(offset, starts[index] - seconds + offsets[index - 1])
    index = index - 1
  end
  return shifted(micros, offset)
end

local function fixed(offset)
  return setmetatable({ starts = { -math.huge }, offsets = { offset }, repeats_from = math.huge }, Zone)
end

local function clock_seconds(text)
  local sign, hours, minutes, seconds = text:match("^([+-]?)(%d+):?(%d*):?(%d*)$")
  return (hours * 3600 + (tonumber(minutes) or 0) * 60 + (tonumber(seconds) or 0)) * (sign == "-" and -1 or 1)
end

-- A rule such as M3.5.0/2: month, week (5 is the last), weekday and local time.
local function rule_time(rule, year)
  local month, week, weekday, time = rule:match("^M(%d+)%.(%d)%.(%d)/?(.*)$")
  local first = calendar.days(year, tonumber(month) --[[@as integer]], 1)
  local day = (weekday - calendar.weekday(first)) % 7 + (week - 1) * 7
  if day >= calendar.month_length(year, tonumber(month) --[[@as integer]]) then day = day - 7 end
  return (first + day) * DAY + (time == "" and 7200 or clock_seconds(time))
end

-- The file's last line gives the rule for the years after its table, as in CET-1CEST,M3.5.0,M10.5.0/3.
local function extend(self, footer)
  local standard, summer, begins, ends =
    footer:gsub("<.->", "X"):match("^%a+([%d:+-]+)%a+([%d:+-]*),(M[^,]+),(M[^,]+)$")
  if not standard then return end
  standard = -clock_seconds(standard)
  summer = summer == "" and standard + 3600 or -clock_seconds(summer)
  local starts, offsets = self.starts, self.offsets
  local first_year = calendar.date(math.floor(math.max(starts[#starts], 0) / DAY))
  local function add(start, offset)
    if start > starts[#starts] then starts[#starts + 1], offsets[#offsets + 1] = start, offset end
  end
  for year = first_year, first_year + 403 do
    local on, off = rule_time(begins, year) - standard, rule_time(ends, year) - summer
    if off < on then add(off, standard) end
    add(on, summer)
    add(off, standard)
  end
  self.repeats_from = calendar.days(first_year + 2, 1, 1) * DAY
end

local function decode(data)
  local function signed(at, size)
    local value = (data:byte(at + 1) + 128) % 256 - 128
    for i = 2, size do value = value * 256 + data:byte(at + i) end
    return value
  end
  local function block(at, time_size)
    local flags, leaps = signed(at + 20, 4) + signed(at + 24, 4), signed(at + 28, 4)
    local count, types, names = signed(at + 32, 4), signed(at + 36, 4), signed(at + 40, 4)
    return at + HEADER_SIZE + count * (time_size + 1) + types * 6 + names + leaps * (time_size + 4) + flags, count
  end
  local second_header = block(0, 4)
  local footer_at, count = block(second_header, 8)
  local times_at = second_header + HEADER_SIZE
  local types_at = times_at + count * 9
  local self = fixed(signed(types_at, 4))
  for i = 1, count do
    self.starts[i + 1] = signed(times_at + (i - 1) * 8, 8)
    self.offsets[i + 1] = signed(types_at + data:byte(times_at + count * 8 + i) * 6, 4)
  end
  extend(self, data:match("^\n(.-)\n", footer_at + 1))
  return self
end

local function from_offset(name)
  local sign, clock = name:gsub("^UTC", ""):gsub("^GMT", ""):match("^([+-])([%d:]+)$")
  if not sign then return nil end
  local hours, minutes = clock:match("^(%d%d?):?([0-5]%d)$")
  hours = tonumber(hours or clock:match("^%d%d?$") or "")
  return hours and hours <= 18 and fixed(clock_seconds(("%s%d:%s"):format(sign, hours, minutes or ""))) or nil
end

local function from_file(name)
  if not name:find("^%a[%w_+/-]*$") then return nil end
  local file = io.open((os.getenv("TZDIR") or "/usr/share/zoneinfo") .. "/" .. name, "rb")
  if not file then return nil end
  local data = file:read("*a")
  file:close()
  return data and data:find("^TZif[2-9]") and decode(data) or nil
end

local known = { UTC = fixed(0), Z = fixed(0) }

---@param name? string "UTC" (the default), an offset east of it such as "+08:00", or an IANA name
---@return moonshard.Zone
function zone.named(name)
  name = name or "UTC"
  known[name] = known[name] or from_offset(name) or from_file(name)
    or errors.raise("bad_rules", "unknown time zone %q: write UTC, an offset (+08:00) or a name (Europe/Paris)", name)
  return known[name]
end

return zone
