-- Finds tables that no rule names and that exist on several data sources. Each may be a broadcast or child table whose
-- rule was forgotten. Statements on it are refused if its copies have rows and the same columns.
local dispatchers = require "moonshard.exec.dispatcher"
local errors = require "moonshard.util.errors"
local health = require "moonshard.pg.health"
local physical = require "moonshard.topology.physical"
local result = require "moonshard.pg.result"
local shell_sql = require "moonshard.exec.catalog.shell_sql"
local wording = require "moonshard.admin.wording"

local TABLES = [[
SELECT nspname, relname FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'p') AND NOT relispartition AND c.oid >= 16384 AND nspname !~ '^pg_' AND nspname <> 'moonshard'
  AND pg_catalog.pg_table_is_visible(c.oid) AND NOT ]] .. shell_sql.is_shell:format "c.oid" .. [[

  AND NOT EXISTS (SELECT FROM pg_catalog.pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e')
ORDER BY 2]]

local function is_listed(rules, source, schema, name)
  if physical.owners_on(rules, source, name)[1] then return true end
  return not (rules:table(nil, name).implicit and rules:table(schema, name).implicit)
end

local function tables_on(dispatcher, source)
  local ok, answers = pcall(dispatcher.run, dispatcher, { { source = source, sql = TABLES } })
  if ok then return result.raw(answers[1]).rows end
  local _, _, sqlstate = errors.report(answers)
  -- A source that cannot be reached or used has been reported already.
  if health.cannot_connect(answers) or sqlstate == "0A000" then return {} end
  error(answers, 0)
end

---@param engine moonshard.Engine
---@return { severity: string, message: string }[]
return function(engine)
  local dispatcher, rules, names, sources_of, findings = dispatchers.new(engine.pools), engine.rules, {}, {}, {}
  for _, source in ipairs(rules.source_names) do
    for _, row in ipairs(tables_on(dispatcher, source)) do
      local schema, name = row[1], row[2]
      if not is_listed(rules, source, schema, name) then
        if not sources_of[name] then names[#names + 1], sources_of[name] = name, {} end
        table.insert(sources_of[name], source)
      end
    end
  end
  dispatcher:close()
  for _, name in ipairs(names) do
    if sources_of[name][2] then
      local message = ('table "%s" is in no rule but exists on %s, and may be refused if those have the same columns: '
        .. "give it its broadcast, child or sharding rule, or name its data source under !SINGLE")
        :format(name, wording.list(sources_of[name]))
      findings[#findings + 1] = { severity = "warning", message = message }
    end
  end
  return findings
end
