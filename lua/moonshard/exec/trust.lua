-- An engine trusts what it has checked in a database, such as a table's definition, for one second. So whoever makes
-- a change can commit it, wait that long, and know that no process still relies on the old state.
local trust = {}

local SECONDS = 1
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
---@return boolean
function trust.holds(verified_at, now)
  return verified_at ~= nil and now - verified_at < SECONDS
end

---Returns once all that any process verified before the call has expired.
---@param host moonshard.Host
function trust.wait_out(host)
  host.sleep(SECONDS + MARGIN_SECONDS)
end

return trust
