-- Insert Select: reads the rows of INSERT ... SELECT, and then runs its Substatement, the INSERT that lists them.
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local insert_selects = require "moonshard.plan.dml.insert_select"
local lossless = require "moonshard.exec.lossless"
local quote = require "moonshard.sql.quote"
local render = require "moonshard.route.render"
local result = require "moonshard.pg.result"
local statement_snapshot = require "moonshard.exec.statement_snapshot"
local targets = require "moonshard.route.targets"

local insert_select = { atomic = true }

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

local function read_rows(call, operator, place)
  local limits, list, bytes = call.session.generation.rules.limits, {}, 0
  local dispatcher, units = call.session.dispatcher, { render.unit(operator.rows, call, place) }
  statement_snapshot.apply_in_place(statement_snapshot.of(call), units[1])
  local rows = (dispatcher.settings.inexact and lossless.run(dispatcher, units, limits.held_rows)
    or dispatcher:stream(units))[1]
  for batch in rows.next, rows do
    bytes = bytes + append_rows(list, batch, rows.columns)
    local setting = #list > limits.held_rows and "max-gather-rows" or bytes > limits.held_bytes and "max-gather-bytes"
    if setting then
      rows:close()
      errors.raise("limit_exceeded", "the rows to insert into %s exceed %s", operator.target.table.name, setting)
    end
  end
  return list
end

-- With no rows the INSERT still needs its privileges and a transaction that may write, and fires statement triggers.
local function insert_nothing(call, operator, place)
  local logical = operator.target.table
  local everywhere = logical.kind == "broadcast" and targets.copies(logical, operator.tables) or { place }
  local answer = call.session.dispatcher:run(render.units(operator.nothing, call, everywhere), true)[1]
  answer.source = place.source
  return { answer }
end

function insert_select.run(operator, call, walker)
  local place = targets.any(operator.target, operator.tables)
  walker.supply(call, operator.check)
  describe(call, operator.check, place)
  if operator.width then
    local lists = insert_selects.column_lists(operator.types, #describe(call, operator.width, place))
    for name, sql in pairs(lists) do call.state[operator.lists[name]] = { sql } end
  end
  local list = read_rows(call, operator, place)
  if not list[1] then return insert_nothing(call, operator, place) end
  call.state[operator.values] = { "VALUES " .. table.concat(list, ",") }
  return walker.run(call, operator.inputs[#operator.inputs])
end

---@param operator moonshard.InsertSelect
function insert_select.explain(operator, call, step, default_source)
  step.label, step.detail = "Insert Select", operator.target.table.name
  step.finish = render.unit(operator.rows, call, { source = step.source or default_source })
end

return insert_select
