-- Which isolation level applies, and the rule that keeps SERIALIZABLE true to its name.
--
-- Each server sees only its own share of a transaction's reads and writes. If two transactions both read accounts 0
-- and 1, and each then changes a different one, neither server finds a conflict and both commit. On one data source the
-- server's own checks are complete, so a SERIALIZABLE transaction may use only one.
local errors = require "moonshard.util.errors"

local isolation = {}

local STRICTNESS = { ["repeatable read"] = 1, serializable = 2 }

local SECOND_SOURCE = 'SERIALIZABLE cannot be enforced across data sources, and this needs "%s" as well as "%s": keep '
  .. "to one data source, or use REPEATABLE READ and lock the rows that you rely on with FOR UPDATE"

---The level that was asked for, or else the servers' default. Where their defaults differ, the strictest counts.
---@param pools moonshard.Pools
---@param modes moonshard.Modes?
---@return string level in lower case
function isolation.level(pools, modes)
  local level = modes and modes.transaction_isolation
  if level then return level end
  level = "read committed"
  for _, default in pairs(pools.strict_defaults) do
    if STRICTNESS[default] > (STRICTNESS[level] or 0) then level = default end
  end
  return level
end

---Call with a new connection's `default_transaction_isolation`.
---@param pools moonshard.Pools
---@param source string
---@param level string?
function isolation.note_default(pools, source, level)
  pools.strict_defaults[source] = STRICTNESS[level] and level or nil
end

---Call before a source reads or writes the user's tables. Refuses the second source under SERIALIZABLE.
---@param pools moonshard.Pools
---@param modes moonshard.Modes?
---@param work { data_source: string? } the transaction, or the options of a statement that runs outside one
---@param source string
function isolation.admit(pools, modes, work, source)
  local first = work.data_source
  if not first then
    work.data_source = source
  elseif first ~= source and isolation.level(pools, modes) == "serializable" then
    errors.refuse(SECOND_SOURCE, source, first)
  end
end

return isolation
