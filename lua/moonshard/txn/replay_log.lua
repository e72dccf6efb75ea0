-- The commands that every branch of a transaction must have run: BEGIN, settings and savepoints.
-- A branch gets those that it lacks ahead of its next statement, in the same round trip.
local own_statements = require "moonshard.txn.own_statements"
local settings = require "moonshard.pg.settings"

local replay_log = {}

-- A server's own limit stands. Asking takes the snapshot, which only matters above READ COMMITTED.
local LIMIT_WAITS = "SELECT pg_catalog.set_config('lock_timeout', '%d', true) "
  .. "WHERE pg_catalog.current_setting('lock_timeout') = '0'"
local LIMIT_WAITS_BLINDLY = "SET LOCAL lock_timeout = %d"

-- The savepoints at the first positions of a log come in most transactions.
local COMMON_POSITIONS = 16
local SAVEPOINTS, RELEASES, IS_COMMON = {}, {}, { BEGIN = true }

---@param position integer of the command in the log
---@return string command
function replay_log.savepoint(position)
  return SAVEPOINTS[position] or ("SAVEPOINT moonshard_" .. position)
end

---@param position integer of the savepoint in the log
---@return string command
function replay_log.release(position)
  return RELEASES[position] or ("RELEASE moonshard_" .. position)
end

for position = 1, COMMON_POSITIONS do
  SAVEPOINTS[position], RELEASES[position] = replay_log.savepoint(position), replay_log.release(position)
  IS_COMMON[SAVEPOINTS[position]], IS_COMMON[RELEASES[position]] = true, true
end

---@param current moonshard.Settings
---@param modes moonshard.Modes?
---@return string[] commands
function replay_log.new(current, modes)
  local commands = { modes and "BEGIN" .. settings.modes_sql(modes) or "BEGIN", nil, nil, nil }
  for i, entry in ipairs(current) do commands[i + 1] = entry.command end
  return commands
end

---Brings `branch.done` up to date. What was queued may have failed, or never been sent.
---@param branch moonshard.Branch with no replies in flight
---@return integer done how many of the commands it has run
function replay_log.progress(branch)
  local completed = branch.connection.completed
  branch.done = branch.done + math.min(branch.queued, completed - branch.mark)
  branch.queued, branch.mark = 0, completed
  return branch.done
end

---@param branch moonshard.Branch
---@param commands string[]
---@param prepares? boolean the commonest commands may be prepared
---@return integer queued
function replay_log.catch_up(branch, commands, prepares)
  local done, connection = replay_log.progress(branch), branch.connection
  for i = done + 1, #commands do
    if prepares and IS_COMMON[commands[i]] then
      own_statements.queue(connection, commands[i])
    else
      branch.is_plain = nil
      connection:queue(commands[i])
    end
  end
  branch.queued = #commands - done
  return branch.queued
end

---Limits the lock waits of a branch whose transaction spans data sources.
---@param connection moonshard.Connection
---@param milliseconds integer
---@param keeps_snapshot boolean
function replay_log.limit_waits(connection, milliseconds, keeps_snapshot)
  own_statements.queue(connection, (keeps_snapshot and LIMIT_WAITS_BLINDLY or LIMIT_WAITS):format(milliseconds))
end

---An entry that does nothing. It says that SET CONSTRAINTS has named a constraint, until a savepoint undoes that.
---@param name string the constraint's, on a node
---@param mode string "DEFERRED" or "IMMEDIATE"
---@return string comment
function replay_log.constraint_note(name, mode)
  return ("/* %s %s */"):format(mode, (name:gsub("%W", function(byte) return ("_%02x"):format(byte:byte()) end)))
end

return replay_log
