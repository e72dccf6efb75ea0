-- Remembers which data sources could not be reached, so that statements need not each find that out.
local errors = require "moonshard.util.errors"

local health = {}

-- How long a source is avoided by those who have a choice.
local AVOID_SECONDS = 5

---@type table<moonshard.Source, { at: number, silent: boolean, probing_until: number }>
local outage_of = setmetatable({}, { __mode = "k" })

---Call before connecting. While a source is silent, only one caller at a time waits for it.
---@param source moonshard.Source
---@param now number
---@param deadline number
---@return string? why the caller should fail at once
function health.refusal(source, now, deadline)
  local outage = outage_of[source]
  if not (outage and outage.silent) then return nil end
  if now < outage.probing_until then return "the last attempt timed out, and another is under way" end
  outage.probing_until = deadline
end

---@param source moonshard.Source
---@param now number
---@param silent boolean finding out took a long wait
function health.note_failure(source, now, silent)
  outage_of[source] = { at = now, silent = silent, probing_until = 0 }
end

---@param source moonshard.Source
function health.note_answer(source)
  outage_of[source] = nil
end

---@param source moonshard.Source
---@param now number
---@return boolean
function health.is_avoided(source, now)
  local outage = outage_of[source]
  return outage ~= nil and (now < outage.at + AVOID_SECONDS or now < outage.probing_until)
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
