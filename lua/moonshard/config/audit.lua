-- ShardingSphere's auditors. Its only one, DML_SHARDING_CONDITIONS, makes a table refuse statements without a key.
local form = require "moonshard.config.form"
local suggest = require "moonshard.util.suggest"

local audit = {}

audit.auditors = form.map(form.record {
  type = form.required(form.scalar { type = "string", one_of = { "DML_SHARDING_CONDITIONS" } }),
  props = form.ignored,
})
audit.strategy = form.record { auditorNames = form.list(form.string), allowHintDisable = form.ignored }

---@param strategy? moonshard.Record
---@param auditors? moonshard.Entry[]
---@param report moonshard.Report
---@return true|nil
function audit.requires_key(strategy, auditors, report)
  local defined, is_defined = {}, {}
  for i, auditor in ipairs(auditors or {}) do defined[i], is_defined[auditor.name] = auditor.name, true end
  local named = strategy and strategy.auditorNames or {}
  for _, item in ipairs(named) do
    if not is_defined[item.value] then
      report:problem(item.line, 'no auditor is defined as "%s"%s', item.value, suggest.advice(item.value, defined))
    end
  end
  return named[1] and true
end

return audit
