-- Lists the functions, views and triggers on the data sources that statements would be refused for.
local errors = require "moonshard.util.errors"
local health = require "moonshard.pg.health"
local refused_code = require "moonshard.admin.refused_code"

---@param engine moonshard.Engine
---@return { severity: string, message: string }[]
return function(engine)
  local findings, listed, session = {}, {}, engine:session()
  for _, source in ipairs(engine.rules.source_names) do
    local ok, answer = pcall(refused_code, session.dispatcher, engine.rules, source)
    for _, refusal in ipairs(ok and answer or {}) do
      if not listed[refusal.message] then
        findings[#findings + 1] = { severity = "warning", message = "would be refused: " .. refusal.message }
      end
      listed[refusal.message] = true
    end
    if not ok then
      local _, message = errors.report(answer)
      -- A source that cannot be reached or logged in to has been reported already.
      if not health.cannot_connect(answer) then table.insert(findings, { severity = "error", message = message }) end
    end
  end
  session:close()
  return findings
end
