-- Runs DROP SEQUENCE ... CASCADE. Only the default source knows which defaults depend on a sequence, so those are
-- first dropped on all nodes, in the same transaction:
--   DROP SEQUENCE account_id_seq CASCADE  ->  ALTER TABLE account ALTER id DROP DEFAULT; DROP SEQUENCE ...
local block = require "moonshard.session.block"
local definitions = require "moonshard.exec.sequences.definitions"
local executions = require "moonshard.route.execution"
local result = require "moonshard.pg.result"
local sequences = require "moonshard.session.sequences"

local drop_sequence = {}

local DEFAULTS = [[
SELECT DISTINCT nspname, relname,
  pg_catalog.format('ALTER TABLE %s ALTER %I DROP DEFAULT', adrelid::pg_catalog.regclass, attname)
FROM pg_catalog.unnest($1::pg_catalog.text[]) AS dropped
JOIN pg_catalog.pg_depend ON refobjid = pg_catalog.to_regclass(dropped)
  AND refclassid = 'pg_catalog.pg_class'::pg_catalog.regclass AND classid = 'pg_catalog.pg_attrdef'::pg_catalog.regclass
JOIN pg_catalog.pg_attrdef d ON d.oid = objid JOIN pg_catalog.pg_attribute ON attrelid = adrelid AND attnum = adnum
JOIN pg_catalog.pg_class c ON c.oid = adrelid JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
ORDER BY 1, 2, 3]]

local function drop(route, run_statement, run_ddl)
  local call, cascade = route.call, route.plan.dropped_sequences
  local session = call.session
  local rules = session.generation.rules
  for _, owner in ipairs(cascade.owners) do definitions.prepare(session, owner.schema, owner.name) end
  local unit = { source = rules.default_source, sql = DEFAULTS, params = { cascade.names } }
  for _, row in ipairs(result.raw(session.dispatcher:run({ unit })[1]).rows) do
    if rules:table(row[1], row[2]).kind ~= "single" then
      local text = row[3] --[[@as string]]
      run_statement(executions.new({ text = text, params = {}, vars = call.vars, hint = call.hint }, session))
    end
  end
  return sequences.run_ddl(route, run_ddl)
end

---@param route moonshard.Route
---@param run_statement fun(call: moonshard.Execution): moonshard.Cursor
---@param run_ddl fun(route: moonshard.Route): moonshard.Cursor
---@return moonshard.Cursor
function drop_sequence.run(route, run_statement, run_ddl)
  local session = route.call.session --[[@as moonshard.Session]]
  return block.atomically(session, drop, route, run_statement, run_ddl)
end

return drop_sequence
