-- Makes up keys on which two rules are likely to differ if they differ at all: every number, word and year in their
-- props, the neighbours of those, and a spread of others. They are the same on every run.
local canonical = require "moonshard.key.canonical"
local date_pattern = require "moonshard.compat.date_pattern"
local description = require "moonshard.exec.record.description"
local integer = require "moonshard.key.integer"
local sorted_keys = require("moonshard.util.collections").sorted_keys

local trial_keys = {}

local DAY, YEAR = 86400, 31556952
local USUAL_YEAR, MOST_YEARS = 2025, 60
local IS_TIME = { date = true, timestamp = true, timestamptz = true }

-- Park and Miller's generator, since math.random's state belongs to the application.
local function new_random(state)
  return function()
    state = state * 48271 % 2147483647
    return state
  end
end

local function year_in(digits)
  return tonumber(digits:match "^19%d%d" or digits:match "^2[01]%d%d" or "")
end

local function read_props(records)
  local found, named_years = { words = {}, years = {}, patterns = {} }, {}
  for _, record in ipairs(records) do
    for _, level in ipairs(description.LEVELS) do
      local props = record[level] and record[level].props or {}
      for _, target in ipairs(record[level] and record[level].targets or {}) do
        named_years[#named_years + 1] = year_in(target:match "%d%d%d%d+" or "")
      end
      for _, text in pairs(props) do
        for digits in text:gmatch "%d+" do
          local number, year = integer.read(digits), year_in(digits)
          for step = -1, number and 1 or -2 do
            table.insert(found.words, integer.text(0LL + number + step))
            table.insert(found.words, integer.text(0LL - number + step))
          end
          if year then table.insert(found.years, year) end
        end
        for word in text:gmatch "%s*([^=,]-)%s*=" do table.insert(found.words, word) end
        for word in text:gsub("''", "\0"):gmatch "'([^']*)'" do table.insert(found.words, (word:gsub("%z", "'"))) end
      end
      if props["datetime-pattern"] then
        table.insert(found.patterns, date_pattern.compile(props["datetime-pattern"]))
      end
    end
  end
  -- A datetime-upper may lie decades after the last table.
  if named_years[1] then found.years = named_years end
  table.sort(found.words)
  table.sort(found.years)
  return found
end

-- A third of the times are 00:00:00 and a third 23:59:59, since a new time zone or interval moves those first.
local function time_text(found, family, roll)
  local first = found.years[1] or USUAL_YEAR
  local years = math.min((found.years[#found.years] or first) - first, MOST_YEARS) + 2
  local seconds, kind = (first - 1970) * YEAR - DAY + roll() % (years * YEAR), roll() % 3
  if kind > 0 then seconds = seconds - seconds % DAY + 1 - kind end
  if IS_TIME[family] or not found.patterns[1] then
    return os.date(family == "date" and "!%Y-%m-%d" or "!%Y-%m-%d %H:%M:%S+00", seconds)
  end
  return found.patterns[roll() % #found.patterns + 1]:format(seconds * 1e6)
end

local function number_text(roll, i)
  if i % 2 == 0 then return ("%d"):format(i / 2 - 1) end
  local magnitude = math.floor((roll() + roll() % 2 ^ 21 * 2 ^ 31) / 2 ^ (roll() % 52))
  return ("%.0f"):format(roll() % 8 == 0 and 0 - magnitude or magnitude)
end

local function made_up(found, family, roll, i)
  if family == "bool" then return tostring(roll() % 2 == 0) end
  if family == "uuid" then return ("%08x%08x%08x%08x"):format(roll() * 2, roll(), roll(), roll()) end
  if IS_TIME[family] then return time_text(found, family, roll) end
  local kind = (family == "integer" or family == "numeric") and 0 or roll() % 3
  if kind == 0 then return number_text(roll, i) end
  if kind == 1 then return time_text(found, family, roll) end
  return (("%x"):format(roll()):gsub(".", function() return string.char(97 + roll() % 26) end))
end

local function texts_for(found, type_name, count, seed)
  local texts, reader, family, roll = {}, canonical.reader(type_name), canonical.family(type_name), new_random(seed)
  for _, word in ipairs(found.words) do texts[#texts + 1] = reader.text(word) ~= nil and word or nil end
  for i = 1, count do texts[#texts + 1] = made_up(found, family, roll, i) end
  return texts
end

---@param records moonshard.PlacementRecord[] the first gives the columns and their types
---@param count integer how many to add to those that the props suggest
---@return table<string, string>[] rows of key texts by column
function trial_keys.make(records, count)
  local found, columns, lists, rows = read_props(records), sorted_keys(records[1].keys), {}, {}
  for i, column in ipairs(columns) do
    lists[i] = texts_for(found, records[1].keys[column], count, 7919 * i)
  end
  local roll = new_random(1)
  -- Each column in turn goes through its whole list, while the others are drawn at random.
  for leader = 1, #columns do
    for position = 1, #lists[leader] do
      local row = {}
      for i, column in ipairs(columns) do row[column] = lists[i][i == leader and position or roll() % #lists[i] + 1] end
      rows[#rows + 1] = row
    end
  end
  return rows
end

return trial_keys
