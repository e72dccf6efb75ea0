-- Modifying CTE: runs a write inside WITH by itself, and then the rest of the statement over the rows that it returned.
local array = require "moonshard.sql.array"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"
local spool = require "moonshard.exec.spool"
local stamps = require "moonshard.exec.catalog.stamps"

local modifying_cte = { atomic = true }

-- What would let the rest of the statement feel a write of kind $2 that sets the columns $3: a trigger, a view or a
-- rule, inheritance with a table that the rest uses ($5), a foreign key that refers to a changed row, and one that a
-- new row needs from a table that the rest fills ($4).
local TRIGGERS = [[
WITH assigned (columns) AS (SELECT ARRAY(SELECT attnum FROM pg_catalog.pg_attribute
  WHERE attrelid = $1::pg_catalog.regclass AND (attname = ANY ($3) OR attgenerated <> '' AND $3 <> '{}')))
SELECT FROM pg_catalog.pg_trigger WHERE tgrelid = $1::pg_catalog.regclass AND ]] .. stamps.is_users_trigger .. [[

UNION ALL
SELECT FROM pg_catalog.pg_rewrite WHERE ev_class = $1::pg_catalog.regclass
UNION ALL
SELECT FROM pg_catalog.pg_inherits own, pg_catalog.pg_inherits other, pg_catalog.pg_class c
WHERE $1::pg_catalog.regclass IN (own.inhrelid, own.inhparent) AND c.oid IN (other.inhrelid, other.inhparent)
  AND c.relname = ANY ($5)
UNION ALL
SELECT FROM pg_catalog.pg_constraint, assigned WHERE contype = 'f' AND (
  confrelid = $1::pg_catalog.regclass AND ($2 = 'delete' OR confkey && columns)
  OR conrelid = $1::pg_catalog.regclass AND NOT condeferred AND ($2 = 'insert' OR conkey && columns)
    AND (SELECT relname FROM pg_catalog.pg_class WHERE oid = confrelid) = ANY ($4))
LIMIT 1]]

local function names_on(source, tables)
  local names = {}
  for _, logical in ipairs(tables) do
    for _, node in ipairs(logical.nodes_on[source] or {}) do names[#names + 1] = node.table end
  end
  return (array.format(names))
end

local function check_triggers(dispatcher, operator)
  local node = operator.target.table.nodes[1]
  local name, source = quote.name(operator.target.relation.schema) .. "." .. quote.name(node.table), node.source
  local params = { name, operator.command, (array.format(operator.assigned)), names_on(source, operator.filled_later),
    names_on(source, operator.neighbours) }
  if dispatcher:run({ { source = source, sql = TRIGGERS, params = params } })[1].count > 0 then
    errors.refuse("a write to %s cannot stand inside WITH: through triggers, foreign keys, a view or inheritance it "
      .. "would act before the rest of the statement", operator.target.table.name)
  end
end

function modifying_cte.run(operator, call, walker)
  local session = call.session
  local dispatcher = session.dispatcher
  if operator.neighbours[1] then check_triggers(dispatcher, operator) end
  local answer = walker.rows(call, operator.inputs[1])
  call.state[operator.returned] = { "SELECT" }
  if answer.columns[1] then
    answer.exact_text = answer.exact_text and not dispatcher.settings.inexact
    local rows = spool.collect(answer, {
      dispatcher = dispatcher, limits = session.generation.rules.limits, spent = {}, label = operator.target.table.name,
      origin = { source = assert(answer.source), sql = "" }, memo = {},
    })
    local values = {}
    for i = 1, #rows.columns do
      local sql = rows.typed[i]
      values[i] = operator.collations[i] and ("(%s) COLLATE %s"):format(sql, operator.collations[i]) or sql
    end
    call.state[operator.returned] = rows:between("SELECT " .. rows:targets(nil, values) .. " FROM ")
  end
  return walker.run(call, operator.inputs[2])
end

---@param operator moonshard.ModifyingCte
function modifying_cte.explain(operator, _, step)
  step.label, step.detail = "Modifying CTE", operator.target.table.name
end

return modifying_cte
