-- Runs INSERT ... SELECT into many nodes: reads the rows, then writes the INSERT that lists them.
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local lossless = require "moonshard.exec.lossless"
local operators = require "moonshard.exec.operators"
local quote = require "moonshard.sql.quote"
local render = require "moonshard.route.render"
local result = require "moonshard.pg.result"
local targets = require "moonshard.route.targets"

local insert_select = {}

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

local function read_rows(call, distributed, place)
  local limits, list, bytes = call.session.generation.rules.limits, {}, 0
  local dispatcher, units = call.session.dispatcher, { render.unit(distributed.selection.rows, call, place) }
  local rows = (dispatcher.settings.inexact and lossless.run(dispatcher, units, limits.rows)
    or dispatcher:stream(units))[1]
  for batch in rows.next, rows do
    bytes = bytes + append_rows(list, batch, rows.columns)
    local setting = #list > limits.rows and "max-gather-rows" or bytes > limits.bytes and "max-gather-bytes"
    if setting then
      rows:close()
      errors.raise("limit_exceeded", "the rows to insert into %s exceed %s", distributed.insert.target.table.name,
        setting)
    end
  end
  return list
end

---@param call moonshard.Execution
---@param distributed moonshard.Plan
---@return moonshard.Unit? insert the logical statement; nil when there are no rows
---@return moonshard.Cursor? nothing the answer in that case
function insert_select.run(call, distributed)
  local plan = distributed.selection
  local place = targets.any(distributed.insert.target, distributed.tables)
  operators.supply(call, plan.check)
  describe(call, plan.check, place)
  call.state[plan] = plan.width and #describe(call, plan.width, place)
  local list = read_rows(call, distributed, place)
  if not list[1] then
    -- Even so it needs its privileges and a transaction that may write, and fires statement triggers.
    local everywhere = distributed.copies and targets.copies(distributed.copies, distributed.tables) or { place }
    local nothing = call.session.dispatcher:run(render.units(plan.nothing, call, everywhere), true)[1]
    nothing.source = place.source
    return nil, nothing
  end
  call.values = "VALUES " .. table.concat(list, ",")
  return render.unit(plan.insert, call, place)
end

return insert_select
