-- Runs a write inside WITH by itself, and then the rest of the statement over the rows that it returned.
local errors = require "moonshard.errors"
local held = require "moonshard.exec.merge.held"
local quote = require "moonshard.sql.quote"
local render = require "moonshard.route.render"

local stage = {}

local NOWHERE = {}

-- A foreign key acts on other tables only when a row that it refers to is changed.
local TRIGGERS = [[
SELECT FROM pg_catalog.pg_trigger JOIN pg_catalog.pg_proc p ON p.oid = tgfoid WHERE tgrelid = $1::pg_catalog.regclass
  AND (NOT tgisinternal OR $2 AND proname ~ '^RI_FKey_(cascade|set|noaction_del)') LIMIT 1]]

local function check_triggers(link, plan)
  local node = plan.target.table.nodes[1]
  local name = quote.name(plan.target.relation.schema) .. "." .. quote.name(node.table)
  if link:run({ { source = node.source, sql = TRIGGERS, params = { name, not plan.inserts } } })[1].count > 0 then
    errors.refuse("a write to %s cannot stand inside WITH: its triggers or foreign keys would act before the rest of "
      .. "the statement", plan.target.table.name)
  end
end

local function run_half(call, wide, template, run_statement)
  local unit = render.unit(template, call, NOWHERE)
  local half = { text = unit.sql, params = unit.params, types = unit.types }
  half.session, half.decorator, half.time, half.hint = call.session, wide.decorator, call.time, call.hint
  local answer, routed = run_statement(half)
  local made = routed.generated_keys
  if made then
    local all = call.generated_keys or {}
    call.generated_keys = table.move(made, 1, #made, #all + 1, all)
  end
  return answer
end

---@param call moonshard.Call
---@param wide moonshard.Plan
---@param run_statement fun(call: moonshard.Call): moonshard.Cursor, moonshard.Call
---@return moonshard.Cursor
function stage.run(call, wide, run_statement)
  local plan, session = wide.stage, call.session --[[@as moonshard.Session]]
  local link = session.link
  if plan.has_neighbours then check_triggers(link, plan) end
  local answer = run_half(call, wide, plan.first, run_statement)
  call.returned = { "SELECT" }
  if answer.columns[1] then
    answer.exact_text = answer.exact_text and not link.settings.inexact
    call.returned = held.collect(answer, {
      link = link, limits = session.engine.rules.limits, spent = {}, label = plan.target.table.name,
      origin = { source = assert(answer.source), sql = "" }, memo = {},
    }):select()
  end
  return run_half(call, wide, plan.rest, run_statement)
end

return stage
