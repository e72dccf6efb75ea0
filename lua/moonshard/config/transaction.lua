-- The transaction settings, given as a top-level key or as a !TRANSACTION rule.
local form = require "moonshard.config.form"

local transaction = { tag = "!TRANSACTION" }

transaction.form = form.record {
  defaultType = form.scalar { type = "string", one_of = { "LOCAL", "XA", "BASE" } },
  recoveryIntervalMilliseconds = form.scalar { type = "integer", min = 0 },
  providerType = form.ignored,
  props = form.ignored,
}

---@class moonshard.CommitRules
---@field best_effort? boolean
---@field recovery_interval? number seconds; nil when recovery does not run by itself

---@return moonshard.CommitRules
function transaction.defaults()
  return { best_effort = false, recovery_interval = 10 }
end

---@param section moonshard.Record
---@param rules moonshard.Rules
---@param report moonshard.Report
function transaction.apply(section, rules, report)
  if section.defaultType == "BASE" then
    report:problem(section.lines.defaultType, "BASE transactions are not supported; use XA or LOCAL")
  end
  local commit, interval = rules.commit, section.recoveryIntervalMilliseconds
  if section.defaultType then commit.best_effort = section.defaultType == "LOCAL" end
  if interval then
    commit.recovery_interval = interval > 0 and interval / 1000 or nil
  elseif commit.best_effort then
    commit.recovery_interval = nil
  end
end

return transaction
