-- Finds a statement's advisory locks. All are taken on the default data source, so that each has one holder.
-- A query gets there as one that uses a sequence does (sequences.lua): the rows that it needs are gathered there.
local errors = require "moonshard.util.errors"
local tree = require "moonshard.sql.tree"

local advisory_locks = {}

---By function: it takes a lock that lasts for the "transaction" or the "session", or it is a "release".
---@type table<string, "transaction"|"session"|"release">
advisory_locks.KIND_OF = {
  pg_advisory_xact_lock = "transaction", pg_advisory_xact_lock_shared = "transaction",
  pg_try_advisory_xact_lock = "transaction", pg_try_advisory_xact_lock_shared = "transaction",
  pg_advisory_lock = "session", pg_advisory_lock_shared = "session",
  pg_try_advisory_lock = "session", pg_try_advisory_lock_shared = "session",
  pg_advisory_unlock = "release", pg_advisory_unlock_shared = "release", pg_advisory_unlock_all = "release",
}

---@param node moonshard.Node
---@return string? kind if it calls one of those functions
function advisory_locks.kind_of(node)
  return node.tag == "FuncCall" and advisory_locks.KIND_OF[tree.builtin_name(node.funcname)] or nil
end

-- A write evaluates its expressions where its rows are.
local function check_write(context)
  local home = context.rules.default_source
  for _, item in ipairs(context.statement.tables) do
    local is_read_copy = item.table.kind == "broadcast" and item ~= item.query.target
    if not is_read_copy and (item.table.sources[2] or item.table.sources[1] ~= home) then
      errors.refuse('advisory locks are kept on data source "%s", and this write uses %s elsewhere: '
        .. "take the lock in a SELECT before it, in the same transaction", home, item.table.name)
    end
  end
end

---Sets the plan's `advisory_locks`, and refuses a write that would take one on another source.
---@param context moonshard.Context
---@param plan moonshard.Plan
---@param in_code? table<string, true> the kinds that the statement's functions and triggers use
function advisory_locks.apply(context, plan, in_code)
  local kinds = in_code
  tree.walk(context.statement.root, function(node)
    local kind = advisory_locks.kind_of(node)
    if not kind then return end
    kinds = kinds or {}
    kinds[kind] = true
    if plan.kind ~= "read" and plan.kind ~= "distributed" then check_write(context) end
  end)
  if not kinds then return end
  -- The short paths for points would not note the lock.
  plan.advisory_locks, plan.may_write = kinds, true
  if plan.point then plan.point = nil end
end

return advisory_locks
