-- Starts a statement again with nothing run ahead, when a part that did run ahead has failed.
-- PostgreSQL might never have evaluated that part: it could lie in a dead branch, or behind a filter.
local block = require "moonshard.session.block"
local clone = require "table.clone"
local errors = require "moonshard.util.errors"

local retry_unpushed = {}

-- Too many rows for a subquery, data exceptions, a domain's constraints, and what functions raise.
local BY_VALUES = { ["21"] = true, ["22"] = true, ["23"] = true, ["2F"] = true, ["38"] = true, P0 = true }

local function may_be_needless(call, failure)
  if not errors.is(failure) then return false end
  return failure.uncarried or failure.source and call.fetching > 0 and BY_VALUES[failure.sqlstate:sub(1, 2)]
end

local function is_declined(failure)
  local sqlstate = errors.is(failure) and failure.sqlstate
  return sqlstate == errors.sqlstate.refused or sqlstate == errors.sqlstate.limit_exceeded
end

local function again(route, execute, catalog_for)
  local call, second = route.call, clone(route)
  local checks = call.session.dispatcher.checks
  if checks then checks.sent = {} end
  second.distributed = call.schema_cache.plans:variant(call, catalog_for, "lazy")
  return execute(second)
end

---@param route moonshard.Route whose wide plan has `hazards`
---@param execute fun(route: moonshard.Route): moonshard.Cursor
---@param catalog_for fun(call: moonshard.Execution): moonshard.Catalog
---@return moonshard.Cursor
function retry_unpushed.run(route, execute, catalog_for)
  local session = assert(route.call.session)
  local depth = session.block and block.savepoint(session)
  route.call.fetching = 0
  local ok, answer = pcall(execute, route)
  if not ok and may_be_needless(route.call, answer) and (not depth or pcall(block.rollback_to, session, depth)) then
    local first_failure = answer
    ok, answer = pcall(again, route, execute, catalog_for)
    if not ok and is_declined(answer) then answer = first_failure end
  end
  if not ok then error(answer, 0) end
  if depth then block.release(session, depth) end
  return answer
end

return retry_unpushed
