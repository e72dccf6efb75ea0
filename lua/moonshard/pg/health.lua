-- Remembers which data sources could not be reached, so that statements need not each find that out.
local errors = require "moonshard.util.errors"

local health = {}

-- How long a source is avoided by those who have a choice.
local AVOID_SECONDS = 5
-- A suspicion lapses unless the watchdog keeps renewing it.
local SUSPECT_SECONDS = 0.5

---@type table<moonshard.Source, { at: number, silent: boolean, stuck: boolean?, probing_until: number }>
local outage_of = setmetatable({}, { __mode = "k" })
---@type table<moonshard.Source, number>
local suspected_at = setmetatable({}, { __mode = "k" })

---Call before connecting. While a source is silent, only one caller at a time waits for it.
---@param source moonshard.Source
---@param now number
---@param deadline? number until when the caller will wait; nil only asks
---@return string? why the caller should fail at once
function health.refusal(source, now, deadline)
  local outage = outage_of[source]
  if not (outage and outage.silent) then return nil end
  if now < outage.probing_until then return "the last attempt timed out, and another is under way" end
  outage.probing_until = deadline or 0
end

---@param source moonshard.Source
---@param now number
---@param silent boolean finding out took a long wait
---@param deadline? number what the caller gave to `refusal`
function health.note_failure(source, now, silent, deadline)
  local outage = outage_of[source] or { probing_until = 0 }
  outage_of[source] = outage
  -- An attempt that began before the outage was known must not make way for a second one beside the current.
  if outage.probing_until == deadline then outage.probing_until = 0 end
  outage.at, outage.silent, outage.stuck = now, silent, silent and outage.stuck
end

---The watchdog's probes have gone unanswered, so open connections are given up too.
---@param source moonshard.Source
---@param now number
function health.note_stuck(source, now)
  health.note_failure(source, now, true)
  outage_of[source].stuck = true
end

---The watchdog's probe is overdue.
---@param source moonshard.Source
---@param now number
function health.note_suspicion(source, now)
  suspected_at[source] = now
end

---@param source moonshard.Source
---@param now number
---@return boolean
function health.is_suspect(source, now)
  return now < (suspected_at[source] or -math.huge) + SUSPECT_SECONDS
end

---@param source moonshard.Source
---@return boolean silent the last attempt to connect timed out
function health.is_silent(source)
  return outage_of[source] ~= nil and outage_of[source].silent
end

---@param source moonshard.Source
---@return boolean
function health.is_stuck(source)
  return outage_of[source] ~= nil and outage_of[source].stuck == true
end

---@param source moonshard.Source
function health.note_answer(source)
  outage_of[source], suspected_at[source] = nil, nil
end

---@param source moonshard.Source
---@param now number
---@return boolean
function health.is_avoided(source, now)
  local outage = outage_of[source]
  return outage ~= nil and (now < outage.at + AVOID_SECONDS or now < outage.probing_until)
    or health.is_suspect(source, now)
end

---@param failure any
---@return boolean is_down the connection failed, or the server is starting or shutting down
function health.is_down(failure)
  return errors.is(failure) and (failure.sqlstate:find "^08" or failure.sqlstate:find "^57P") ~= nil
end

---@param failure any
---@return boolean cannot_connect the source is down, rejects the login, or has no such database
function health.cannot_connect(failure)
  return health.is_down(failure) or errors.is(failure) and (failure.sqlstate:find "^28" ~= nil
    or failure.sqlstate == "3D000")
end

return health
