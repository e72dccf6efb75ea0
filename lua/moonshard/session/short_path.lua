-- The conditions that a session's short paths share: session/point_in_block.lua and session/repeated_scatter.lua.
-- When session/statement.lua gains a step or a check, add the case that needs it here, so that both decline it.
local trust = require "moonshard.exec.trust"

local short_path = {}

---@param plan moonshard.Plan
---@return any does_more the statement takes more than sending its units and checking its tables
function short_path.does_more(plan)
  return plan.functions or plan.runs_user_code or plan.may_write or plan.uses_unknown_tables
    or plan.leaves_session_state or plan.sequence_effects or plan.advisory_locks or plan.indexed_read
end

---@param session moonshard.Session
---@return boolean is_open neither the session nor its rules can change where a statement goes, or what goes with it
function short_path.is_open_to(session)
  local generation, dispatcher = session.generation, session.dispatcher
  return not (session.hints or dispatcher.pin or generation.switchover or dispatcher.pools.replica_sets
    or next(generation.rules.encrypted))
end

---@param records moonshard.RecordGuard
---@param use moonshard.TableUse
---@param now number
---@return boolean is_trusted its definition was checked within the last second, and no DDL is waiting for it
function short_path.trusts_table(records, use, now)
  return not records.notices[use.table.name] and trust.is_usable(use.relation.checked_at, now)
end

---@param entry moonshard.CodeEntry
---@param source string
---@param now number
---@return boolean is_trusted the source had this code within the last second
function short_path.trusts_code(entry, source, now)
  return not entry.outdated and trust.is_usable(entry.checked_at[source], now)
end

return short_path
