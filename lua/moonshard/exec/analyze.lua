-- Runs ANALYZE without a table in a transaction. It locks the catalogs that all of a server's databases share, such as
-- pg_authid, until the commit, so two sources on one server would wait for each other forever. Only the first source
-- therefore gets the statement as typed. The others get a list of their own tables.
local result = require "moonshard.pg.result"

local analyze = {}

local OWN_TABLES = [[
SELECT pg_catalog.string_agg(oid::pg_catalog.regclass::pg_catalog.text, ', ') FROM pg_catalog.pg_class
WHERE relkind IN ('r', 'p', 'm') AND NOT relisshared AND relpersistence <> 't'
  AND pg_catalog.has_schema_privilege(relnamespace, 'USAGE')]]

---@param dispatcher moonshard.Dispatcher with an open transaction
---@param plan moonshard.DdlPlan
---@param units moonshard.SourceSql[] one for each data source
---@return moonshard.Cursor
function analyze.database(dispatcher, plan, units)
  local questions, listed = {}, { units[1] }
  for i = 2, #units do questions[i - 1] = { source = units[i].source, sql = OWN_TABLES } end
  for i, answer in ipairs(questions[1] and dispatcher:run(questions) or {}) do
    local sql = plan.analyze_command .. " " .. result.first_column(answer)[1]
    listed[i + 1] = { source = questions[i].source, sql = sql }
  end
  return dispatcher:run(listed, true)[1]
end

return analyze
