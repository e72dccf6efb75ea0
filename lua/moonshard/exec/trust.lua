-- An engine trusts what it has checked in a database, such as a table's definition, for one second. So whoever makes
-- a change can commit it, wait that long, and know that no process still relies on the old state.
local trust = {}

local SECONDS = 1
-- A check is made again this long before it expires.
local RENEWAL_SECONDS = 0.1
local RENEWAL_SPACING_SECONDS = 0.005
-- For a statement that was on its way to the server when the second ended.
local MARGIN_SECONDS = 0.1

-- A statement may wait for a connection, or have many steps. One that is to be sent this long after the last check
-- checks again.
local LATE_SECONDS = 2

-- How long after the last check a statement may reach its server.
trust.ARRIVAL_SECONDS = LATE_SECONDS + MARGIN_SECONDS

-- How long after a change every statement that is sent takes it into account, however early it began.
trust.NOTICE_SECONDS = LATE_SECONDS + 2 * MARGIN_SECONDS

---@param verified_at? number
---@param now number
---@return boolean
function trust.is_late(verified_at, now)
  return verified_at == nil or now - verified_at >= LATE_SECONDS
end

---@param verified_at? number
---@param now number
---@return boolean holds false if the check is to be made again
function trust.holds(verified_at, now)
  return verified_at ~= nil and now - verified_at < SECONDS - RENEWAL_SECONDS
end

local renewed_at = -math.huge

---`holds` for a short path, which cannot check. Shortly before a check expires, a few statements are told to take the
---long path and renew it, and the rest go on. Otherwise all that run at that moment would each make the same check.
---@param verified_at? number
---@param now number
---@return boolean
function trust.is_usable(verified_at, now)
  if trust.holds(verified_at, now) then return true end
  if verified_at == nil or now - verified_at >= SECONDS then return false end
  if math.abs(now - renewed_at) < RENEWAL_SPACING_SECONDS then return true end
  renewed_at = now
  return false
end

---Returns once all that any process verified before the call has expired.
---@param host moonshard.Host
function trust.wait_out(host)
  host.sleep(SECONDS + MARGIN_SECONDS)
end

return trust
