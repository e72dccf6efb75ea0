-- An engine trusts what it has checked in a database, such as a table's definition, for one second. So whoever makes
-- a change can commit it, wait that long, and know that no process still relies on the old state.
local trust = {}

local SECONDS = 1
-- For a statement that was on its way to the server when the second ended.
local MARGIN_SECONDS = 0.1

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
