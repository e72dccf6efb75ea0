-- Insert Select: reads the rows of INSERT ... SELECT, and runs its Substatement, the INSERT that lists them, for each
-- batch of them. If the nodes must get their rows in one statement, the batches are staged (exec/staging.lua).
local batches = require "moonshard.exec.batches"
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local insert_selects = require "moonshard.plan.dml.insert_select"
local lossless = require "moonshard.exec.lossless"
local quote = require "moonshard.sql.quote"
local render = require "moonshard.route.render"
local result = require "moonshard.pg.result"
local staging = require "moonshard.exec.staging"
local statement_snapshot = require "moonshard.exec.statement_snapshot"
local targets = require "moonshard.route.targets"
local work_tables = require "moonshard.exec.spool.work_tables"

local insert_select = { atomic = true }

local BATCH_ROWS, BATCH_BYTES = 10000, 4 * 2 ^ 20
local TOO_LARGE = "the rows to insert into %s exceed %s, and cannot go in batches because of %s"

local function describe(call, template, place)
  local unit = render.unit(template, call, place)
  return (call.session.dispatcher:describe(unit.source, unit.sql, unit.types))
end

local function append_rows(list, batch, columns)
  local bytes = 0
  for _, row in ipairs(result.raw(cursor.buffered({ batch, columns = columns })).rows) do
    for i, text in ipairs(row) do
      row[i] = type(text) == "string" and quote.string(text) or "NULL"
    end
    list[#list + 1] = "(" .. table.concat(row, ",") .. ")"
    bytes = bytes + #list[#list]
  end
  return bytes
end

local function open_rows(call, operator, place)
  local dispatcher, units = call.session.dispatcher, { render.unit(operator.rows, call, place) }
  statement_snapshot.apply_in_place(statement_snapshot.of(call), units[1])
  if not dispatcher.settings.inexact then return dispatcher:stream(units)[1] end
  return lossless.run(dispatcher, units, call.session.generation.rules.limits.held_rows)[1]
end

---@return moonshard.Staging? staging if the rows must reach each node in one INSERT
---@return string? obstacle why they cannot even be staged
local function way_to_send(call, operator)
  local dispatcher, logical = call.session.dispatcher, operator.target.table
  if dispatcher.settings.inexact then return nil, "a setting such as DateStyle" end
  local cause = operator.obstacle or batches.obstacle(dispatcher, logical, operator.schema)
  if not cause then return nil, nil end
  local staged, hindrance = nil, operator.hinders_staging
  if not hindrance then staged, hindrance = staging.open(call, logical) end
  return staged, hindrance and ("%s and %s"):format(cause, hindrance)
end

---@return moonshard.Cursor[] answers one for each batch
local function insert_rows(call, operator, walker, rows)
  local limits, answers, list, bytes = call.session.generation.rules.limits, {}, {}, 0
  local most_rows, most_bytes = math.min(limits.held_rows, BATCH_ROWS), math.min(limits.held_bytes, BATCH_BYTES)
  local staged, obstacle, has_asked = nil, nil, false
  local function insert(values)
    call.state[operator.values] = { "VALUES " .. values }
    return walker.run(call, operator.inputs[#operator.inputs], { staging = staged })[1]
  end
  local function flush()
    if staged then staged:add(list, insert) else table.insert(answers, insert(table.concat(list, ","))) end
    list, bytes = {}, 0
  end
  for batch in rows.next, rows do
    bytes = bytes + append_rows(list, batch, rows.columns)
    if #list > most_rows or bytes > most_bytes then
      if not has_asked then has_asked, staged, obstacle = true, way_to_send(call, operator) end
      if not obstacle then flush() end
    end
    local setting = #list > limits.held_rows and "max-gather-rows" or bytes > limits.held_bytes and "max-gather-bytes"
    if setting then errors.raise("limit_exceeded", TOO_LARGE, operator.target.table.name, setting, obstacle) end
  end
  if list[1] then flush() end
  return staged and { staged:store(insert) } or answers
end

-- With no rows the INSERT still needs its privileges and a transaction that may write, and fires statement triggers.
local function insert_nothing(call, operator, place)
  local logical = operator.target.table
  local everywhere = logical.kind == "broadcast" and targets.copies(logical, operator.tables) or { place }
  local answer = call.session.dispatcher:run(render.units(operator.nothing, call, everywhere), true)[1]
  answer.source = place.source
  return { answer }
end

local function run_at(place, operator, call, walker)
  -- Rows that spill are on one source, and `nothing` may need them on every copy.
  local is_shared = operator.target.table.kind == "broadcast" and operator.nothing.inputs
  walker.supply(call, operator.check, { spill = not is_shared and { source = place.source } or nil })
  describe(call, operator.check, place)
  if operator.width then
    local lists = insert_selects.column_lists(operator.types, #describe(call, operator.width, place))
    for name, sql in pairs(lists) do call.state[operator.lists[name]] = { sql } end
  end
  local rows = open_rows(call, operator, place)
  local ok, answers = pcall(insert_rows, call, operator, walker, rows)
  if not ok then
    pcall(rows.close, rows)
    error(answers, 0)
  end
  if not answers[1] then return insert_nothing(call, operator, place) end
  local answer = cursor.concat(answers)
  answer.source = answers[1].source
  return { answer }
end

function insert_select.run(operator, call, walker)
  local tables = work_tables.open(call)
  local answers = run_at(targets.any(operator.target, operator.tables), operator, call, walker)
  tables:drop()
  return answers
end

---@param operator moonshard.InsertSelect
function insert_select.explain(operator, call, step, default_source)
  step.label, step.detail = "Insert Select", operator.target.table.name
  step.finish = render.unit(operator.rows, call, { source = step.source or default_source })
end

return insert_select
