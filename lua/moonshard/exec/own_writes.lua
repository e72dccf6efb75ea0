-- Lets a session read its own writes although replicas lag: a replica serves it only after replaying them.
--
-- A write costs nothing extra. The next read asks the primary how far its WAL reaches, and then asks the replica
-- whether it has got that far. Both answers are kept until the next write.
local failover = require "moonshard.pg.failover"
local result = require "moonshard.pg.result"

local own_writes = {}

---What is known since a writer's last write.
---@class moonshard.Replay
---@field position_of table<string, string> by replica group: a WAL position that lies after the write
---@field has_replayed table<string, true|moonshard.FoundServer> by replica; one with several hosts names the server

-- A standby rejects a default of SERIALIZABLE.
local BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
-- After `SET synchronous_commit = off`, a commit may lie beyond the position that has been written out.
local POSITION = "SELECT pg_catalog.pg_current_wal_insert_lsn()"
local HAS_REPLAYED = "SELECT NOT pg_catalog.pg_is_in_recovery() OR pg_catalog.pg_last_wal_replay_lsn() >= '%s'"

local ONLY_READS = { read = true, session = true, empty = true }
local MAIN_THREAD = {}
local WEAK_KEYS = { __mode = "k" }

---@type table<moonshard.Engine, table<any, moonshard.Replay>>
local replays_of = setmetatable({}, WEAK_KEYS)
---@type table<moonshard.Block, true>
local has_written = setmetatable({}, WEAK_KEYS)

-- Each `engine:query` and `engine:transaction` has a new session, so the coroutine that calls them counts as a writer
-- too.
local function writers(session)
  return { session, coroutine.running() or MAIN_THREAD }
end

---Call before each statement. In a transaction that has written, any statement may be the one that commits.
---@param session moonshard.Session
---@param plan moonshard.Plan
function own_writes.note(session, plan)
  local open = session.block
  if ONLY_READS[plan.kind] and not (plan.may_write or open and has_written[open]) then return end
  if open then has_written[open] = true end
  local replays = replays_of[session.owner] or setmetatable({}, WEAK_KEYS)
  local replay = { position_of = {}, has_replayed = {} }
  replays_of[session.owner] = replays
  for _, writer in ipairs(writers(session)) do replays[writer] = replay end
end

local function ask(session, source, sql)
  return result.first_column(session.dispatcher:try_out(source, { BEGIN, sql }))[1]
end

---@param session moonshard.Session
---@param group string
---@param replica string
---@return boolean replayed the replica has all that the session has written
function own_writes.are_on(session, group, replica)
  local replays, source = replays_of[session.owner], session.dispatcher.pools.named[replica].source
  for _, writer in ipairs(replays and writers(session) or {}) do
    local replay = replays[writer]
    if replay and replay.has_replayed[replica] ~= (failover.current(source) or true) then
      replay.position_of[group] = replay.position_of[group] or ask(session, group, POSITION)
      if ask(session, replica, HAS_REPLAYED:format(replay.position_of[group])) ~= "t" then return false end
      replay.has_replayed[replica] = failover.current(source) or true
    end
  end
  return true
end

return own_writes
