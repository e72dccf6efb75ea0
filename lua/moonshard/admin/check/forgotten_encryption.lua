-- Reports every table whose statements would be refused because it has lost its !ENCRYPT rule.
local control_connection = require "moonshard.pg.control_connection"
local errors = require "moonshard.util.errors"
local missing_rule = require "moonshard.exec.encryption.missing_rule"
local store = require "moonshard.exec.record.store"

local function find(control, rules)
  return missing_rule.find(control, rules, control.source.name, store.identify(control))
end

---@param engine moonshard.Engine
---@return { severity: string, message: string }[]
return function(engine)
  local findings = {}
  for _, source in ipairs(engine.rules.sources) do
    local ok, answer = errors.try(control_connection.run, source, engine.pools.host, find, engine.rules)
    -- Other checks report a source that cannot be reached or logged in to.
    -- Only a warning: the table may belong to another application that uses the same database.
    for _, message in ipairs(ok and answer or {}) do
      findings[#findings + 1] = { severity = "warning", message = message }
    end
  end
  return findings
end
