-- Fixes the clock and the generated keys for the rest of the process, so that a plan is the same on every run.
local snowflake = require "moonshard.plugins.keys.snowflake"
local uuid = require "moonshard.plugins.keys.uuid"

local fixed = {}

local NEW_YEAR_2024 = 1704067200

local now, drawn, given, taken = NEW_YEAR_2024, 0, {}, 0

local function draw()
  drawn = drawn + 1
  return drawn
end

---Call before any plugin is loaded, since one may keep `os.time` in a local.
function fixed.install()
  local time, date = os.time, os.date
  rawset(os, "time", function(fields) return fields and time(fields) or now end)
  rawset(os, "date", function(format, at) return date(format or "%c", at or now) end)
  rawset(snowflake, "new", function() return { next = draw } end)
  rawset(uuid, "new", function(props)
    local format = ("00000000-0000-%d000-8000-"):format(props.version):gsub("-", props.dashes and "-" or "") .. "%012x"
    return { next = function() return format:format(draw()) end }
  end)
end

---Lets a test's `keys` come before those of any generator.
---@param rules moonshard.Rules not yet given to an engine
function fixed.adopt(rules)
  for _, logical in ipairs(rules.spellings) do
    local key = logical.key
    if key then
      local generate = key.generator.next
      key.generator = {
        next = function()
          taken = taken + 1
          return given[taken] or generate()
        end,
      }
    end
  end
end

---@param case moonshard.RuleTest
---@param last integer generated keys count on from here
function fixed.reset(case, last)
  now, drawn, given, taken = case.now or NEW_YEAR_2024, last, case.keys or {}, 0
  math.randomseed(last)
end

---@return integer
function fixed.last_key()
  return drawn
end

return fixed
