-- Ends the prepared transactions that a restart of their server left behind, before a new connection serves anyone.
-- Their commit may have been acknowledged, and even a point read, which passes no gate, must then see it.
local control_connection = require "moonshard.pg.control_connection"
local decisions = require "moonshard.txn.decisions"
local health = require "moonshard.pg.health"
local passes = require "moonshard.txn.recovery_pass"

local in_doubt = {}

local LOCK_SECONDS = 0.1

-- A younger one is most likely a commit that is going well. The age also covers a failover, and the restart that
-- follows a backend's crash: neither changes the start time.
local LEFT_BEHIND = [[
  SELECT gid FROM pg_prepared_xacts
  WHERE database = current_database() AND starts_with(gid, $1) AND NOT pg_is_in_recovery()
    AND prepared < greatest(pg_postmaster_start_time(), now() - interval '100 ms')]]

local function list(control)
  return control:read(LEFT_BEHIND, { decisions.GID_PREFIX }).rows
end

-- Only the sources that hold the decisions are asked, so that a stuck one elsewhere delays no connection.
local function sources_to_ask(recovery, own, rows)
  local labels, named, asked = {}, {}, {}
  for _, source in ipairs(recovery.sources) do named[decisions.label(source.name)] = true end
  for _, row in ipairs(rows) do
    local id, _, label = decisions.read_gid(row[1])
    -- Another host may have other names for the sources.
    if id then labels[named[label] and label or "*"] = true end
  end
  for _, source in ipairs(recovery.sources) do
    if source == own or labels["*"] or labels[decisions.label(source.name)] then
      if source ~= own and health.is_avoided(source, recovery.host.now()) then return {} end
      asked[#asked + 1] = source
    end
  end
  return asked
end

---@param recovery moonshard.Recovery
---@param connection moonshard.Connection a new one
function in_doubt.resolve(recovery, connection)
  local source
  for _, primary in ipairs(recovery.sources) do
    if primary.name == connection.source.name then source = primary end
  end
  if not (source and recovery.interval) then return end
  local rows = control_connection.borrow(connection, connection.channel.user_deadline, list)
  local asked = rows[1] and sources_to_ask(recovery, source, rows)
  if not (asked and asked[2]) then return end
  local pass = passes.new(asked, recovery.host, LOCK_SECONDS)
  pass.keeps_decisions = true
  recovery:run(pass)
end

return in_doubt
