-- Decides whether a statement in a transaction block may run as a prepared statement.
-- The server refuses one whose table has changed, and that would fail the transaction. So its first run in a block is
-- under a savepoint, after which it can be sent again. Its tables are then locked, and later runs need none.
local new_table = require "table.new"

local prepared_in_block = {}

-- A savepoint under which rows are written takes a transaction id. A server process caches 64 of them, and beyond that
-- every other session's snapshots slow down.
local MOST_SAVEPOINTS = 24

---@param route moonshard.Route
---@return moonshard.SourceSql? unit the only one, if the statement is no more than that
local function only_unit(route)
  local units = not (route.distributed or route.call.streams or route.plan.changes_lookup_indexes) and route.units
  return units and not units[2] and units[1] or nil
end

---@param open moonshard.Block
---@param source string
---@param sql string a unit's
---@param params any[]?
---@param settings moonshard.Settings the session's
---@return "first"|"again"|nil run as for `choose`, for a unit that gets no savepoint for another reason
function prepared_in_block.run_of(open, source, sql, params, settings)
  local ran_on = open.ran[source]
  if ran_on and ran_on[sql] == settings then return "again" end
  -- A text with its values written in seldom comes again.
  return params and params[1] ~= nil and open.first_runs < MOST_SAVEPOINTS and "first" or nil
end

---Call when a unit's "first" run has succeeded.
---@param open moonshard.Block
---@param source string
---@param sql string
---@param settings moonshard.Settings
function prepared_in_block.note(open, source, sql, settings)
  local ran_on = open.ran[source] or new_table(0, 4)
  open.ran[source], ran_on[sql] = ran_on, settings
  open.first_runs = open.first_runs + 1
end

---@param route moonshard.Route
---@param open moonshard.Block
---@param has_savepoint any the statement gets one anyway
---@return "first"|"again"|nil run nil if it is not to be prepared; a "first" run must be undoable
function prepared_in_block.choose(route, open, has_savepoint)
  -- After DDL in the block, even a table that is locked may have changed.
  local unit = not open.schema_cache and only_unit(route)
  if not unit then return nil end
  if has_savepoint then return "first" end
  return prepared_in_block.run_of(open, unit.source, unit.sql, unit.params, route.call.session.dispatcher.settings)
end

---The first statement on a source needs no savepoint, since that source's whole branch can be rolled back.
---@param route moonshard.Route of a "first" run
---@return string? source the statement's, if it is the first there and uses no other
function prepared_in_block.new_source(route)
  local plan, current = route.plan, assert(route.call.session.dispatcher.transaction)
  if not route.is_point or plan.sequence_effects or plan.advisory_locks or plan.indexed_read then return nil end
  local source = route.units[1].source
  return not (current.failed or current.branch_on[source] or current:keeps_snapshot()) and source or nil
end

---Call when a "first" run has succeeded.
---@param route moonshard.Route
---@param open moonshard.Block
function prepared_in_block.passed(route, open)
  local unit = assert(only_unit(route))
  prepared_in_block.note(open, unit.source, unit.sql, route.call.session.dispatcher.settings)
end

return prepared_in_block
