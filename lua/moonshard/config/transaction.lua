-- The transaction settings, given as a top-level key or as a !TRANSACTION rule.
local form = require "moonshard.config.form"

local transaction = { tag = "!TRANSACTION" }

transaction.form = form.record {
  defaultType = form.scalar { type = "string", one_of = { "LOCAL", "XA", "BASE" } },
  providerType = form.ignored,
  props = form.ignored,
}

---@param section moonshard.Record
---@param _ moonshard.Rules
---@param report moonshard.Report
function transaction.apply(section, _, report)
  if (section.defaultType or "LOCAL") ~= "LOCAL" then
    report:problem(section.lines.defaultType, "%s transactions are not supported yet", section.defaultType)
  end
end

return transaction
